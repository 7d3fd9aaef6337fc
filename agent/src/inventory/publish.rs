//! The inventory as others see it: whole for `GetInfo`, and by its changes for `Watch`.

use std::mem;

use berth_shared::proto::{self, Layout, PoolState, watch_response::Update};
use tokio::sync::broadcast;

use super::Inventory;
use crate::pool::Pool;

const CAPABILITIES: [&str; 10] = [
    "layout/directory",
    "layout/dedicated",
    "layout/device",
    "layout/image",
    "expand",
    "adopt",
    "cordon",
    "import",
    proto::IDLE_VOLUMES,
    proto::DEVICE_IDENTIFIERS,
];

impl Inventory {
    pub fn info(&self) -> proto::Info {
        let (pools, devices) = by_kind(self.published.clone());
        proto::Info {
            node: self.node.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            capabilities: CAPABILITIES.map(String::from).into(),
            pools,
            devices,
            volumes: self.shelves.values().flat_map(|shelf| shelf.volumes.values()).map(|(v, _)| v.clone()).collect(),
            configured: self.configured,
            revision: self.revision,
        }
    }

    /// A snapshot, and every update after it.
    pub fn subscribe(&self) -> (proto::Info, broadcast::Receiver<Update>) {
        (self.info(), self.updates.subscribe())
    }

    fn describe_pools(&self) -> Vec<proto::Pool> {
        let describe = |pool: &Pool| {
            let shelf = pool.id.as_ref().and_then(|id| self.shelves.get(id));
            let filesystem = pool.disk.as_ref().and_then(|disk| {
                let ledger = self.ledger(disk.place.device)?;
                Some(proto::Filesystem {
                    id: disk.place.device.to_string(),
                    r#type: disk.fs_type.clone(),
                    size_bytes: ledger.usage.size.0,
                    reserved_bytes: ledger.reserved().0,
                    allocated_bytes: ledger.allocated.0,
                    used_bytes: ledger.usage.used.0,
                    available_bytes: self.available(pool).0,
                })
            });
            let no_space = || self.promised_outside_records(pool.disk.as_ref()?.place.device).err();
            proto::Pool {
                id: pool.id.as_ref().map(ToString::to_string).unwrap_or_default(),
                path: pool.path.clone(),
                storage: pool.storage.clone(),
                state: pool.problem.as_ref().map_or(PoolState::Ready, |problem| problem.state).into(),
                problem: pool
                    .problem
                    .as_ref()
                    .map(|problem| problem.message.clone())
                    .or_else(no_space)
                    .unwrap_or_default(),
                shared_with: pool.disk.as_ref().and_then(|disk| disk.shared_with.clone()).unwrap_or_default(),
                offered: pool.offered,
                cordoned: pool.cordoned,
                filesystem,
                layout: pool.layout.into(),
                sizes_enforced: pool.sizes_enforced,
                device: pool.device.as_ref().map(|device| proto::Device {
                    identity: device.identity(),
                    identifiers: device.identifiers.clone(),
                    name: device.name.clone(),
                    size_bytes: device.size.0,
                    available_bytes: self.available(pool).0,
                    enrol_token: device.enrol_token.clone().unwrap_or_default(),
                    adopt_token: device.adopt_token.clone().unwrap_or_default(),
                    links_path: self.links_path.clone(),
                }),
                allocated_bytes: shelf.map_or(0, |shelf| shelf.allocated.0),
                volume_count: shelf.map_or(0, |shelf| shelf.volumes.len() as u64),
            }
        };
        self.pools.iter().map(describe).collect()
    }

    /// Tells watchers what has changed. A pool that is added or removed moves those after it.
    pub(super) fn publish(
        &mut self,
        changed: impl IntoIterator<Item = proto::Volume>,
        removed: impl IntoIterator<Item = proto::Volume>,
    ) {
        let (pools, devices) = by_kind(self.describe_pools());
        let before = mem::replace(&mut self.published, [pools, devices].concat());
        let news = (0..).zip(&self.published).filter(|(place, pool)| before.get(*place as usize) != Some(pool));
        let change = proto::Change {
            revision: self.revision + 1,
            pools: news.map(|(place, pool)| (place, pool.clone())).collect(),
            pool_count: self.published.len().try_into().unwrap_or(u32::MAX),
            changed: changed.into_iter().collect(),
            removed: removed.into_iter().collect(),
        };
        if change.pools.len() + change.changed.len() + change.removed.len() > 0 || before.len() != self.published.len()
        {
            self.revision = change.revision;
            self.updates.send(Update::Change(change)).ok();
        }
    }
}

/// Directories, and devices.
fn by_kind(pools: Vec<proto::Pool>) -> (Vec<proto::Pool>, Vec<proto::Pool>) {
    pools.into_iter().partition(|pool| pool.layout() != Layout::Device)
}
