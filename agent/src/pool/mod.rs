//! Pools: what one is, how it is identified on its disk, and its space and quotas.

pub mod identity;
pub mod import_mark;
pub mod owner;
pub mod quota;
pub mod ready;
pub mod space;

use berth_shared::{bytes::Bytes, ids::PoolId, layout::Layout, proto::PoolState};
use ready::{Backing, ReadyPool};

use crate::{
    device::attached::AttachedDevice,
    host::mounts::{DeviceNumber, Location},
    problem::Problem,
};

/// What a survey found at one path. A device is a pool of one volume.
#[derive(Clone, Debug)]
pub struct Pool {
    /// Unique among a survey's pools.
    pub id: Option<PoolId>,
    pub path: String,
    /// The name of its LocalStorage.
    pub storage: String,
    /// Whether it may take new volumes while it has no problem.
    pub offered: bool,
    pub cordoned: bool,
    pub layout: Layout,
    pub sizes_enforced: bool,
    pub problem: Option<Problem>,
    /// Present if the pool's ID was read at `path`.
    pub filesystem: Option<PoolFilesystem>,
    /// Present if it is a device, and that is attached.
    pub device: Option<AttachedDevice>,
}

#[derive(Clone, Debug)]
pub struct PoolFilesystem {
    pub location: Location,
    pub fs_type: String,
    pub limits: space::Limits,
    pub usage: space::FilesystemUsage,
    /// Present if new directories get a quota.
    pub quotas: Option<quota::QuotaSupport>,
    /// Another node that has this very directory, and promises its space.
    pub shared_with: Option<String>,
    /// Whether the pool names no node, so that any node may have made volumes in it.
    pub lacks_owner: bool,
}

/// A folder of volumes that the agent cannot serve, as when its pool's ID is damaged. Its volumes keep their space.
#[derive(Clone, Debug)]
pub struct UnservedPool {
    pub path: String,
    pub filesystem: DeviceNumber,
    /// The sum of the sizes in its records. Absent if one of them cannot be read.
    pub promised: Option<Bytes>,
}

impl Pool {
    pub fn is_hung(&self) -> bool {
        self.problem.as_ref().is_some_and(|problem| problem.state == PoolState::Hung)
    }

    pub fn is_unreadable(&self) -> bool {
        self.problem.as_ref().is_some_and(Problem::is_unreadable)
    }

    /// Absent if the pool was not found. The caller decides whether a problem matters.
    pub fn to_ready(&self) -> Option<ReadyPool> {
        let filesystem = self.filesystem.as_ref();
        let backing = match filesystem {
            Some(filesystem) => Backing::Filesystem(filesystem.location.clone()),
            None => Backing::Device(self.device.clone()?),
        };
        Some(ReadyPool {
            id: self.id.clone()?,
            path: self.path.clone(),
            offered: self.offered,
            cordoned: self.cordoned,
            layout: self.layout,
            quotas: filesystem.and_then(|filesystem| filesystem.quotas),
            backing,
            shared_with: filesystem.and_then(|filesystem| filesystem.shared_with.clone()),
        })
    }
}
