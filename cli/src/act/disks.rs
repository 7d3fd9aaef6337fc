//! `enrol`, `cordon` and `uncordon`.

use anyhow::{Context, ensure};
use berth_controller::{api::names, insight::Node};
use berth_shared::proto::{self, Info, Layout, Pool};

use crate::{
    Finding,
    cluster::Cluster,
    look::pools::PoolRow,
    options::{Disk, Only},
    output::{self, say},
    picture::Picture,
};

async fn find(cluster: &Cluster, Disk { node, disk, .. }: &Disk) -> anyhow::Result<(Picture, Pool)> {
    let picture = Picture::take(cluster, &Only { node: Some(node.clone()) }).await?;
    picture.world.agent(node).map_err(|why| anyhow::anyhow!("node {node}: {why}"))?;
    let is_meant = |pool: &Pool| [&pool.id, &pool.path].contains(&disk) || pool.path == disk.trim_end_matches('/');
    let pool = picture.pools().map(|(_, pool)| pool).find(|pool| is_meant(pool)).cloned();
    Ok((picture, pool.with_context(|| format!("node {node} has no {disk}: see kubectl berth pools, and devices"))?))
}

async fn await_pool(
    cluster: &Cluster,
    picture: &Picture,
    node: &str,
    pool: &Pool,
    holds: impl Fn(&Pool) -> bool,
) -> anyhow::Result<()> {
    let look = async || {
        let info = picture.inventory(cluster, node).await?;
        Ok(info
            .pools
            .iter()
            .chain(&info.devices)
            .filter(|now| now.path == pool.path && now.id == pool.id)
            .all(&holds)
            .then_some(()))
    };
    cluster.until("the agent has followed", look).await
}

pub async fn enrol(cluster: &Cluster, disk: &Disk) -> anyhow::Result<Finding> {
    let (picture, pool) = find(cluster, disk).await?;
    let token = |pool: &Pool| pool.device.as_ref().map(|device| device.enrol_token.clone()).unwrap_or_default();
    let (given, state) =
        (token(&pool), if pool.problem.is_empty() { "it is free or holds a volume" } else { &pool.problem });
    ensure!(!given.is_empty(), "only a device that is left alone for its content can be enrolled, and {state}");
    output::table(Some(crate::options::Format::Wide), &[PoolRow::new(&disk.node, &pool)])?;
    if !disk.care.confirm("Wipe this device? Its data cannot be brought back.")? {
        return Ok(Finding::Fine);
    }
    let request = cluster.edit_node_list(&disk.node, names::ENROL, |tokens| tokens.push(given.clone()));
    let is_spent = async || {
        let devices = picture.inventory(cluster, &disk.node).await?.devices;
        Ok(devices.iter().all(|now| token(now) != given).then_some(()))
    };
    let withdraw = cluster.edit_node_list(&disk.node, names::ENROL, |tokens| tokens.retain(|token| *token != given));
    ensure!(
        cluster.request_once(request, is_spent, withdraw).await?,
        "the wipe had not begun when the wait ended, so the enrolment was withdrawn: see kubectl berth status"
    );
    let is_taken = |now: &Pool| now.problem.is_empty();
    await_pool(cluster, &picture, &disk.node, &pool, is_taken)
        .await
        .context("the device has changed meanwhile, and is not wiped")?;
    say("The wipe has begun, and the device is offered after it: kubectl berth wipes shows it.").map(|()| Finding::Fine)
}

async fn is_listed(cluster: &Cluster, disk: &Disk) -> anyhow::Result<bool> {
    let node = cluster.all().get_opt(&disk.node).await?.map(Node::from_decoded);
    Ok(node.is_some_and(|node| node.cordoned_pools.contains(&disk.disk)))
}

/// Waits until the pool's images that no pod uses are detached, and says whether any still keeps its disk busy.
async fn await_detached(cluster: &Cluster, node: &str, pool: &Pool) -> anyhow::Result<()> {
    let picture = Picture::with_pods(cluster, &Only { node: Some(node.into()) }).await?;
    let idle = picture.world.idle_volumes(node);
    let attached = |info: &Info| {
        let images = info.volumes.iter().filter(|volume| volume.pool_id == pool.id && volume.layout() == Layout::Image);
        images.filter(|volume| !volume.unlinked).map(|volume| volume.id.clone()).collect::<Vec<_>>()
    };
    let Some(before) = picture.inventories.get(node).filter(|info| !attached(info).is_empty()) else { return Ok(()) };
    if !before.capabilities.iter().any(|capability| capability == proto::IDLE_VOLUMES) {
        return say("Its images keep the disk busy, since the node's agent does not detach them: upgrade the agent.");
    }
    let look = async || {
        let left = attached(&picture.inventory(cluster, node).await?);
        Ok(left.iter().all(|id| idle.iter().all(|idle| idle.as_str() != id)).then_some(left))
    };
    match cluster.look_for(look).await? {
        Some(left) if left.is_empty() => Ok(()),
        Some(left) => {
            say(format!("Pods use these images, which keep the disk busy until the pods end: {}", left.join(", ")))
        }
        None => say("Some of its images are still in use on the node, by no pod, and keep the disk busy."),
    }
}

pub async fn cordon(cluster: &Cluster, disk: &Disk, cordoned: bool) -> anyhow::Result<Finding> {
    let (picture, pool) = match find(cluster, disk).await {
        // Its disk has been replaced or removed.
        Err(_) if !cordoned && is_listed(cluster, disk).await? => {
            say(format!("{} is no longer cordoned on node {}.", disk.disk, disk.node))?;
            if disk.care.goes_on() {
                cluster
                    .edit_node_list(&disk.node, names::CORDON, |list| list.retain(|name| *name != disk.disk))
                    .await?;
            }
            return Ok(Finding::Fine);
        }
        found => found?,
    };
    let takes = if cordoned { "no new volumes. Those that it has are still served" } else { "new volumes again" };
    say(format!("{} on node {} takes {takes}.", pool.path, disk.node))?;
    if disk.care.goes_on() {
        let edit = |list: &mut Vec<String>| {
            list.retain(|name| ![&pool.id, &pool.path].contains(&name));
            list.extend(cordoned.then(|| if pool.id.is_empty() { &pool.path } else { &pool.id }.clone()));
        };
        cluster.edit_node_list(&disk.node, names::CORDON, edit).await?;
        await_pool(cluster, &picture, &disk.node, &pool, |now| now.cordoned == cordoned).await?;
        if cordoned {
            await_detached(cluster, &disk.node, &pool).await?;
        }
    }
    Ok(Finding::Fine)
}
