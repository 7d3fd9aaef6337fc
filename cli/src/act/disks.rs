//! `enrol`, `cordon` and `uncordon`.

use anyhow::{Context, ensure};
use berth_controller::{api::names, insight::Node};
use berth_shared::proto::Pool;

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
    cluster.edit_node_list(&disk.node, names::ENROL, |tokens| tokens.push(given.clone())).await?;
    await_pool(cluster, &picture, &disk.node, &pool, |now| token(now) != given).await?;
    cluster.edit_node_list(&disk.node, names::ENROL, |tokens| tokens.retain(|token| *token != given)).await?;
    let is_taken = |now: &Pool| now.problem.is_empty();
    await_pool(cluster, &picture, &disk.node, &pool, is_taken)
        .await
        .context("the device has changed meanwhile, and is not wiped")?;
    say("The wipe has begun, and the device is offered after it: kubectl berth wipes shows it.").map(|()| Finding::Fine)
}

async fn is_listed(cluster: &Cluster, disk: &Disk) -> anyhow::Result<bool> {
    let node = cluster.all().get_opt(&disk.node).await?.map(Node::from_object);
    Ok(node.is_some_and(|node| node.cordoned_pools.contains(&disk.disk)))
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
    }
    Ok(Finding::Fine)
}
