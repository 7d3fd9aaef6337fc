//! `pools`: list the folders and mounted disks that hold volumes.

use crate::{
    clients::kubernetes::Cluster, options::NodeFilter, outcome::Outcome, output, rows::pool::PoolRow, view::ClusterView,
};

pub async fn run(cluster: &Cluster, filter: &NodeFilter) -> anyhow::Result<Outcome> {
    let view = ClusterView::load(cluster, filter).await?;
    let rows: Vec<_> = view.pools().map(|(node, pool)| PoolRow::new(node, pool)).filter(|row| !row.is_device).collect();
    output::print_list(cluster.options.output, &rows, "No pools found.")?;
    Ok(view.warn_of_unreachable_agents())
}
