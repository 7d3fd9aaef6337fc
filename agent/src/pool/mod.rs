//! Pools: finding them, telling them apart, and accounting for their space.

pub mod devices;
pub mod identity;
pub mod memory;
pub mod quota;
mod site;
pub mod space;
pub mod survey;

use berth_shared::{ids::PoolId, proto::Layout};

use crate::{device::Device, host::mounts::Place, place::Problem};

/// What a survey found at one path. A device is a pool of one volume.
#[derive(Clone, Debug)]
pub struct Pool {
    /// Unique among a survey's pools.
    pub id: Option<PoolId>,
    pub path: String,
    pub storage: String,
    pub offered: bool,
    pub cordoned: bool,
    pub layout: Layout,
    pub sizes_enforced: bool,
    pub problem: Option<Problem>,
    /// Present if the pool's ID was read at `path`.
    pub disk: Option<Disk>,
    /// Present if it is a device, and that is attached.
    pub device: Option<Device>,
}

#[derive(Clone, Debug)]
pub struct Disk {
    pub place: Place,
    pub fs_type: String,
    pub limits: space::Limits,
    pub usage: space::Usage,
    /// Present if new directories get a quota.
    pub quotas: Option<quota::Enforcement>,
}
