use berth_shared::{
    bytes::Bytes,
    identifiers::Identifiers,
    ids::{PoolId, Uid, VolumeId},
    proto,
};
use k8s_openapi::{
    api::core::v1::{NodeSelector, ObjectReference, PersistentVolume},
    jiff::Timestamp,
};

use super::{ClaimRef, annotation, wants_keeping};
use crate::{
    api::{
        CleanupSpec, Layout,
        names::{self, import, k8s},
    },
    decode::Decoded,
};

/// A pool on a node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    pub node: String,
    pub pool: PoolId,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Bound,
    Released,
    Failed,
    Other,
}

/// The nodes from which any provisioner's PersistentVolume can be used.
#[derive(Clone, Debug, PartialEq)]
pub enum Reach {
    Everywhere,
    Nodes(NodeSelector),
    /// It has an old-style zone or region label, which Berth does not evaluate.
    Zonal,
    Unreadable,
}

/// What cannot be read of a PersistentVolume. Berth neither wipes, grows nor gives up its volume meanwhile.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Damage {
    /// Only its metadata is known.
    #[error("{0}")]
    Object(Box<str>),
    #[error("its annotation {0} is missing or has a value that Berth does not know: restore it, or upgrade Berth")]
    Annotation(&'static str),
}

impl Reach {
    pub fn of(pv: &PersistentVolume) -> Self {
        let mut labels = pv.metadata.labels.iter().flat_map(|labels| labels.keys());
        let zonal = labels.any(|key| key.ends_with(".kubernetes.io/zone") || key.ends_with(".kubernetes.io/region"));
        match pv.spec.as_ref().and_then(|spec| spec.node_affinity.as_ref()?.required.clone()) {
            Some(selector) => Self::Nodes(selector),
            None if zonal => Self::Zonal,
            None => Self::Everywhere,
        }
    }
}

/// An import that is not simply done. Berth does nothing else with the volume meanwhile.
#[derive(Clone, Debug, PartialEq)]
pub enum Import {
    /// With the path that the PersistentVolume points at.
    Wanted(String),
    Unwanted,
    Undone,
}

/// A PersistentVolume that Berth provisioned, or has taken over.
#[derive(Clone, Debug, PartialEq)]
pub struct Pv {
    pub id: VolumeId,
    /// Its name, if that is not its ID.
    pub other_name: Option<Box<str>>,
    pub import: Option<Import>,
    pub uid: Uid,
    pub resource_version: String,
    pub created: Option<Timestamp>,
    /// With the pool's path. Absent if the annotations were damaged.
    pub site: Option<(Site, String)>,
    /// The label value that it is tied to.
    pub hostname: String,
    pub storage: String,
    pub damage: Option<Damage>,
    /// Absent if the annotation is damaged.
    pub layout: Option<Layout>,
    /// What its device shows, if that is recorded.
    pub identifiers: Option<Box<Identifiers>>,
    pub size: Bytes,
    pub block: bool,
    pub is_xfs: bool,
    /// Absent if the annotation is missing or damaged.
    pub cleanup: Option<Box<CleanupSpec>>,
    /// Present only if it names a claim by UID.
    pub claim: Option<ClaimRef>,
    /// The namespace and name of a claim that it names without a UID.
    pub reserved_for: Option<(String, String)>,
    pub phase: Phase,
    pub phase_since: Option<Timestamp>,
    pub reclaim_policy: String,
    pub deleting: bool,
    pub has_finalizer: bool,
    /// Whether the PersistentVolume itself is annotated to be kept.
    pub keep: bool,
    /// Whether it records that its present claim is.
    pub kept_by_claim: bool,
    /// Whether it has the mark, with its own UID. A copy from a backup has not.
    pub abandoned: bool,
    pub adopted_from: Option<String>,
}

impl Pv {
    /// Berth's own PersistentVolume, or else where another provisioner's can be used.
    pub fn from_decoded(Decoded { object, unreadable }: Decoded<PersistentVolume>) -> Result<Self, Reach> {
        let Some(unreadable) = unreadable else {
            let reach = Reach::of(&object);
            return Self::from_object(object).ok_or(reach);
        };
        let pv = Self::from_object(PersistentVolume { spec: Some(Default::default()), ..object });
        pv.map(|pv| Self { damage: Some(Damage::Object(unreadable.to_string().into())), ..pv }).ok_or(Reach::Unreadable)
    }

