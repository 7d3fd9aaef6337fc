//! The node's pools and volumes in memory: the books that space is promised from, and the source of `Watch`.
//!
//! The records on disk are the truth. Every operation reads them, and then reports here.

mod books;
mod publish;
mod ready;
mod shelf;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
};

use berth_shared::{
    bytes::Bytes,
    ids::{PoolId, VolumeId},
    proto::{self, VolumeState, watch_response::Update},
};
pub use ready::{Backing, ReadyPool};
use shelf::Shelf;
use tokio::sync::broadcast;

use crate::{
    error::Error,
    host::mounts::DeviceNumber,
    place::Problem,
    pool::{Pool, Unserved, space::Usage},
};

/// A pool's volumes as they were read from its disk.
pub type Contents = Vec<(VolumeId, proto::Volume)>;

pub struct Inventory {
    node: String,
    links_path: String,
    configured: bool,
    revision: u64,
    /// Counts the times that credits were lost by reading a pool anew.
    pub readings: u64,
    pools: Vec<Pool>,
    unserved: Vec<Unserved>,
    /// What the controller says was promised to the frozen volumes whose records do not show it.
    pub frozen_sizes: BTreeMap<VolumeId, Bytes>,
    /// The pools and then the devices, as watchers last saw them.
    published: Vec<proto::Pool>,
    shelves: BTreeMap<PoolId, Shelf>,
    measured_foreign: HashMap<DeviceNumber, Bytes>,
    updates: broadcast::Sender<Update>,
}

