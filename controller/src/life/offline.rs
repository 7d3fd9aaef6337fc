//! Growing a filesystem while it is unmounted, by scaling its workload down and up again.
//!
//! All state is on the workload, so any leader can go on. The count is restored as soon as the claim no longer waits
//! for this, whatever the reason.

use std::time::Duration;

use berth_shared::text;
use k8s_openapi::{
    api::{
        apps::v1::{Deployment, ReplicaSet, StatefulSet},
        core::v1::Pod,
    },
    apimachinery::pkg::apis::meta::v1::{OwnerReference, Time},
    jiff::Timestamp,
};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tonic::Code;

use super::{Error, Outcome, Task, expand::Growth};
use crate::{
    api::names,
    events::{Notice, Reason},
    kubernetes::ApiError,
    model::{self, Pause, Workload, WorkloadKind},
};

const ASK_EVERY: Duration = Duration::from_secs(1);

pub enum Offline {
    Grown,
    /// Nobody has allowed it.
    LeftToNode,
    /// It was declined or has failed. The kubelet may try it online.
    GaveUp,
    Underway(Box<Outcome>),
}

fn age(time: &Time) -> Duration {
    model::age(time.0, Timestamp::now())
}

fn controller(owners: &[OwnerReference]) -> Option<&OwnerReference> {
    owners.iter().find(|owner| owner.controller == Some(true) && owner.api_version == "apps/v1")
}

impl Task {
    pub(super) async fn grow_offline(&self, growth: &Growth, paused: Option<&Workload>) -> Result<Offline, Error> {
        let about = growth.claim.reference.to_reference();
        let give_up = |why: String| {
            let message = format!("the filesystem is not grown offline: {why}. The kubelet tries it online");
            self.context.events.tell(about.clone(), Reason::VolumeResizeFailed, message);
            Ok(Offline::GaveUp)
        };
        let wait = |message| {
            Ok(Offline::Underway(
                Outcome::Blocked(Notice { about: about.clone(), reason: Reason::Resizing, message }, Some(ASK_EVERY))
                    .into(),
            ))
        };
        let (limit, pause) =
            (self.context.options.offline_timeout, paused.and_then(|workload| workload.pause.as_ref()));
        let elapsed = pause.map(|pause| age(&pause.since));
        let Some(left) = limit.checked_sub(elapsed.unwrap_or_default()) else {
            return give_up(format!("it took longer than {limit:?}"));
        };

        let expand = async {
            self.context.links.get(&growth.site.node)?.expand(growth.request(growth.pv.size, true), Some(left)).await
        };
        let user = match expand.await {
            Ok(answer) if answer.in_use_by.is_empty() => return Ok(Offline::Grown),
            Ok(answer) => answer.in_use_by,
            Err(error)
                if error.status.code() == Code::Internal && std::error::Error::source(&error.status).is_none() =>
            {
                return give_up(error.words());
            }
            Err(error) => return wait(text::chain(&error)),
        };
        if let Some((workload, pause)) = paused.zip(pause) {
            return match workload.replicas > pause.scaled_to {
                true => give_up(format!("{} was scaled up meanwhile", workload.name)),
                false => wait(format!("the filesystem is still in use by {user}")),
            };
        }
        let pods = self.live_pods(&growth.claim.reference, "status.phase!=Succeeded,status.phase!=Failed").await?;
        let (workload, pod) = match pods.as_slice() {
            // Its pod has just gone, perhaps for another volume's sake, and the kubelet is about to unmount it.
            [] if growth
                .resize
                .conditions
                .iter()
                .filter_map(|c| c.last_transition_time.as_ref())
                .any(|since| age(since) < limit) =>
            {
                return wait(format!("the filesystem is still in use by {user}"));
            }
            [] => return give_up(format!("it stays in use by {user}")),
            [pod] => (
                self.workload_of(pod).await.map_err(|error| Error::Api("read the pod's workload", error))?,
                pod.name_any(),
            ),
            _ => return give_up("the claim is shared by several pods".into()),
        };
        let workload = match workload {
            None => return give_up(format!("the pod {pod} belongs to no Deployment or StatefulSet")),
            Some(workload) if !workload.allows_offline => return Ok(Offline::LeftToNode),
            Some(Workload { pause: Some(pause), name, .. }) => {
                return wait(format!("{name} is scaled down for volume {}", pause.volume));
            }
            Some(workload) => workload,
        };
        let scaled_to = match workload.count_without(&pod) {
            Ok(count) => count,
            Err(why) => return give_up(format!("Berth declines to scale {} down: {why}", workload.name)),
        };
        let pause =
            Pause { volume: self.id.clone(), replicas: workload.replicas, scaled_to, since: Time(Timestamp::now()) };
        if !self.scale(&workload, scaled_to, Some(&pause)).await? {
            return wait(format!("{} keeps changing", workload.name));
        }
        let message = format!(
            "scaled {} from {} to {scaled_to} replicas, to grow the filesystem",
            workload.name, workload.replicas
        );
        self.context.events.tell(about, Reason::Resizing, message);
        Ok(Offline::Underway(Outcome::Written.into()))
    }

