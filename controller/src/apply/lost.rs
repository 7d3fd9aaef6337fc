//! Abandoning a lost volume.

use berth_api::names::{self, k8s};
use berth_core::{
    decide::{
        lost::{self, PodDeletion, Step},
        volume::Volume,
    },
    objects::{Claim, Pv, PvReclaimPolicy},
    state::loss::{self, Loss},
    time::Now,
};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams, Preconditions},
};
use serde_json::json;

use super::{
    node_records,
    outcome::{Error, Outcome},
    requests::{delete_pv, live_claim, live_node, live_nodes, live_pods, patch_pv, write},
    retain,
};
use crate::{context::Context, durable_step::DurableStep};

pub async fn apply(context: &Context, step: &Step, now: Now) -> Result<Outcome, Error> {
    match step {
        Step::Abandon(pv) => abandon(context, pv, now).await,
        Step::SetRetain(pv) => retain::set_policy(context, pv).await,
        Step::DeleteObjects(pv) => delete_objects(context, pv).await,
    }
}

/// Marks the PV as abandoned, if live reads agree with the cluster's state.
async fn abandon(context: &Context, pv: &Pv, now: Now) -> Result<Outcome, Error> {
    let (loss, seen_version) = {
        let state = context.state.read();
        (loss::of(&state, pv), state.bound_claim(pv).map(|claim| claim.resource_version.clone()))
    };
    let live_version = live_claim(context, pv.claim.as_ref(), &pv.id).await?.map(|claim| claim.resource_version);
    if live_version != seen_version || loss == Some(Loss::Node) && has_node(context, pv).await? {
        return Ok(Outcome::AwaitWatch);
    }
    let records = node_records::read(context).await?;
    let changes = {
        let now = Now { time: context.clock.timestamp(), ..now };
        let volume = Volume { state: &context.state.read(), settings: &context.settings, id: &pv.id, now };
        lost::after_reading_records(&volume, pv, &records)
    };
    let Some(changes) = changes else { return Ok(Outcome::AwaitWatch) };
    if !changes.is_empty() && !node_records::write(context, &records, changes).await? {
        return Ok(Outcome::Retry);
    }
    let patch = json!({
        "metadata": {"annotations": {names::ABANDONED: pv.uid}},
        "spec": {"persistentVolumeReclaimPolicy": PvReclaimPolicy::Retain.to_string()},
    });
    patch_pv(context, DurableStep::MarkAbandoned, pv, patch).await?;
    Ok(Outcome::AwaitWatch)
}

/// Whether a Node has the PV's node name or hostname label.
async fn has_node(context: &Context, pv: &Pv) -> Result<bool, Error> {
    if let Some(name) = pv.node()
        && live_node(context, name).await?.is_some()
    {
        return Ok(true);
    }
    let by_hostname = ListParams::default().labels(&format!("{}={}", k8s::HOSTNAME, pv.hostname));
    Ok(!live_nodes(context, by_hostname).await?.is_empty())
}

async fn delete_objects(context: &Context, pv: &Pv) -> Result<Outcome, Error> {
    // The pods are read first. If the claim is then still the old one, none of them uses a new claim of its name.
    let pods = match &pv.claim {
        Some(claim) => live_pods(context, claim, "").await?,
        None => Vec::new(),
    };
    let claim = live_claim(context, pv.claim.as_ref(), &pv.id).await?;
    if let Some(claim) = claim.filter(|claim| claim.is_bound_to(&pv.id)) {
        return delete_claim_and_pods(context, pv, &claim, pods).await;
    }
    if pv.deleting {
        return retain::remove_finalizer(context, pv).await;
    }
    if delete_pv(context, DurableStep::DeleteAbandonedPv, pv).await? {
        context.metrics.lost_deleted("PersistentVolume");
        context.events.record(lost::pv_deleted_event(pv));
    }
    Ok(Outcome::AwaitWatch)
}

async fn delete_claim_and_pods(context: &Context, pv: &Pv, claim: &Claim, pods: Vec<Pod>) -> Result<Outcome, Error> {
    if let Some(wait) = lost::kept_claim_wait(pv, claim) {
        return Ok(Outcome::wait(wait));
    }
    let namespace = &claim.reference.namespace;
    if !claim.deleting {
        let uid = Some(claim.reference.uid.to_string());
        let same = Preconditions { uid, resource_version: Some(claim.resource_version.clone()) };
        let params = DeleteParams::default().preconditions(same);
        let claims = context.kubernetes.within::<PersistentVolumeClaim>(namespace);
        if !write(context, DurableStep::DeleteLostClaim, claims.delete(&claim.reference.name, &params)).await? {
            return Ok(Outcome::Retry);
        }
        context.metrics.lost_deleted("PersistentVolumeClaim");
        context.events.record(lost::claim_deleted_event(pv, claim));
    }
    for pod in pods {
        let mut params =
            DeleteParams::default().preconditions(Preconditions { uid: pod.uid(), resource_version: None });
        let deletion = lost::pod_deletion(&context.state.read(), &pod);
        match deletion {
            PodDeletion::AlreadyUnderWay => continue,
            PodDeletion::Forced => params.grace_period_seconds = Some(0),
            PodDeletion::Graceful => {}
        }
        let api = context.kubernetes.within::<Pod>(namespace);
        write(context, DurableStep::DeleteLostPod, api.delete(&pod.name_any(), &params)).await?;
    }
    Ok(Outcome::wait(lost::claim_deletion_wait(claim)))
}
