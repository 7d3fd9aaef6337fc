//! `adopt`, `undelete` and `purge`.

use anyhow::{Context, bail, ensure};
use berth_controller::{
    api::names::{ADOPT_PREFIX, PURGE_PREFIX, ledger},
    insight::{Ledger, Phase},
};
use berth_shared::{bytes::Bytes, ids::VolumeId, proto::VolumeState};
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolume, PersistentVolumeClaim};
use kube::api::PostParams;
use serde_json::json;

use crate::{
    Finding,
    cluster::{Cluster, get, get_opt},
    look::volumes::VolumeRow,
    options::{Adoption, Care, Only},
    output::{self, say},
    picture::Picture,
};

fn only_one(mut rows: Vec<VolumeRow>, what: &str, picture: &Picture) -> anyhow::Result<VolumeRow> {
    let names: Vec<_> = rows.iter().map(|row| format!("{} on {}", row.name, row.node)).collect();
    ensure!(rows.len() < 2, "that could be {}: name the volume, and give --node", names.join(" or "));
    picture.completeness();
    rows.pop().with_context(|| format!("no agent has {what}: see kubectl berth volumes -A"))
}

/// The data that a name stands for, where it is now.
fn find(cluster: &Cluster, picture: &Picture, wish: &Adoption) -> anyhow::Result<VolumeRow> {
    let (name, mut rows) = (wish.volume.trim_start_matches("pv/"), VolumeRow::all(picture));
    let is_named = |row: &VolumeRow| row.name == name || row.id == VolumeId::for_pv(name).as_str();
    match rows.iter().any(is_named) {
        true => rows.retain(is_named),
        false => rows.retain(|row| row.namespace == cluster.namespace() && row.claim == name && row.state != "Bound"),
    }
    ensure!(
        rows.iter().all(|row| row.state != "Wiping") || rows.len() > 1,
        "it is too late: the volume is being wiped"
    );
    // A device that has moved has no record where it is now.
    let moved = |row: VolumeRow| {
        let token = |pool: &berth_shared::proto::Pool| {
            Some(pool.device.as_ref()?.adopt_token.clone()).filter(|token| !token.is_empty())
        };
        let (node, token) = picture
            .pools()
            .filter(|(node, pool)| pool.id == row.pool_id && wish.only.admits(node))
            // Where other disks have the same ID, only the admin can say which node has this one.
            .filter(|(node, pool)| **node == row.node || wish.only.node.is_some() || !picture.world.is_node_local(pool))
            .find_map(|(node, pool)| Some((node, token(pool)?)))?;
        Some(VolumeRow { node: node.clone(), token, ..row })
    };
    let found = rows.into_iter().filter_map(|row| if row.token.is_empty() { moved(row) } else { Some(row) });
    only_one(
        found.filter(|row| row.state != "Wiping" && wish.only.admits(&row.node)).collect(),
        &format!("a volume {name}"),
        picture,
    )
}

pub async fn adopt(cluster: &Cluster, wish: &Adoption, is_undelete: bool) -> anyhow::Result<Finding> {
    let picture = Picture::take(cluster, &Only { node: None }).await?;
    let (volume, world) = (find(cluster, &picture, wish)?, &picture.world);
    let id: VolumeId = volume.id.parse()?;
    let pv = world.pvs.get(&id);
    ensure!(
        !is_undelete || pv.is_some_and(|pv| pv.phase != Phase::Bound),
        "{} is not released: see kubectl berth adopt",
        volume.name
    );
    let (namespace, name) = match &wish.claim {
        Some(claim) => (cluster.namespace(), claim.as_str()),
        None => (volume.namespace.as_str(), volume.claim.as_str()),
    };
    ensure!(!name.is_empty(), "the volume has had no claim: name one");
    let claim = world.claim_named(namespace, name);
    if let Some((pv, holder)) = pv.and_then(|pv| Some((pv, &world.bound_claim(pv)?.reference))) {
        ensure!(
            (&*holder.namespace, &*holder.name) == (namespace, name),
            "the claim {}/{} has it",
            holder.namespace,
            holder.name
        );
        if pv.uid.as_str() == volume.token && pv.site().is_some_and(|site| site.node == volume.node) {
            return say(format!("{} is bound to {namespace}/{name} already.", volume.name)).map(|()| Finding::Fine);
        }
    }
    ensure!(
        wish.reserve || claim.is_none_or(|claim| claim.may_use(&id)),
        "the claim {namespace}/{name} has another volume: name a new claim, or give --reserve and then delete that one"
    );
    say(format!(
        "{} ({}) on node {} goes to the claim {namespace}/{name}, with the policy Retain.",
        volume.name,
        Bytes(volume.size_bytes),
        volume.node
    ))?;
    if !wish.care.goes_on() {
        return Ok(Finding::Fine);
    }

    // This stops a wipe that is due, even if the controller has yet to see the wish.
    if let Some(pv) = pv {
        let change = json!({"metadata": {"resourceVersion": pv.resource_version}, "spec": {"persistentVolumeReclaimPolicy": "Retain"}});
        cluster.patch::<PersistentVolume>(pv.name(), change).await?;
    }
    let claims = cluster.within::<PersistentVolumeClaim>(namespace);
    if claim.is_none() && !wish.reserve {
        let pool = picture.pools().find(|(node, pool)| **node == volume.node && pool.id == volume.pool_id);
        let storage = pool.and_then(|(_, pool)| world.storages.get(&pool.storage));
        let spec = json!({
            "storageClassName": storage.context("no LocalStorage declares the volume's pool: add it to one")?.class_name(),
            "volumeName": id,
            "volumeMode": if volume.block { "Block" } else { "Filesystem" },
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": Bytes(volume.size_bytes).to_quantity()}},
        });
        let new: PersistentVolumeClaim = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}))?;
        claims.create(&PostParams::default(), &new.into()).await.context("cannot create the claim")?;
    }
    let key = format!("{ADOPT_PREFIX}{id}");
    cluster.annotate_node(&volume.node, &key, Some(&format!("{namespace}/{name}@{}", volume.token))).await?;
    let is_adopted = async || {
        let volumes = picture.inventory(cluster, &volume.node).await?.volumes;
        Ok(volumes.iter().any(|found| found.id == volume.id && found.pv_uid != volume.token).then_some(()))
    };
    cluster.until("the volume is adopted", is_adopted).await?;
    cluster.annotate_node(&volume.node, &key, None).await?;
    if wish.reserve {
        return say("It is reserved, and binds once the claim exists and has no other volume.").map(|()| Finding::Fine);
    }
    let bound = async || {
        Ok(Some(get(&claims, name).await?)
            .filter(|claim| claim.status.as_ref().and_then(|s| s.phase.as_deref()) == Some("Bound")))
    };
    let bound =
        cluster.until("the claim is bound", bound).await?.spec.and_then(|spec| spec.volume_name).unwrap_or_default();
    ensure!(
        VolumeId::for_pv(&bound) == id,
        "the claim took {bound} meanwhile: delete it, and the next of its name gets {id}"
    );
    say("The claim is bound.").map(|()| Finding::Fine)
}

