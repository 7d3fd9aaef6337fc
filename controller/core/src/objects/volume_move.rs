//! LocalVolumeMoves.

use berth_api::{
    CopyLocation, Cutover, Direction, LocalVolumeMove, LocalVolumeMoveSpec, LocalVolumeMoveStatus, MovePhase,
    MovedVolume, decode::Decoded, names,
};
use berth_shared::ids::{Uid, VolumeId};
use k8s_openapi::{api::core::v1::ObjectReference, jiff::Timestamp};
use kube::Resource;

use super::{claim::ClaimRef, location::PoolLocation, metadata::annotation};

#[derive(Clone, Debug, PartialEq)]
pub struct Move {
    pub name: String,
    pub uid: Uid,
    pub resource_version: String,
    pub generation: i64,
    pub created: Timestamp,
    pub deleting: bool,
    pub finalizers: Vec<String>,
    /// The annotation that ties it to one claim, and to one generation of that claim's volume.
    pub pin: Option<String>,
    /// If it is false, `spec` and `status` are defaults, and Berth leaves the move and its copies alone.
    pub is_readable: bool,
    pub spec: LocalVolumeMoveSpec,
    pub status: LocalVolumeMoveStatus,
}

impl Move {
    pub fn from_decoded(Decoded { object, unreadable }: Decoded<LocalVolumeMove>) -> Option<Self> {
        let meta = object.metadata;
        let pin = annotation(&meta, names::PINNED_TO).map(String::from);
        // A backup tool can restore a status too. That of another move must not be carried out.
        let is_own = pin.as_ref().is_none_or(|pin| pin.split('/').next() == meta.uid.as_deref());
        let status = object.status.filter(|status| is_own || status.phase.is_final());
        Some(Self {
            pin,
            name: meta.name?,
            uid: meta.uid?.parse().ok()?,
            resource_version: meta.resource_version?,
            generation: meta.generation.unwrap_or_default(),
            created: meta.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            deleting: meta.deletion_timestamp.is_some(),
            finalizers: meta.finalizers.unwrap_or_default(),
            is_readable: unreadable.is_none(),
            spec: object.spec,
            status: status.unwrap_or_default(),
        })
    }

    pub fn has_finalizer(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == names::MOVE_FINALIZER)
    }

    /// Whether it has chosen its destination, and has not ended.
    pub fn is_active(&self) -> bool {
        matches!(self.status.phase, MovePhase::Copying | MovePhase::CuttingOver)
    }

    /// The volumes that an active move works on.
    pub fn active_volumes(&self) -> &[MovedVolume] {
        if self.is_active() { &self.status.volumes } else { &[] }
    }

    pub fn active_volume(&self, id: &VolumeId) -> Option<&MovedVolume> {
        self.active_volumes().iter().find(|volume| volume.id == *id)
    }

    /// Whether it may still need the copy at this location.
    pub fn needs_copy(&self, id: &VolumeId, location: &PoolLocation) -> bool {
        let is_at = |volume: &MovedVolume| location.is(&volume.source) || location.is(&volume.destination);
        !self.is_readable || self.active_volume(id).is_some_and(is_at)
    }

    /// The cutover that is under way.
    pub fn cutover(&self) -> Option<&Cutover> {
        self.status.cutover.as_ref().filter(|_| self.is_active())
    }

    pub fn decision(&self) -> Option<Direction> {
        self.status.cutover.as_ref()?.decision
    }

    pub fn claim_of(&self, volume: &MovedVolume) -> ClaimRef {
        ClaimRef {
            namespace: self.spec.claim.namespace.clone(),
            name: volume.claim.clone(),
            uid: volume.claim_uid.clone(),
        }
    }

    pub fn to_reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: Some(LocalVolumeMove::api_version(&()).into()),
            kind: Some(LocalVolumeMove::kind(&()).into()),
            name: Some(self.name.clone()),
            uid: Some(self.uid.to_string()),
            ..Default::default()
        }
    }
}

impl From<&CopyLocation> for PoolLocation {
    fn from(location: &CopyLocation) -> Self {
        Self { node: location.node.clone(), pool: location.pool_id.clone() }
    }
}
