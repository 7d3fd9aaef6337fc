//! Block devices: telling them apart, and deciding which may be offered.

mod identity;
pub mod ids;
pub mod links;
pub mod probe;
pub mod program;
pub mod records;
pub mod sysfs;
pub mod topology;

use std::{io, ops::Range, path::PathBuf};

use berth_shared::{
    bytes::Bytes,
    identifiers::Identifiers,
    ids::{PoolId, VolumeId},
};

use crate::{
    host::{Dev, mounts::DeviceNumber},
    sys::block::{Access, Block},
};

/// The loop devices of images: clear of those that others get, and valid however many partitions the module allows.
pub const IMAGE_LOOPS: Range<usize> = 2048..4096;

/// The index of the loop device of this name, if it is one of those for images.
pub fn image_loop_index(name: &str) -> Option<usize> {
    name.strip_prefix("loop")?.parse().ok().filter(|index| IMAGE_LOOPS.contains(index))
}

/// A device under the name that it had at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub id: PoolId,
    pub identifiers: Identifiers,
    /// The kernel's, as in `/sys/class/block`.
    pub name: String,
    pub number: DeviceNumber,
    pub size: Bytes,
    /// Whether it was blank, and nothing named it.
    pub free: bool,
    /// The volumes that PersistentVolumes put on it.
    pub named_for: Vec<VolumeId>,
    /// Whether a PersistentVolume of another node names it, or may.
    pub named_elsewhere: bool,
    /// Whether that PersistentVolume surely means this disk.
    pub used_elsewhere: bool,
    /// Whether it holds only what a weak wipe left, and its LocalStorage now promises zeroes.
    pub needs_zeroing: bool,
    pub enrol_token: Option<String>,
    /// Present if it holds data that no record accounts for.
    pub adopt_token: Option<String>,
}

impl Device {
    /// Nothing is known of it yet.
    fn new(id: PoolId, identifiers: Identifiers, name: String, number: DeviceNumber, size: Bytes) -> Self {
        Self {
            id,
            identifiers,
            name,
            number,
            size,
            free: false,
            named_for: Vec::new(),
            named_elsewhere: false,
            used_elsewhere: false,
            needs_zeroing: false,
            enrol_token: None,
            adopt_token: None,
        }
    }

    /// The loop device that has this name now.
    pub fn named(dev: &Dev, name: &str) -> io::Result<Self> {
        let (number, entry) = topology::Entry::read(dev, name.into())?.ok_or(io::ErrorKind::NotFound)?;
        let identifiers = identity::read(dev, name, number)?;
        let identity = berth_shared::identifiers::identity(&identifiers).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self::new(PoolId::for_device(&identity), identifiers, entry.name, number, entry.size))
    }

    /// Its best identifier.
    pub fn identity(&self) -> String {
        berth_shared::identifiers::identity(&self.identifiers).unwrap_or_default()
    }

    /// Its node, on the host.
    pub fn host_path(&self) -> PathBuf {
        Dev("/dev".into()).node(&self.name)
    }
}

impl Dev {
    /// Opens a device, and then checks all its identifiers. While it is open, no other can take its name.
    pub fn open(&self, device: &Device, access: Access) -> io::Result<Block> {
        let block = Block::open(&self.node(&device.name), device.number.raw(), access)?;
        if identity::read(self, &device.name, device.number)? != device.identifiers {
            return Err(io::Error::other(format!("{} is now another device", device.host_path().display())));
        }
        Ok(block)
    }
}
