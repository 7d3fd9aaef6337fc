//! `cordon`: put no new volume on a pool or device.

use berth_api::names;
use berth_core::decide::agent_config;
use berth_shared::proto::{self, Info, Pool};

use crate::{
    clients::{kubernetes::Cluster, node_annotations},
    confirm,
    lookup::NodePool,
    options::{DiskOptions, NodeFilter},
    outcome::Outcome,
    output,
    view::ClusterView,
};

pub async fn run(cluster: &Cluster, options: &DiskOptions) -> anyhow::Result<Outcome> {
    let found = NodePool::find(cluster, options).await?;
    let NodePool { node, pool, .. } = &found;
    output::print_line(format!(
        "{} on node {node} takes no new volumes. Those that it has are still served.",
        pool.path
    ))?;
    if !confirm::unless_dry_run(options.change) {
        return Ok(Outcome::Success);
    }
    let entry = if pool.id.is_empty() { &pool.path } else { &pool.id };
    let add = |list: &mut Vec<String>| {
        list.retain(|listed| *listed != pool.id && *listed != pool.path);
        list.push(entry.clone());
    };
    node_annotations::edit_list(cluster, node, names::CORDON, add).await?;
    found.wait_until(cluster, |pool| pool.cordoned).await?;
    wait_for_idle_images(cluster, node, pool).await?;
    Ok(Outcome::Success)
}

/// Waits until the agent has detached the pool's images that no pod uses. Says if any image still keeps the disk busy.
async fn wait_for_idle_images(cluster: &Cluster, node: &str, pool: &Pool) -> anyhow::Result<()> {
    let view = ClusterView::load_with_pods(cluster, &NodeFilter::only(node)).await?;
    let Some(inventory) = view.inventories.get(node) else { return Ok(()) };
    if attached_images(inventory, pool).is_empty() {
        return Ok(());
    }
    if !inventory.capabilities.iter().any(|capability| capability == proto::IDLE_VOLUMES) {
        return output::print_line(
            "Its images keep the disk busy, since the node's agent does not detach them: upgrade the agent.",
        );
    }

    let idle = agent_config::idle_volumes(&view.state, node);
    let attached_and_in_use = async || {
        let attached = attached_images(&view.fetch_inventory(cluster, node).await?, pool);
        let is_any_idle = idle.iter().any(|idle| attached.iter().any(|id| id == idle.as_str()));
        Ok(if is_any_idle { None } else { Some(attached) })
    };
    match cluster.poll(attached_and_in_use).await? {
        Some(in_use) if in_use.is_empty() => Ok(()),
        Some(in_use) => output::print_line(format!(
            "Pods use these images, which keep the disk busy until the pods end: {}",
            in_use.join(", ")
        )),
        None => {
            output::print_line("Some of its images are still in use on the node, by no pod, and keep the disk busy.")
        }
    }
}

/// The IDs of the pool's volumes that have a loop device.
fn attached_images(inventory: &Info, pool: &Pool) -> Vec<String> {
    let in_pool = inventory.volumes.iter().filter(|volume| volume.pool_id == pool.id);
    let attached = in_pool.filter(|volume| volume.layout().properties().uses_loop_device && !volume.unlinked);
    attached.map(|volume| volume.id.clone()).collect()
}