impl Inventory {
    pub fn new(node: String, links_path: String) -> Self {
        Self {
            node,
            links_path,
            configured: false,
            revision: 0,
            readings: 0,
            pools: Vec::new(),
            unserved: Vec::new(),
            frozen_sizes: BTreeMap::new(),
            published: Vec::new(),
            shelves: BTreeMap::new(),
            measured_foreign: HashMap::new(),
            updates: broadcast::channel(512).0,
        }
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn pools(&self) -> &[Pool] {
        &self.pools
    }

    pub fn ready_pool(&self, id: &PoolId) -> Result<ReadyPool, Error> {
        let pool = self.pools.iter().find(|pool| pool.id.as_ref() == Some(id));
        match pool {
            Some(Pool { problem: Some(problem), path, .. }) => {
                Err(Error::PoolUnusable { path: path.clone(), problem: problem.message.clone() })
            }
            pool => pool.and_then(ReadyPool::of).ok_or_else(|| Error::UnknownPool(id.clone())),
        }
    }

    pub fn is_configured(&self) -> bool {
        self.configured
    }

    pub fn has(&self, pool: &PoolId, id: &VolumeId) -> bool {
        self.shelves.get(pool).is_some_and(|shelf| shelf.volumes.contains_key(id))
    }

    pub fn state_of(&self, pool: &PoolId, id: &VolumeId) -> Option<VolumeState> {
        self.shelves.get(pool)?.volumes.get(id).map(|(volume, _)| volume.state())
    }

    /// The IDs of a pool's volumes. Absent if the pool was never read.
    pub fn volume_ids(&self, pool: &PoolId) -> Option<BTreeSet<VolumeId>> {
        self.shelves.get(pool).filter(|shelf| shelf.was_read).map(|shelf| shelf.volumes.keys().cloned().collect())
    }

    /// Notes that a survey begins to read a pool. What calls change from now on is newer than what it finds.
    pub fn begin_reading(&mut self, pool: &PoolId) {
        self.shelves.entry(pool.clone()).or_default().changed_while_read = Some(BTreeSet::new());
    }

    pub fn is_empty(&self, pool: &PoolId) -> bool {
        self.shelves.get(pool).is_none_or(|shelf| shelf.volumes.is_empty() && shelf.held == Bytes::ZERO)
    }

    /// The volumes of the pool that are in a state.
    pub fn volumes_in(&self, pool: &PoolId, state: VolumeState) -> Vec<VolumeId> {
        let volumes = self.shelves.get(pool).into_iter().flat_map(|shelf| &shelf.volumes);
        volumes.filter(|(_, (volume, _))| volume.state() == state).map(|(id, _)| id.clone()).collect()
    }

    /// Takes over a survey's pools, and the volumes of those that it read anew. A missing pool keeps its volumes.
    pub fn set_pools(
        &mut self,
        pools: Vec<Pool>,
        unserved: Vec<Unserved>,
        read: Vec<(PoolId, Contents)>,
        configured: bool,
    ) {
        let is_listed = |id: &PoolId| pools.iter().any(|pool| pool.id.as_ref() == Some(id));
        let unlisted =
            self.shelves.extract_if(.., |id, _| !is_listed(id)).flat_map(|(_, shelf)| shelf.volumes.into_values());
        let (mut changed, mut removed) = (Vec::new(), Vec::from_iter(unlisted.map(|(volume, _)| volume)));
        for (pool, mut volumes) in read {
            self.readings += 1;
            let shelf = self.shelves.entry(pool).or_default();
            let newer = shelf.changed_while_read.take().unwrap_or_default();
            let mut old = mem::replace(shelf, Shelf { held: shelf.held, was_read: true, ..Shelf::default() }).volumes;
            volumes.retain(|(id, _)| !newer.contains(id));
            volumes.extend(newer.into_iter().filter_map(|id| Some((id.clone(), old.get(&id)?.0.clone()))));
            for (id, volume) in volumes {
                let old = old.remove(&id).map(|(old, _)| old);
                let volume = with_usage_of(old.as_ref(), volume);
                changed.extend((old.as_ref() != Some(&volume)).then(|| volume.clone()));
                shelf.put(id, volume, Bytes::ZERO);
            }
            removed.extend(old.into_values().map(|(volume, _)| volume));
        }
        for pool in &pools {
            // The volumes of a pool that cannot be read are still mounted, and can still fill up.
            let still_there = pool.problem.as_ref().is_some_and(Problem::is_unreadable);
            if let Some(shelf) = pool.id.as_ref().and_then(|id| self.shelves.get_mut(id)) {
                shelf.device =
                    pool.disk.as_ref().map(|disk| disk.place.device).or(shelf.device.filter(|_| still_there));
            }
        }
        self.shelves.values_mut().for_each(|shelf| shelf.changed_while_read = None);
        (self.pools, self.unserved, self.configured) = (pools, unserved, configured);
        self.publish(changed, removed);
    }

    /// Notes what a volume holds. Watchers hear of it only when it has outgrown its size, or no longer has.
    pub fn set_used(&mut self, pool: &PoolId, id: &VolumeId, bytes: Option<Bytes>, inodes: Option<u64>) {
        let Some((volume, _)) = self.shelves.get_mut(pool).and_then(|shelf| shelf.volumes.get_mut(id)) else { return };
        (volume.used_bytes, volume.used_inodes) =
            (bytes.map(|bytes| bytes.0).or(volume.used_bytes), inodes.or(volume.used_inodes));
        if volume.outgrown != is_outgrown(volume) {
            let volume = volume.clone();
            self.put(pool, id, volume);
        }
    }

    /// The committed volumes of a pool that pass a test.
    pub fn select(&self, pool: &PoolId, passes: impl Fn(&proto::Volume) -> bool) -> Contents {
        let volumes =
            self.shelves.get(pool).into_iter().flat_map(|shelf| &shelf.volumes).map(|(id, (volume, _))| (id, volume));
        let selected = volumes.filter(|(_, volume)| volume.state() == VolumeState::Committed && passes(volume));
        selected.map(|(id, volume)| (id.clone(), volume.clone())).collect()
    }

    /// Notes what holds up a volume's wipe.
    pub fn note(&mut self, pool: &PoolId, id: &VolumeId, problem: String) {
        let volume = self.shelves.get(pool).and_then(|shelf| shelf.volumes.get(id)).map(|(volume, _)| volume.clone());
        if let Some(volume) = volume.filter(|volume| volume.state() == VolumeState::Wiping) {
            self.put(pool, id, proto::Volume { problem, ..volume });
        }
    }

    pub fn put(&mut self, pool: &PoolId, id: &VolumeId, mut volume: proto::Volume) {
        let shelf = self.shelves.entry(pool.clone()).or_default();
        let (old, credit) = shelf.take(id).unzip();
        if let Some(old) = old.as_ref().filter(|_| volume.state() == VolumeState::Frozen) {
            volume.size_bytes = volume.size_bytes.max(old.size_bytes);
        }
        if let Some(old) = old.as_ref().filter(|old| old.state() == VolumeState::Wiping && volume.problem.is_empty()) {
            volume.problem.clone_from(&old.problem);
        }
        let volume = with_usage_of(old.as_ref(), volume);
        // A wipe is about to free the data that the credit stands for.
        let credit = credit.filter(|_| volume.state() != VolumeState::Wiping).unwrap_or_default();
        shelf.put(id.clone(), volume.clone(), credit);
        self.publish(Some(volume).filter(|new| Some(new) != old.as_ref()), None);
    }

    pub fn remove(&mut self, pool: &ReadyPool, id: &VolumeId, usage: Usage) {
        self.refresh(pool, usage);
        let removed = self.shelves.get_mut(&pool.id).and_then(|shelf| shelf.take(id));
        // Only a survey can say that a device is free again.
        let listed = self.pools.iter_mut().filter(|listed| removed.is_some() && listed.id.as_ref() == Some(&pool.id));
        listed.filter_map(|listed| listed.device.as_mut()).for_each(|device| device.free = false);
        self.publish(None, removed.map(|(volume, _)| volume));
    }
}

fn is_outgrown(volume: &proto::Volume) -> bool {
    !volume.size_enforced && volume.used_bytes > Some(volume.size_bytes)
}

/// A record says nothing of what its volume holds.
fn with_usage_of(old: Option<&proto::Volume>, mut volume: proto::Volume) -> proto::Volume {
    (volume.used_bytes, volume.used_inodes) = old.map_or((None, None), |old| (old.used_bytes, old.used_inodes));
    proto::Volume { outgrown: is_outgrown(&volume), ..volume }
}
