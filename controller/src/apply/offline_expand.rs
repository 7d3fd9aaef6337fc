//! Scaling a workload down, having its filesystem grown, and scaling it up again.

use std::ops::ControlFlow;

use berth_core::{
    decide::{
        expand,
        offline_expand::{self, OfflineExpansion, Step},
    },
    errors::ApiError,
    objects::{Workload, WorkloadKind},
};
use k8s_openapi::api::{
    apps::v1::{Deployment, ReplicaSet, StatefulSet},
    core::v1::Pod,
};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::Value;

use super::{
    outcome::{Error, Outcome},
    requests::{live_pods, write},
};
use crate::{context::Context, durable_step::DurableStep};

/// Returns the expansion's next step, or else the outcome.
pub async fn apply(
    context: &Context,
    offline: &OfflineExpansion<'_>,
) -> Result<ControlFlow<Outcome, expand::Step>, Error> {
    let expansion = offline.expansion;
    let mut step = offline.first_step(context.clock.timestamp());
    loop {
        step = match step {
            Step::GrowFilesystem(deadline) => {
                let request = expansion.request(expansion.pv.size, true);
                let grow =
                    async { context.agents.get(&expansion.location.node)?.expand(request, Some(deadline)).await };
                offline.after_growing_filesystem(grow.await)
            }
            Step::ListPods { used_by } => {
                let unfinished = "status.phase!=Succeeded,status.phase!=Failed";
                let pods = live_pods(context, &expansion.claim.reference, unfinished).await?;
                offline.after_listing_pods(&used_by, pods, context.clock.timestamp())
            }
            Step::ReadWorkloadOf(pod) => {
                let workload = workload_of(context, &pod).await;
                let workload = workload.map_err(|error| Error::Api("read the pod's workload", error))?;
                offline.after_reading_workload(&pod, workload, context.clock.timestamp())
            }
            Step::ScaleDown { workload, patch, event } => {
                if patch_workload(context, DurableStep::ScaleDown, &workload, patch).await? {
                    context.events.record(event);
                    return Ok(ControlFlow::Break(Outcome::AwaitWatch));
                }
                offline.after_conflict(&workload)
            }
            Step::GiveUp(event, next) => {
                context.events.record(event);
                return Ok(ControlFlow::Continue(next));
            }
            Step::ContinueWith(next) => return Ok(ControlFlow::Continue(next)),
        };
    }
}

pub async fn restore_replicas(context: &Context, workload: &Workload) -> Result<Outcome, Error> {
    let replicas = offline_expand::restored_replicas(workload);
    let patch = offline_expand::scale_patch(workload, replicas, None);
    if patch_workload(context, DurableStep::ScaleUp, workload, patch).await? {
        let Workload { namespace, name, .. } = workload;
        tracing::info!(namespace, workload = name, replicas, "an offline expansion has ended");
    }
    Ok(Outcome::AwaitWatch)
}

async fn patch_workload(
    context: &Context,
    step: DurableStep,
    workload: &Workload,
    patch: Value,
) -> Result<bool, Error> {
    let Workload { kind, namespace, name, .. } = workload;
    let params = PatchParams::default();
    let patch = Patch::Merge(patch);
    match kind {
        WorkloadKind::Deployment => {
            write(context, step, context.kubernetes.within::<Deployment>(namespace).patch(name, &params, &patch)).await
        }
        WorkloadKind::StatefulSet => {
            write(context, step, context.kubernetes.within::<StatefulSet>(namespace).patch(name, &params, &patch)).await
        }
    }
}

/// The name of an object's controller, if that is of this kind in `apps/v1`.
fn controller_of<'a>(object: &'a impl ResourceExt, kind: &str) -> Option<&'a String> {
    let controller = object.owner_references().iter().find(|owner| owner.controller == Some(true))?;
    (controller.api_version == "apps/v1" && controller.kind == kind).then_some(&controller.name)
}

async fn workload_of(Context { kubernetes, .. }: &Context, pod: &Pod) -> Result<Option<Workload>, ApiError> {
    let namespace = pod.namespace().unwrap_or_default();
    if let Some(name) = controller_of(pod, "StatefulSet") {
        return Ok(kubernetes.get(&kubernetes.within(&namespace), name).await?.and_then(Workload::from_stateful_set));
    }
    let Some(name) = controller_of(pod, "ReplicaSet") else { return Ok(None) };
    let replica_set = kubernetes.get(&kubernetes.within::<ReplicaSet>(&namespace), name).await?;
    let Some(name) = replica_set.as_ref().and_then(|set| controller_of(set, "Deployment")) else { return Ok(None) };
    Ok(kubernetes.get(&kubernetes.within(&namespace), name).await?.and_then(Workload::from_deployment))
}