    /// Returns nothing for another provisioner's volume.
    pub fn from_object(pv: PersistentVolume) -> Option<Self> {
        let meta = &pv.metadata;
        let has_finalizer = meta.finalizers.iter().flatten().any(|finalizer| finalizer == names::FINALIZER);
        let provisioner = annotation(meta, k8s::PROVISIONED_BY);
        if !provisioner.map_or(has_finalizer, |provisioner| provisioner == names::PROVISIONER) {
            return None;
        }
        // A device must count as named even if the layout's annotation is damaged.
        let layout = match annotation(meta, names::POOL_ID).and_then(|id| id.parse::<PoolId>().ok()) {
            Some(pool) if pool.is_device() => Some(Layout::Device),
            _ => annotation(meta, names::LAYOUT).and_then(Layout::from_name),
        };
        let damaged = [
            (k8s::PROVISIONED_BY, provisioner.is_none()),
            (names::LAYOUT, layout.is_none()),
            (names::STORAGE, annotation(meta, names::STORAGE).is_none_or(str::is_empty)),
        ];
        let damage = damaged.into_iter().find_map(|(key, is_damaged)| is_damaged.then_some(Damage::Annotation(key)));
        let spec = pv.spec?;
        let site = || {
            let site = Site {
                node: annotation(meta, names::NODE)?.into(),
                pool: annotation(meta, names::POOL_ID)?.parse().ok()?,
            };
            Some((site, annotation(meta, names::POOL_PATH)?.into()))
        };
        let unbound = spec.claim_ref.as_ref().filter(|claim| claim.uid.as_ref().is_none_or(String::is_empty));
        let reserved_for = unbound.and_then(|claim| claim.namespace.clone().zip(claim.name.clone()));
        let terms = spec.node_affinity.and_then(|affinity| affinity.required).map(|nodes| nodes.node_selector_terms);
        let mut rules = terms.into_iter().flatten().flat_map(|term| term.match_expressions.unwrap_or_default());
        let hostname = rules.find(|rule| rule.key == k8s::HOSTNAME).and_then(|rule| rule.values?.into_iter().next());
        let (name, id) = meta.name.as_ref().map(|name| (name, VolumeId::for_pv(name)))?;
        let path = spec.local.as_ref().map(|local| &local.path).or(spec.host_path.as_ref().map(|host| &host.path));
        let status = pv.status.unwrap_or_default();
        let claim = spec.claim_ref.and_then(|claim| {
            Some(ClaimRef { namespace: claim.namespace?, name: claim.name?, uid: claim.uid?.parse().ok()? })
        });
        Some(Self {
            other_name: (name != id.as_str()).then(|| name.as_str().into()),
            id,
            import: annotation(meta, names::IMPORT).filter(|state| *state != import::DONE).map(|state| match state {
                import::WANTED => Import::Wanted(path.cloned().unwrap_or_default()),
                import::UNWANTED => Import::Unwanted,
                _ => Import::Undone,
            }),
            uid: meta.uid.as_ref()?.parse().ok()?,
            resource_version: meta.resource_version.clone()?,
            created: meta.creation_timestamp.as_ref().map(|time| time.0),
            site: site(),
            hostname: hostname.unwrap_or_default(),
            reserved_for,
            phase_since: status.last_phase_transition_time.map(|time| time.0),
            abandoned: annotation(meta, names::ABANDONED) == meta.uid.as_deref(),
            adopted_from: annotation(meta, names::ADOPTED_FROM).map(Into::into),
            storage: annotation(meta, names::STORAGE).unwrap_or_default().into(),
            damage,
            layout,
            identifiers: annotation(meta, names::DEVICE_IDENTIFIERS).and_then(|json| serde_json::from_str(json).ok()),
            size: spec.capacity.and_then(|capacity| capacity.get("storage")?.0.parse().ok()).unwrap_or_default(),
            block: spec.volume_mode.as_deref() == Some("Block"),
            is_xfs: spec.local.and_then(|local| local.fs_type).is_some_and(|fs_type| fs_type == "xfs"),
            cleanup: annotation(meta, names::CLEANUP).and_then(CleanupSpec::from_json).map(Box::new),
            phase: match status.phase.as_deref() {
                Some("Bound") => Phase::Bound,
                Some("Released") => Phase::Released,
                Some("Failed") => Phase::Failed,
                _ => Phase::Other,
            },
            reclaim_policy: spec.persistent_volume_reclaim_policy.unwrap_or_default(),
            deleting: meta.deletion_timestamp.is_some(),
            has_finalizer,
            keep: wants_keeping(meta),
            kept_by_claim: claim
                .as_ref()
                .is_some_and(|c| annotation(meta, names::KEPT_BY_CLAIM) == Some(c.uid.as_str())),
            claim,
        })
    }

    pub fn name(&self) -> &str {
        self.other_name.as_deref().unwrap_or(self.id.as_str())
    }

    pub fn is_device(&self) -> bool {
        self.layout == Some(Layout::Device)
    }

    pub fn site(&self) -> Option<&Site> {
        self.site.as_ref().map(|(site, _)| site)
    }

    /// Whether Berth is done with it, and only others' finalizers keep it. It then has no say over any storage.
    pub fn is_finished(&self) -> bool {
        self.deleting && !self.has_finalizer
    }

    /// The token of the device content that it adopts. Under Retain, no wipe can follow from that.
    pub fn adopts_content(&self) -> Option<&String> {
        self.adopted_from.as_ref().filter(|_| self.reclaim_policy == "Retain" && !self.deleting)
    }

    pub fn commit_request(&self, site: &Site) -> proto::CommitRequest {
        proto::CommitRequest {
            node: site.node.clone(),
            pool_id: site.pool.to_string(),
            volume_id: self.id.to_string(),
            pv_uid: self.uid.to_string(),
            ..Default::default()
        }
    }

    pub fn to_reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("PersistentVolume".into()),
            name: Some(self.name().into()),
            uid: Some(self.uid.to_string()),
            ..Default::default()
        }
    }
}

#[cfg(test)]
impl Pv {
    /// A bound volume with the UID `pv` and the policy Delete.
    pub fn example(claim: ClaimRef, site: Site) -> Self {
        Self {
            id: VolumeId::for_claim(&claim.uid),
            other_name: None,
            import: None,
            uid: "pv".parse().unwrap(),
            resource_version: "1".into(),
            created: None,
            hostname: site.node.clone(),
            site: Some((site, "/mnt/pool".into())),
            reserved_for: None,
            phase_since: None,
            abandoned: false,
            adopted_from: None,
            storage: "fast".into(),
            damage: None,
            layout: Some(Layout::Directory),
            identifiers: None,
            size: Bytes::mib(1),
            block: false,
            is_xfs: false,
            cleanup: Some(Box::default()),
            claim: Some(claim),
            phase: Phase::Bound,
            reclaim_policy: "Delete".into(),
            deleting: false,
            has_finalizer: true,
            keep: false,
            kept_by_claim: false,
        }
    }
}
