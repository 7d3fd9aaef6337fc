//! Pools: finding them, telling them apart, and accounting for their space.

pub mod devices;
pub mod identity;
pub mod memory;
pub mod owner;
pub mod quota;
mod site;
pub mod space;
pub mod survey;

use berth_shared::{bytes::Bytes, ids::PoolId, proto::Layout};

use crate::{
    device::Device,
    host::mounts::{DeviceNumber, Place},
    place::Problem,
};

/// A folder of volumes that the agent cannot serve, as when its pool's ID is damaged. Its volumes keep their space.
#[derive(Clone, Debug)]
pub struct Unserved {
    pub path: String,
    pub filesystem: DeviceNumber,
    /// The sum of the sizes in its records. Absent if one of them cannot be read.
    pub promised: Option<Bytes>,
}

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
    /// Another node that has this very directory, and promises its space.
    pub shared_with: Option<String>,
    /// Whether the pool names no node, so that any node may have made volumes in it.
    pub lacks_owner: bool,
}
