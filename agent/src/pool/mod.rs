//! Pools: finding them, telling them apart, and accounting for their space.

pub mod identity;
pub mod memory;
pub mod patience;
pub mod quota;
pub mod roots;
mod site;
pub mod space;
pub mod survey;

use berth_shared::{
    ids::PoolId,
    proto::{Layout, PoolState},
};

use crate::{device::Device, host::mounts::Place};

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

/// Why a pool is not ready.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub state: PoolState,
    /// The cause and the remedy.
    pub message: String,
}

impl Problem {
    pub fn new(state: PoolState, message: impl Into<String>) -> Self {
        Self { state, message: message.into() }
    }

    pub fn refused(message: impl Into<String>) -> Self {
        Self::new(PoolState::Refused, message)
    }
}

impl From<std::io::Error> for Problem {
    fn from(error: std::io::Error) -> Self {
        match rustix::io::Errno::from_io_error(&error) {
            Some(rustix::io::Errno::LOOP) => Self::refused("the path passes through a link: name the link's target"),
            Some(rustix::io::Errno::NOTDIR) => {
                Self::refused("the path passes through a file or a link: name a directory")
            }
            Some(rustix::io::Errno::NOSYS) => {
                Self::new(PoolState::Failed, "the kernel lacks openat2: use Linux 5.8 or later")
            }
            Some(_) => Self::new(PoolState::Failed, format!("{error}: check the disk and the kernel's log")),
            None => Self::new(PoolState::Failed, error.to_string()),
        }
    }
}
