//! What an operation needs to know of a pool.

use berth_shared::{ids::PoolId, proto::Layout};

use crate::{
    device::Device,
    host::mounts::{DeviceNumber, Place},
    pool::{Pool, quota::Enforcement},
};

/// A pool that was ready at the last survey.
#[derive(Clone)]
pub struct ReadyPool {
    pub id: PoolId,
    pub path: String,
    pub offered: bool,
    pub cordoned: bool,
    pub layout: Layout,
    pub quotas: Option<Enforcement>,
    pub backing: Backing,
    /// Whether another node has this very directory, and makes the volumes there.
    pub is_shared: bool,
}

#[derive(Clone, Debug)]
pub enum Backing {
    Folder(Place),
    Device(Device),
}

impl ReadyPool {
    /// Nothing for a pool that could not be read.
    pub fn of(pool: &Pool) -> Option<Self> {
        let folder = pool.disk.as_ref().map(|disk| Backing::Folder(disk.place.clone()));
        let backing = folder.or_else(|| pool.device.clone().map(Backing::Device))?;
        Some(Self {
            id: pool.id.clone()?,
            path: pool.path.clone(),
            offered: pool.offered,
            cordoned: pool.cordoned,
            layout: pool.layout,
            quotas: pool.disk.as_ref().and_then(|disk| disk.quotas),
            backing,
            is_shared: pool.disk.as_ref().is_some_and(|disk| disk.shared_with.is_some()),
        })
    }

    /// The filesystem or device that its I/O goes to.
    pub fn disk(&self) -> DeviceNumber {
        match &self.backing {
            Backing::Folder(place) => place.device,
            Backing::Device(device) => device.number,
        }
    }
}
