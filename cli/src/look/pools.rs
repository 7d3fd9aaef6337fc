//! `pools` and `devices`.

use berth_shared::proto::{Layout, Pool, PoolState};
use serde::Serialize;

use crate::{
    Finding,
    cluster::Cluster,
    options::Only,
    output::{self, Cell, Row, bar, cell, size, yes_or_no},
    picture::Picture,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolRow {
    node: String,
    id: String,
    path: String,
    storage: String,
    layout: String,
    state: String,
    size_bytes: Option<u64>,
    used_bytes: Option<u64>,
    allocated_bytes: u64,
    available_bytes: u64,
    volumes: u64,
    sizes_enforced: bool,
    /// Of a device.
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    identity: Option<String>,
    problem: String,
}

impl PoolRow {
    pub fn new(node: &str, pool: &Pool) -> Self {
        let (filesystem, device) = (pool.filesystem.as_ref(), pool.device.as_ref());
        Self {
            node: node.into(),
            id: pool.id.clone(),
            path: pool.path.clone(),
            storage: pool.storage.clone(),
            layout: format!("{:?}", pool.layout()),
            state: match pool.state() {
                PoolState::Ready if pool.cordoned => "Cordoned".into(),
                PoolState::Ready if !pool.offered => "NotOffered".into(),
                state => format!("{state:?}"),
            },
            size_bytes: filesystem.map(|filesystem| filesystem.size_bytes).or(device.map(|device| device.size_bytes)),
            used_bytes: filesystem.map(|filesystem| filesystem.used_bytes),
            allocated_bytes: pool.allocated_bytes,
            available_bytes: pool.space().filter(|_| pool.takes_volumes()).map_or(0, |space| space.available.0),
            volumes: pool.volume_count,
            sizes_enforced: pool.sizes_enforced,
            name: device.map(|device| device.name.clone()),
            identity: device.map(|device| device.identity.clone()),
            problem: pool.problem.clone(),
        }
    }
}

impl Row for PoolRow {
    fn cells(&self) -> Vec<(&'static str, Cell)> {
        let whole = self.size_bytes.unwrap_or(0);
        let mut cells = vec![
            ("NODE", cell(&self.node)),
            ("PATH", cell(&self.path)),
            ("STORAGE", cell(&self.storage)),
            ("STATE", cell(&self.state).red_if(!self.problem.is_empty())),
            ("SIZE", size(self.size_bytes)),
            ("ALLOCATED", bar(self.allocated_bytes, whole)),
        ];
        if self.layout == "Device" {
            let text = |text: &Option<String>| cell(text.clone().unwrap_or_default());
            cells.extend([("NAME", text(&self.name)), ("+IDENTITY", text(&self.identity))]);
        } else {
            cells.extend([
                ("USED", bar(self.used_bytes.unwrap_or(0), whole)),
                ("AVAILABLE", size(self.available_bytes)),
                ("VOLUMES", cell(self.volumes)),
                ("+LAYOUT", cell(&self.layout)),
                ("+ENFORCED", yes_or_no(self.sizes_enforced)),
            ]);
        }
        cells.extend([("+ID", cell(&self.id)), ("PROBLEM", cell(&self.problem))]);
        cells
    }
}

pub async fn run(cluster: &Cluster, only: &Only, devices: bool) -> anyhow::Result<Finding> {
    let picture = Picture::take(cluster, only).await?;
    let pools = picture.pools().filter(|(_, pool)| (pool.layout() == Layout::Device) == devices);
    let rows: Vec<_> = pools.map(|(node, pool)| PoolRow::new(node, pool)).collect();
    output::list(cluster.options.output, &rows, if devices { "No devices found." } else { "No pools found." })?;
    Ok(picture.completeness())
}