    /// Restores the count, unless someone else has set another.
    pub(super) async fn resume(&self, workload: &Workload) -> Result<Outcome, Error> {
        let untouched = workload.pause.as_ref().filter(|pause| pause.scaled_to == workload.replicas);
        let replicas = untouched.map_or(workload.replicas, |pause| pause.replicas);
        if self.scale(workload, replicas, None).await? {
            tracing::info!(
                namespace = workload.namespace,
                workload = workload.name,
                replicas,
                "an offline expansion has ended"
            );
        }
        Ok(Outcome::Written)
    }

    /// Sets the count and its record in one write, if the workload is still as it was seen.
    async fn scale(&self, workload: &Workload, replicas: i32, pause: Option<&Pause>) -> Result<bool, Error> {
        let metadata = json!({
            "resourceVersion": workload.resource_version,
            "labels": {names::PAUSE: pause.map(|_| "true")},
            "annotations": {names::PAUSE: pause.map(|pause| json!(pause).to_string())},
        });
        let (patch, params) =
            (Patch::Merge(json!({"metadata": metadata, "spec": {"replicas": replicas}})), PatchParams::default());
        let (kubernetes, Workload { namespace, name, .. }) = (&self.context.kubernetes, workload);
        let scale = async {
            match workload.kind {
                WorkloadKind::Deployment => {
                    kubernetes.within::<Deployment>(namespace).patch(name, &params, &patch).await.map(drop)
                }
                WorkloadKind::StatefulSet => {
                    kubernetes.within::<StatefulSet>(namespace).patch(name, &params, &patch).await.map(drop)
                }
            }
        };
        match pause {
            Some(_) => self.write("scale the workload down", scale).await,
            None => self.write("scale the workload up", scale).await,
        }
    }

    async fn workload_of(&self, pod: &Pod) -> Result<Option<Workload>, ApiError> {
        let (kubernetes, namespace) = (&self.context.kubernetes, pod.namespace().unwrap_or_default());
        Ok(match controller(pod.owner_references()) {
            Some(owner) if owner.kind == "StatefulSet" => {
                kubernetes.get(&kubernetes.within(&namespace), &owner.name).await?.and_then(Workload::from_stateful_set)
            }
            Some(owner) if owner.kind == "ReplicaSet" => {
                let set = kubernetes.get(&kubernetes.within::<ReplicaSet>(&namespace), &owner.name).await?;
                let owner = set
                    .as_ref()
                    .and_then(|set| controller(set.owner_references()))
                    .filter(|owner| owner.kind == "Deployment");
                let Some(owner) = owner else { return Ok(None) };
                kubernetes.get(&kubernetes.within(&namespace), &owner.name).await?.and_then(Workload::from_deployment)
            }
            _ => None,
        })
    }
}
