//! The Deployments and StatefulSets that offline expansion scales down.

use berth_shared::ids::VolumeId;
use k8s_openapi::{
    api::{
        apps::v1::{Deployment, StatefulSet},
        core::v1::{ObjectReference, PodTemplateSpec},
    },
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::core::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::metadata::annotation;
use berth_api::names;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum WorkloadKind {
    Deployment,
    StatefulSet,
}

/// A Deployment or a StatefulSet.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub kind: WorkloadKind,
    pub namespace: String,
    pub name: String,
    pub resource_version: String,
    pub replicas: i32,
    pub first_ordinal: i32,
    pub allows_offline_expansion: bool,
    /// Why stopping a pod would delete a claim, if it would.
    pub loses_claims: Option<&'static str>,
    pub scale_down: Option<ScaleDown>,
}

/// What Berth records on a workload, in the write that scales it down.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ScaleDown {
    pub volume: VolumeId,
    /// The count to restore.
    pub replicas: i32,
    pub scaled_to: i32,
    pub since: Time,
}

impl Workload {
    fn new(kind: WorkloadKind, meta: ObjectMeta, replicas: Option<i32>, template: &PodTemplateSpec) -> Option<Self> {
        let ephemeral = template
            .spec
            .iter()
            .flat_map(|spec| spec.volumes.iter().flatten())
            .any(|volume| volume.ephemeral.is_some());
        Some(Self {
            kind,
            replicas: replicas.unwrap_or(1),
            first_ordinal: 0,
            allows_offline_expansion: annotation(&meta, names::OFFLINE_EXPANSION) == Some("true"),
            loses_claims: ephemeral.then_some("its pods have ephemeral volumes"),
            // A rollback of a Deployment brings back its old annotations, but not its labels.
            scale_down: annotation(&meta, names::SCALED_DOWN)
                .filter(|_| meta.labels.iter().any(|labels| labels.contains_key(names::SCALED_DOWN)))
                .and_then(|json| serde_json::from_str(json).ok()),
            namespace: meta.namespace?,
            name: meta.name?,
            resource_version: meta.resource_version?,
        })
    }

    pub fn from_deployment(deployment: Deployment) -> Option<Self> {
        let spec = deployment.spec?;
        Self::new(WorkloadKind::Deployment, deployment.metadata, spec.replicas, &spec.template)
    }

    pub fn from_stateful_set(set: StatefulSet) -> Option<Self> {
        let spec = set.spec?;
        let workload = Self::new(WorkloadKind::StatefulSet, set.metadata, spec.replicas, &spec.template)?;
        let deletes = spec
            .persistent_volume_claim_retention_policy
            .and_then(|policy| policy.when_scaled)
            .is_some_and(|policy| policy != "Retain");
        Some(Self {
            first_ordinal: spec.ordinals.and_then(|ordinals| ordinals.start).unwrap_or(0),
            loses_claims: deletes.then_some("it has whenScaled: Delete").or(workload.loses_claims),
            ..workload
        })
    }

    pub fn to_reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: Some("apps/v1".into()),
            kind: Some(self.kind.to_string()),
            namespace: Some(self.namespace.clone()),
            name: Some(self.name.clone()),
            ..Default::default()
        }
    }

    /// The highest count at which the pod of this name does not run, or why Berth will not scale down.
    pub fn replicas_without(&self, pod: &str) -> Result<i32, String> {
        if let Some(why) = self.loses_claims {
            return Err(format!("stopping a pod would delete a claim, since {why}"));
        }
        match self.kind {
            WorkloadKind::Deployment if self.replicas > 1 => Err("the claim is shared by its replicas".into()),
            WorkloadKind::Deployment => Ok(0),
            WorkloadKind::StatefulSet => {
                let ordinal = pod.rsplit('-').next().and_then(|ordinal| ordinal.parse::<i32>().ok());
                let ordinal = ordinal.ok_or_else(|| format!("the pod {pod} has no ordinal"))?;
                Ok(ordinal.saturating_sub(self.first_ordinal).min(self.replicas).max(0))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn set(mut spec: Value) -> Workload {
        (spec["replicas"], spec["selector"]) = (json!(5), json!({}));
        let set = json!({"metadata": {"namespace": "db", "name": "pg", "resourceVersion": "1"}, "spec": spec});
        Workload::from_stateful_set(from_value(set).unwrap()).unwrap()
    }

    #[test]
    fn a_stateful_set_is_scaled_down_no_further_than_it_must() {
        assert_eq!(set(json!({})).replicas_without("pg-3"), Ok(3));
        assert_eq!(set(json!({"ordinals": {"start": 10}})).replicas_without("pg-13"), Ok(3));
        assert_eq!(set(json!({})).replicas_without("pg-7"), Ok(5));
    }

    #[test]
    fn nothing_is_scaled_down_that_would_lose_a_claim_or_shares_this_one() {
        let deleting = set(json!({"persistentVolumeClaimRetentionPolicy": {"whenScaled": "Delete"}}));
        let ephemeral =
            set(json!({"template": {"spec": {"containers": [], "volumes": [{"name": "v", "ephemeral": {}}]}}}));
        let shared = Workload { kind: WorkloadKind::Deployment, ..set(json!({})) };
        assert!([deleting, ephemeral, shared].iter().all(|workload| workload.replicas_without("pg-0").is_err()));
    }
}
