//! `hold` and `forget`.

use anyhow::{bail, ensure};
use berth_controller::{
    api::names::{self, ledger},
    insight::Pv,
};
use k8s_openapi::api::core::v1::{ConfigMap, Node, PersistentVolume};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use crate::{
    Finding,
    cluster::Cluster,
    look::volumes::VolumeRow,
    options::{Care, Only},
    output::{self, say},
    picture::Picture,
};

pub async fn hold(cluster: &Cluster, node: &str, held: bool, care: Care) -> anyhow::Result<Finding> {
    let (maps, key) = (cluster.within::<ConfigMap>(&cluster.options.berth_namespace), ledger::key(ledger::HOLD, node));
    let is_recorded = async || {
        anyhow::Ok(crate::cluster::get_opt(&maps, ledger::NAME).await?.and_then(|map| map.data?.remove(&key)).is_some())
    };
    let exists = cluster.all::<Node>().get_opt(node).await?.is_some();
    if !exists && !is_recorded().await? {
        ensure!(held, "there is no node {node}, and no hold on one");
        Picture::take(cluster, &Only { node: Some(node.into()) }).await?;
    }
    say(match held {
        true => {
            format!("Berth gives up no volume of node {node}, even if its Node is deleted, until you release the hold.")
        }
        false => format!(
            "The hold on node {node} ends. Under lostNodes.action Delete, its lost volumes may be given up at once."
        ),
    })?;
    if !care.goes_on() {
        return Ok(Finding::Fine);
    }
    if exists {
        cluster.annotate_node(node, names::HOLD, held.then_some("true")).await?;
    }
    if exists && held {
        cluster.until("the hold is recorded", async || Ok(is_recorded().await?.then_some(()))).await?;
    } else if held || is_recorded().await? {
        let metadata = json!({"name": ledger::NAME, "labels": {names::PART_OF.0: names::PART_OF.1}});
        let empty = Patch::Apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}));
        maps.patch(ledger::NAME, &PatchParams::apply("kubectl-berth"), &empty).await?;
        let change = Patch::Merge(json!({"data": {&key: held.then_some("no Node")}}));
        maps.patch(ledger::NAME, &PatchParams::default(), &change).await?;
    }
    Ok(Finding::Fine)
}

pub async fn forget(cluster: &Cluster, node: &str, disk: Option<&str>, care: Care) -> anyhow::Result<Finding> {
    let picture = Picture::take(cluster, &Only { node: Some(node.into()) }).await?;
    let world = &picture.world;
    let is_meant = |pv: &&Pv| {
        let is_disk = |id: &str, path: &str| disk.is_none_or(|disk| [id, path].contains(&disk.trim_end_matches('/')));
        pv.site.as_ref().is_some_and(|(site, path)| site.node == node && is_disk(site.pool.as_str(), path))
    };
    let is_alive = world.nodes.get(node).is_some_and(|node| node.may_be_alive());
    let is_dead = |pv: &&Pv| pv.site().is_some_and(|site| world.reach(site).is_err());
    let (dead, working): (Vec<_>, Vec<_>) = world.pvs.values().filter(is_meant).partition(is_dead);
    ensure!(
        !is_alive || world.agent(node).is_ok(),
        "node {node} is Ready, and only its agent is out of reach: mend that, or delete the Node"
    );
    ensure!(
        working.is_empty() || !dead.is_empty(),
        "its {} volumes are in order: to be rid of them, delete their claims",
        working.len()
    );
    ensure!(!dead.is_empty(), "no PersistentVolume is there: see kubectl berth volumes --node {node}");
    ensure!(
        !world.is_held(&world.ledger, node),
        "node {node} is under a hold: run kubectl berth hold --release {node} first"
    );
    if let Some((pv, damage)) = dead.iter().find_map(|pv| Some((pv, pv.damage.as_ref()?))) {
        bail!("{}: {damage}", pv.name());
    }
    if let Some(kept) = dead.iter().find(|pv| pv.keep || world.bound_claim(pv).is_some_and(|claim| claim.keep)) {
        bail!("{} or its claim is annotated with {}: remove that first", kept.name(), names::KEEP);
    }

    let mut rows = VolumeRow::all(&picture);
    rows.retain(|row| row.node == node && dead.iter().any(|pv| pv.name() == row.name));
    output::table(cluster.options.output, &rows)?;
    say(
        "These claims, their pods and their PersistentVolumes are deleted. If the disk returns, its volumes are orphans.",
    )?;
    if !care.confirm("Give these volumes up?")? {
        return Ok(Finding::Fine);
    }
    for pv in &dead {
        let metadata = json!({"resourceVersion": pv.resource_version, "annotations": {names::ABANDONED: pv.uid}});
        let change = json!({"metadata": metadata, "spec": {"persistentVolumeReclaimPolicy": "Retain"}});
        cluster.patch::<PersistentVolume>(pv.name(), change).await?;
    }
    for pv in &dead {
        let is_gone = async || {
            let found = cluster.all::<PersistentVolume>().get_opt(pv.name()).await?;
            Ok(found.is_none_or(|found| found.uid().as_deref() != Some(pv.uid.as_str())).then_some(()))
        };
        cluster.until(&format!("{} is gone", pv.name()), is_gone).await?;
    }
    say(format!("{} volumes are given up.", dead.len())).map(|()| Finding::Fine)
}
