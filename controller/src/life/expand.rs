//! Growing a volume: the agent first, then the PersistentVolume, then the filesystem if it has one of its own.
//!
//! The claim's status and Events go as they would with a CSI driver.

use std::time::Duration;

use berth_shared::{bytes::Bytes, proto};
use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimCondition},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tonic::Code;

use super::{Error, Outcome, Task, offline::Offline};
use crate::{
    api::{Layout, names},
    events::{Notice, Reason},
    model::{Claim, Pv, Resize, Site, Workload},
};

/// Berth watches only the workloads that it has scaled down.
const LOOK_FOR_ANNOTATION: Duration = Duration::from_secs(10);

/// A bound claim whose sizes differ from its volume's.
#[derive(Clone, Debug, PartialEq)]
pub struct Growth {
    pub pv: Pv,
    pub site: Site,
    pub claim: Claim,
    pub resize: Resize,
}

/// What a claim's status says of its growth.
enum Stage<'a> {
    Growing,
    Failed(&'a str),
    ForNode(&'a str),
    Done,
}

impl Growth {
    pub fn request(&self, size: Bytes, grow_filesystem: bool) -> proto::ExpandRequest {
        proto::ExpandRequest {
            node: self.site.node.clone(),
            pool_id: self.site.pool.to_string(),
            volume_id: self.pv.id.to_string(),
            pv_uid: self.pv.uid.to_string(),
            size_bytes: size.0,
            grow_filesystem,
        }
    }
}

impl Task {
    /// The claim asks for more than its PersistentVolume has.
    pub(super) async fn grow(&self, growth: &Growth) -> Result<Outcome, Error> {
        let Growth { pv, site, claim, resize } = growth;
        let (about, events) = (claim.reference.to_reference(), &self.context.events);
        let failure = format!("cannot grow to {}: ", resize.requested.to_quantity());
        let has_failed = resize.condition(Resize::FAILED).is_some_and(|message| message.starts_with(&failure));
        if !has_failed && resize.condition(Resize::GROWING).is_none() {
            if self.mark(growth, Stage::Growing).await? {
                events.tell(about, Reason::Resizing, format!("growing volume {} to {}", pv.id, resize.requested));
            }
            return Ok(Outcome::Written);
        }
        self.context.cache.read().reach(site).map_err(Error::Other)?;
        let volume =
            match self.context.links.get(&site.node)?.expand(growth.request(resize.requested, false), None).await {
                Ok(answer) => answer.volume.unwrap_or_default(),
                Err(error) if error.status.code() == Code::ResourceExhausted => {
                    let message =
                        format!("{failure}{}. Nothing has changed, and the request can be lowered", error.words());
                    if !has_failed {
                        self.mark(growth, Stage::Failed(&message)).await?;
                    }
                    return Ok(Outcome::Blocked(Notice { about, reason: Reason::VolumeResizeFailed, message }, None));
                }
                Err(error) => return Err(error.into()),
            };
        let capacity = Bytes(volume.size_bytes).max(pv.size).to_quantity();
        let change =
            json!({"metadata": {"resourceVersion": pv.resource_version}, "spec": {"capacity": {"storage": capacity}}});
        self.write("raise the PersistentVolume's capacity", self.patch_pv(change)).await.map(|_| Outcome::Written)
    }

    /// The PersistentVolume has more than the claim's status says.
    pub(super) async fn finish_growth(&self, growth: &Growth, paused: Option<&Workload>) -> Result<Outcome, Error> {
        let Growth { pv, claim, resize, .. } = growth;
        let has_filesystem = !pv.block && matches!(pv.layout, Some(Layout::Image | Layout::Device));
        // XFS grows only while it is mounted.
        let offline = match has_filesystem && !pv.is_xfs && self.context.options.offline_expansion {
            true => self.grow_offline(growth, paused).await?,
            false if has_filesystem => Offline::LeftToNode,
            false => Offline::Grown,
        };
        let for_node = |why| {
            (
                Stage::ForNode(why),
                Reason::FileSystemResizeRequired,
                "the kubelet grows the filesystem, once a pod has it mounted".to_owned(),
            )
        };
        let (stage, reason, message) = match offline {
            Offline::Underway(outcome) => return Ok(*outcome),
            Offline::Grown => (Stage::Done, Reason::VolumeResizeSuccessful, format!("the volume has {}", pv.size)),
            Offline::LeftToNode if resize.needs_offline() && resize.condition(Resize::FOR_NODE).is_some() => {
                let message = format!(
                    "the kubelet cannot grow the mounted filesystem: set the Helm value expansion.offline, and \
                     annotate the workload with {}=true",
                    names::OFFLINE_EXPANSION
                );
                let notice =
                    Notice { about: claim.reference.to_reference(), reason: Reason::VolumeResizeFailed, message };
                return Ok(Outcome::Blocked(notice, Some(LOOK_FOR_ANNOTATION)));
            }
            Offline::LeftToNode => for_node("Waiting for the kubelet to grow the filesystem."),
            Offline::GaveUp => for_node(Resize::OFFLINE_FAILED),
        };
        if self.mark(growth, stage).await? {
            self.context.events.tell(claim.reference.to_reference(), reason, message);
        }
        Ok(Outcome::Written)
    }

    /// Returns whether the claim was still as it had been seen.
    async fn mark(&self, Growth { pv, claim, resize, .. }: &Growth, stage: Stage<'_>) -> Result<bool, Error> {
        let (condition, word, allocated) = match stage {
            Stage::Growing => (Some((Resize::GROWING, "")), Some("ControllerResizeInProgress"), resize.requested),
            Stage::Failed(why) => (Some((Resize::FAILED, why)), Some("ControllerResizeInfeasible"), resize.requested),
            Stage::ForNode(why) => (Some((Resize::FOR_NODE, why)), Some("NodeResizePending"), pv.size),
            Stage::Done => (None, None, pv.size.min(resize.requested)),
        };
        let own = [Resize::GROWING, Resize::FAILED, Resize::FOR_NODE, Resize::NODE_FAILED];
        let others = resize.conditions.iter().filter(|condition| !own.contains(&condition.type_.as_str())).cloned();
        let condition = condition.map(|(kind, message)| PersistentVolumeClaimCondition {
            type_: kind.into(),
            status: "True".into(),
            message: Some(message.into()),
            last_transition_time: Some(Time(Timestamp::now())),
            ..Default::default()
        });
        let status = json!({
            "conditions": others.chain(condition).collect::<Vec<_>>(),
            "allocatedResources": {"storage": allocated.to_quantity()},
            "allocatedResourceStatuses": {"storage": word},
            "capacity": {"storage": if word.is_none() { pv.size } else { resize.capacity }.to_quantity()},
        });
        let (kubernetes, params) = (&self.context.kubernetes, PatchParams::default());
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": claim.resource_version}, "status": status}));
        let claims = kubernetes.within::<PersistentVolumeClaim>(&claim.reference.namespace);
        self.write("update the claim's status", claims.patch_status(&claim.reference.name, &params, &patch)).await
    }
}
