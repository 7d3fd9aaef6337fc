//! The floor: a provisioner that writes a PV as soon as a claim is handed to it, and touches no disk.

use std::{
    collections::{HashMap, HashSet},
    fmt::Display,
    sync::Arc,
};

use berth_api::names::k8s;
use k8s_openapi::api::{
    core::v1::{Node, PersistentVolume, PersistentVolumeClaim},
    storage::v1::StorageClass,
};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};
use tokio::{sync::Semaphore, task::JoinSet};

use crate::run::{create, follow};

pub const CLASS: &str = "berth-bench-floor";
const PROVISIONER: &str = "floor.berth.dev";
/// As many as Berth's controller has.
const REQUESTS: usize = 16;

fn volume(claim: &PersistentVolumeClaim, hostnames: &HashMap<String, String>) -> Value {
    let hostname = claim.annotations().get(k8s::SELECTED_NODE).and_then(|node| hostnames.get(node));
    let rule = json!({"key": k8s::HOSTNAME, "operator": "In", "values": [hostname]});
    let spec = json!({
        "capacity": claim.spec.as_ref().and_then(|spec| spec.resources.as_ref()).map(|resources| &resources.requests),
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": CLASS,
        "persistentVolumeReclaimPolicy": "Delete",
        "local": {"path": "/mnt"},
        "claimRef": claim.object_ref(&()),
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}},
    });
    let metadata = json!({"name": format!("pvc-{}", claim.uid().unwrap_or_default()), "annotations": {k8s::PROVISIONED_BY: PROVISIONER}});
    json!({"metadata": metadata, "spec": spec})
}

/// The run then ends for lack of progress.
fn report<T>(_slot: impl Sized, result: Result<T, impl Display>) {
    if let Err(error) = result {
        eprintln!("The floor has failed: {error:#}");
    }
}

pub async fn add_class(client: &Client) -> anyhow::Result<()> {
    let classes = Api::<StorageClass>::all(client.clone());
    if classes.get_opt(CLASS).await?.is_none() {
        create(&classes, json!({"metadata": {"name": CLASS}, "provisioner": PROVISIONER, "volumeBindingMode": "WaitForFirstConsumer"})).await?;
    }
    Ok(())
}

/// Serves until the result is dropped.
pub async fn serve(client: &Client) -> anyhow::Result<JoinSet<()>> {
    let (mut tasks, pvs, slots) =
        (JoinSet::new(), Api::<PersistentVolume>::all(client.clone()), Arc::new(Semaphore::new(REQUESTS)));
    let nodes = Api::<Node>::all(client.clone()).list(&Default::default()).await?;
    let hostnames =
        nodes.iter().filter_map(|node| Some((node.name_any(), node.labels().get(k8s::HOSTNAME)?.clone()))).collect();
    let (mut made, maker, making) = (HashSet::new(), pvs.clone(), slots.clone());
    follow(&mut tasks, Api::all(client.clone()), move |claim: PersistentVolumeClaim, exists| {
        if exists
            && claim.annotations().get(k8s::STORAGE_PROVISIONER).is_some_and(|by| by == PROVISIONER)
            && made.insert(claim.uid())
        {
            let (pvs, slots, pv) = (maker.clone(), making.clone(), volume(&claim, &hostnames));
            tokio::spawn(async move { report(slots.acquire().await, create(&pvs, pv).await) });
        }
    })
    .await?;
    let mut deleted = HashSet::new();
    follow(&mut tasks, pvs.clone(), move |pv: PersistentVolume, _| {
        let is_released = pv.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Released");
        if is_released
            && pv.annotations().get(k8s::PROVISIONED_BY).is_some_and(|by| by == PROVISIONER)
            && deleted.insert(pv.uid())
        {
            let (pvs, slots) = (pvs.clone(), slots.clone());
            tokio::spawn(async move {
                report(slots.acquire().await, pvs.delete(&pv.name_any(), &Default::default()).await)
            });
        }
    })
    .await?;
    Ok(tasks)
}
