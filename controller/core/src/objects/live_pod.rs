//! A pod as a move reads it from the API server. The watch keeps too little of a running pod to place it again.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1;
use kube::ResourceExt;

use super::pod::{self, PendingPod, Pod, claims_of};

#[derive(Clone, Debug, PartialEq)]
pub struct LivePod {
    pub name: String,
    pub uid: String,
    pub labels: BTreeMap<String, String>,
    pub node: Option<String>,
    pub deleting: bool,
    pub ready: bool,
    /// The names of its claims, without those of its ephemeral volumes.
    pub claims: Vec<String>,
    /// Those are deleted with the pod.
    pub ephemeral_claims: Vec<String>,
    /// Why no pod would take its place on another node.
    pub irreplaceable: Option<Irreplaceable>,
    /// The pod that would take its place, if it has claims.
    pub successor: Option<Pod>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Irreplaceable {
    NoController,
    /// An eviction counts against its Job's `backoffLimit`.
    Job,
    /// Its creator has set `nodeName`, so the scheduler has no say.
    FixedNode,
}

impl LivePod {
    /// Returns `None` for a pod that has ended.
    pub fn from_object(mut pod: v1::Pod) -> Option<Self> {
        let status = pod.status.take().unwrap_or_default();
        if matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
            return None;
        }
        let name = pod.name_any();
        let spec = pod.spec.as_ref()?;
        let is_named = |name: &String| {
            let mut sources =
                spec.volumes.iter().flatten().filter_map(|volume| volume.persistent_volume_claim.as_ref());
            sources.any(|source| source.claim_name == *name)
        };
        let (claims, ephemeral_claims) = claims_of(&name, spec).into_iter().partition(is_named);
        Some(Self {
            name,
            uid: pod.uid()?,
            labels: pod.labels().clone(),
            node: spec.node_name.clone().filter(|node| !node.is_empty()),
            ready: status.conditions.iter().flatten().any(|c| c.type_ == "Ready" && c.status == "True"),
            claims,
            ephemeral_claims,
            irreplaceable: irreplaceable(&pod),
            deleting: pod.metadata.deletion_timestamp.take().is_some(),
            successor: successor(pod),
        })
    }

    pub fn uses_any<'a>(&self, mut claims: impl Iterator<Item = &'a String>) -> bool {
        claims.any(|claim| self.claims.contains(claim))
    }

    pub fn constraints(&self) -> Option<(&Pod, &PendingPod)> {
        let successor = self.successor.as_ref()?;
        Some((successor, successor.pending.as_deref()?))
    }
}

fn irreplaceable(pod: &v1::Pod) -> Option<Irreplaceable> {
    // The scheduler sets the node through a Binding, which leaves no trace in the managed fields.
    let mut written = pod.managed_fields().iter().filter_map(|entry| entry.fields_v1.as_ref());
    if pod.owner_references().iter().all(|owner| owner.controller != Some(true)) {
        Some(Irreplaceable::NoController)
    } else if written.any(|fields| fields.0.pointer("/f:spec/f:nodeName").is_some()) {
        Some(Irreplaceable::FixedNode)
    } else if pod.owner_references().iter().any(|owner| owner.kind == "Job" && owner.api_version == "batch/v1") {
        Some(Irreplaceable::Job)
    } else {
        None
    }
}

fn successor(mut pod: v1::Pod) -> Option<Pod> {
    let spec = pod.spec.as_mut()?;
    spec.node_name = None;
    let mut rest = spec.clone();
    let mut successor = Pod::from_object(pod)?;
    // A move reads all pods of the namespace, so it can evaluate anti-affinity that stays within that.
    if successor.anti_affinity.iter().all(|term| term.is_within_namespace()) {
        rest.affinity.iter_mut().for_each(|affinity| affinity.pod_anti_affinity = None);
    }
    successor.pending.as_mut()?.unevaluated = pod::unevaluated(&rest);
    Some(successor)
}