pub async fn purge(cluster: &Cluster, name: &str, only: &Only, care: Care) -> anyhow::Result<Finding> {
    let (picture, id) = (Picture::take(cluster, only).await?, VolumeId::for_pv(name));
    let (orphans, others): (Vec<_>, Vec<_>) =
        VolumeRow::all(&picture).into_iter().filter(|row| row.id == id.as_str()).partition(VolumeRow::is_orphan);
    if let Some(other) = others.iter().find(|other| orphans.iter().all(|orphan| orphan.pool_id == other.pool_id)) {
        bail!("{name} is no orphan: it is {} on node {}", other.state, other.node);
    }
    picture.world.claimed_by_stranger(&id).map_err(anyhow::Error::msg)?;
    let orphan = only_one(orphans, &format!("an orphan {name}"), &picture)?;
    output::table(cluster.options.output, std::slice::from_ref(&orphan))?;
    if !care.confirm("Wipe this volume? Its data cannot be brought back.")? {
        return Ok(Finding::Fine);
    }
    let key = format!("{PURGE_PREFIX}{id}");
    // A purge that has lapsed counts again only once the controller has seen its annotation go.
    if picture.world.ledger.has_lapsed(&orphan.node, &id, &orphan.token) {
        cluster.annotate_node(&orphan.node, &key, None).await?;
        let maps = cluster.within::<ConfigMap>(&picture.namespace);
        let is_cleared = async || {
            let ledger = get_opt(&maps, ledger::NAME).await?.map(Ledger::from_object).unwrap_or_default();
            Ok((!ledger.has_lapsed(&orphan.node, &id, &orphan.token)).then_some(()))
        };
        let no_answer = "nothing was changed, since the controller does not answer: see kubectl berth status";
        cluster.look_for(is_cleared).await?.context(no_answer)?;
    }
    let has_begun = async || {
        let info = picture.inventory(cluster, &orphan.node).await?;
        // A volume that is out of sight with its pool is not wiped.
        let is_ready = |pool: &berth_shared::proto::Pool| pool.state() == berth_shared::proto::PoolState::Ready;
        if !info.pools.iter().chain(&info.devices).filter(|pool| pool.id == orphan.pool_id).all(is_ready) {
            return Ok(None);
        }
        let volumes = info.volumes;
        let is_whole = volumes
            .iter()
            .any(|v| v.id == orphan.id && v.pool_id == orphan.pool_id && v.state() != VolumeState::Wiping);
        Ok((!is_whole).then_some(()))
    };
    let request = cluster.annotate_node(&orphan.node, &key, Some(&orphan.token));
    ensure!(
        cluster.request_once(request, has_begun, cluster.annotate_node(&orphan.node, &key, None)).await?,
        "the wipe had not begun when the wait ended, so the purge was withdrawn: see kubectl berth status"
    );
    say("The wipe has begun: kubectl berth wipes shows it.").map(|()| Finding::Fine)
}
