//! Block devices: telling them apart, and deciding which may be offered.

mod identity;
pub mod links;
pub mod probe;
pub mod records;
pub mod topology;

use std::{io, path::PathBuf};

use berth_shared::{
    bytes::Bytes,
    ids::{PoolId, VolumeId},
};

use crate::{
    host::{Dev, mounts::DeviceNumber},
    sys::block::{Access, Block},
};

/// What the name of an image begins with, as its loop device shows it.
pub const IMAGE_LABEL: &str = "berth:";

/// A device under the name that it had at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub identity: String,
    /// The kernel's, as in `/sys/class/block`.
    pub name: String,
    pub number: DeviceNumber,
    pub size: Bytes,
    /// Whether it was blank, and nothing named it.
    pub free: bool,
    /// The volumes that PersistentVolumes put on it.
    pub named_for: Vec<VolumeId>,
    /// Whether a PersistentVolume of another node names it.
    pub named_elsewhere: bool,
    pub enrol_token: Option<String>,
    /// Present if it holds data that no record accounts for.
    pub adopt_token: Option<String>,
}

impl Device {
    /// Nothing is known of it yet.
    fn new(identity: String, name: String, number: DeviceNumber, size: Bytes) -> Self {
        Self {
            identity,
            name,
            number,
            size,
            free: false,
            named_for: Vec::new(),
            named_elsewhere: false,
            enrol_token: None,
            adopt_token: None,
        }
    }

    /// The device that has this name now.
    pub fn named(dev: &Dev, name: &str) -> io::Result<Self> {
        let (number, entry) = topology::Entry::read(dev, name.into())?.ok_or(io::ErrorKind::NotFound)?;
        Ok(Self::new(identity::read(dev, name, number)?.unwrap_or_default(), entry.name, number, entry.size))
    }

    pub fn id(&self) -> PoolId {
        PoolId::for_device(&self.identity)
    }

    /// Its node, on the host.
    pub fn host_path(&self) -> PathBuf {
        Dev("/dev".into()).node(&self.name)
    }
}

impl Dev {
    /// Opens a device, and then checks that it still has its identity. While it is open, no other can take its name.
    pub fn open(&self, device: &Device, access: Access) -> io::Result<Block> {
        let block = Block::open(&self.node(&device.name), device.number.raw(), access)?;
        match identity::read(self, &device.name, device.number)? {
            Some(identity) if identity == device.identity => Ok(block),
            _ => Err(io::Error::other(format!("{} is now another device", device.host_path().display()))),
        }
    }
}
