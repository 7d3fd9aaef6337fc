//! `uncordon`: let a pool or device take new volumes again.

use berth_api::names;
use berth_core::objects::Node;

use crate::{
    clients::{kubernetes::Cluster, node_annotations},
    confirm,
    lookup::NodePool,
    options::DiskOptions,
    outcome::Outcome,
    output,
};

pub async fn run(cluster: &Cluster, options: &DiskOptions) -> anyhow::Result<Outcome> {
    match NodePool::find(cluster, options).await {
        Ok(found) => uncordon(cluster, &found, options).await?,
        // The agent no longer reports a disk that was replaced or removed, but the Node can still list it.
        Err(_) if is_listed(cluster, options).await? => remove_entry(cluster, options).await?,
        Err(error) => return Err(error),
    }
    Ok(Outcome::Success)
}

async fn uncordon(cluster: &Cluster, found: &NodePool, options: &DiskOptions) -> anyhow::Result<()> {
    let NodePool { node, pool, .. } = found;
    output::print_line(format!("{} on node {node} takes new volumes again.", pool.path))?;
    if confirm::unless_dry_run(options.change) {
        let remove = |list: &mut Vec<String>| list.retain(|listed| *listed != pool.id && *listed != pool.path);
        node_annotations::edit_list(cluster, node, names::CORDON, remove).await?;
        found.wait_until(cluster, |pool| !pool.cordoned).await?;
    }
    Ok(())
}

async fn is_listed(cluster: &Cluster, options: &DiskOptions) -> anyhow::Result<bool> {
    let node = cluster.api().get_opt(&options.node).await?.map(Node::from_decoded);
    Ok(node.is_some_and(|node| node.cordoned_pools.contains(&options.disk)))
}

async fn remove_entry(cluster: &Cluster, DiskOptions { node, disk, change }: &DiskOptions) -> anyhow::Result<()> {
    output::print_line(format!("{disk} is no longer cordoned on node {node}."))?;
    if confirm::unless_dry_run(*change) {
        node_annotations::edit_list(cluster, node, names::CORDON, |list| list.retain(|listed| listed != disk)).await?;
    }
    Ok(())
}
