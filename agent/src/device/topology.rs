//! The node's block devices, and which is built on which.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs, io,
    path::{Path, PathBuf},
};

use berth_shared::{bytes::Bytes, ids::PoolId, proto::PoolState};

use super::{Dev, Device, IMAGE_LABEL, identity};
use crate::{
    host::mounts::{DeviceNumber, MountTable},
    place::{Problem, patience::Patience},
    sys::block::{Access, Block},
};

fn sysfs(name: &str) -> PathBuf {
    Path::new("/sys/class/block").join(name)
}

pub fn attribute(name: &str, file: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(sysfs(name).join(file))?).trim().to_owned())
}

pub fn has_attribute(name: &str, file: &str) -> bool {
    sysfs(name).join(file).exists()
}

pub fn parent_name(partition: &str) -> io::Result<String> {
    let parent = fs::canonicalize(sysfs(partition).join(".."))?;
    Ok(parent.file_name().unwrap_or_default().to_string_lossy().into_owned())
}

/// The sectors that were read, written and discarded.
pub fn traffic(name: &str) -> io::Result<[u64; 3]> {
    let stat = attribute(name, "stat")?;
    Ok([2, 6, 13].map(|field| stat.split_whitespace().nth(field).and_then(|count| count.parse().ok()).unwrap_or(0)))
}

fn number_in(directory: &Path) -> io::Result<DeviceNumber> {
    DeviceNumber::parse(fs::read_to_string(directory.join("dev"))?.trim())
        .ok_or_else(|| io::ErrorKind::InvalidData.into())
}

#[derive(Debug)]
pub struct Entry {
    pub name: String,
    pub size: Bytes,
    pub read_only: bool,
    /// Its number in its parent's table, if it is a partition.
    pub partition: Option<i32>,
    /// The devices that it is made of.
    parts: Vec<DeviceNumber>,
    /// For a loop device: the filesystem and the name of its file.
    pub backing: Option<(DeviceNumber, String)>,
    /// It changes when the name comes to stand for another medium or extent.
    pub generation: String,
    /// Set by [`Topology::identify`].
    pub identity: Option<String>,
    /// Whether reading the identity failed, so that this could be any device.
    is_unreadable: bool,
}

impl Entry {
    pub(super) fn read(dev: &Dev, name: String) -> io::Result<Option<(DeviceNumber, Self)>> {
        let sectors: u64 = attribute(&name, "size")?.parse().map_err(io::Error::other)?;
        if sectors == 0 || attribute(&name, "hidden").is_ok_and(|hidden| hidden == "1") {
            return Ok(None);
        }
        let (directory, mut parts, mut backing) = (sysfs(&name), Vec::new(), None);
        let (number, partition) =
            (number_in(&directory)?, attribute(&name, "partition").ok().and_then(|n| n.parse().ok()));
        if partition.is_some() {
            parts.push(number_in(&directory.join(".."))?);
        } else if has_attribute(&name, "loop") {
            // Its file may be on a filesystem that has failed. It is then no device that this one could be holding.
            if let Ok(file) = Block::open(&dev.node(&name), number.raw(), Access::Read)?.loop_backing() {
                parts.extend((file.device != 0).then(|| DeviceNumber::from_raw(file.device)));
                backing = Some((DeviceNumber::from_raw(file.filesystem), file.name));
            }
        } else {
            for part in fs::read_dir(directory.join("slaves"))? {
                parts.push(number_in(&part?.path())?);
            }
        }
        let generation =
            ["diskseq", "../diskseq", "start", "size"].map(|file| attribute(&name, file).unwrap_or_default()).join(" ");
        let (size, read_only) = (Bytes(sectors.saturating_mul(512)), attribute(&name, "ro")? != "0");
        Ok(Some((
            number,
            Self { name, size, read_only, partition, parts, backing, generation, identity: None, is_unreadable: false },
        )))
    }
}

/// Partitions' identities, by name and generation. Reading one can take a process and disk I/O.
pub type KnownPartitions = HashMap<(String, String), String>;

#[derive(Debug, Default)]
pub struct Topology(pub BTreeMap<DeviceNumber, Entry>);

impl Topology {
    /// Fails rather than leave out a device that is there, since that might be holding another.
    pub fn read(dev: &Dev) -> io::Result<Self> {
        let mut entries = BTreeMap::new();
        for entry in fs::read_dir("/sys/class/block")? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            match Entry::read(dev, name.clone()) {
                Ok(entry) => entries.extend(entry),
                Err(error) if error.raw_os_error() == Some(libc::ENXIO) => {}
                Err(_) if attribute(&name, "size").ok().is_none_or(|sectors| sectors == "0") => {}
                Err(error) => return Err(io::Error::other(format!("cannot read the device {name}: {error}"))),
            }
        }
        Ok(Self(entries))
    }

    /// Reads each device's identity. One whose identity cannot be read has none.
    pub fn identify(&mut self, dev: &Dev, patience: &Patience, known: &mut KnownPartitions) {
        let before = std::mem::take(known);
        for (&number, entry) in &mut self.0 {
            let (dev, name) = (dev.clone(), entry.name.clone());
            let read = move || Ok(identity::read(&dev, &name, number)?);
            let key = (entry.name.clone(), entry.generation.clone());
            let identity = match (entry.partition, before.get(&key)) {
                (None, _) => read(),
                (Some(_), Some(identity)) => Ok(Some(identity.clone())),
                (Some(_), None) => patience.run(&entry.name, read),
            };
            (entry.is_unreadable, entry.identity) = (identity.is_err(), identity.ok().flatten());
            known.extend(entry.partition.and(entry.identity.clone()).map(|identity| (key, identity)));
        }
    }

    /// All that a device lies within: its parts, the filesystem under its file, and so on down.
    pub fn beneath(&self, number: DeviceNumber) -> BTreeSet<DeviceNumber> {
        let (mut found, mut next) = (BTreeSet::new(), vec![number]);
        while let Some(number) = next.pop() {
            let Some(entry) = self.0.get(&number) else { continue };
            let below = entry.parts.iter().chain(entry.backing.iter().map(|(filesystem, _)| filesystem));
            next.extend(below.filter(|&&below| found.insert(below)));
        }
        found
    }

    pub fn id_of(&self, number: DeviceNumber) -> Option<PoolId> {
        self.0.get(&number)?.identity.as_deref().map(PoolId::for_device)
    }

    /// Whether a device lies within one of these, or is an Image volume or lies within one.
    pub fn is_within(&self, number: DeviceNumber, owned: &BTreeSet<PoolId>) -> bool {
        let is_image = |number| {
            self.0
                .get(number)
                .and_then(|entry| entry.backing.as_ref())
                .is_some_and(|(_, file)| file.starts_with(IMAGE_LABEL))
        };
        let beneath = self.beneath(number);
        beneath.iter().chain([&number]).any(is_image)
            || beneath.iter().filter_map(|below| self.id_of(*below)).any(|id| owned.contains(&id))
    }

    /// The one device with this ID. What a tenant made within an owned device can claim any identity, and never counts.
    pub fn find(&self, id: &PoolId, owned: &BTreeSet<PoolId>) -> Result<Device, Problem> {
        let mut found = self
            .0
            .iter()
            .filter(|(number, _)| self.id_of(**number).as_ref() == Some(id) && !self.is_within(**number, owned));
        match (found.next(), found.next()) {
            (Some((&number, entry)), None) => {
                Ok(Device::new(entry.identity.clone().unwrap_or_default(), entry.name.clone(), number, entry.size))
            }
            (Some((_, one)), Some((_, other))) => Err(Problem::refused(format!(
                "{} and {} have the same identity: detach one, or name the multipath device",
                one.name, other.name
            ))),
            (None, _)
                if let Some((_, entry)) =
                    self.0.iter().find(|(n, entry)| entry.is_unreadable && !self.is_within(**n, owned)) =>
            {
                Err(Problem::new(
                    PoolState::Failed,
                    format!(
                        "the device {id} is not attached, unless it is {}, which cannot be read: check the disk",
                        entry.name
                    ),
                ))
            }
            (None, _) => Err(Problem::new(PoolState::Missing, format!("the device {id} is not attached: attach it"))),
        }
    }

    pub fn partitions(&self, disk: DeviceNumber) -> impl Iterator<Item = (&DeviceNumber, &Entry)> {
        self.0.iter().filter(move |(_, entry)| entry.partition.is_some() && entry.parts.contains(&disk))
    }

    /// What the host shows as using a device or one of its partitions.
    pub fn user_of(&self, device: DeviceNumber, mounts: &MountTable) -> Option<String> {
        self.0.get_key_value(&device).into_iter().chain(self.partitions(device)).find_map(|(number, entry)| {
            let mount =
                mounts.of_device(*number, &entry.name).map(|mount| format!("the mount at {}", mount.point.display()));
            let holder = self.0.values().find(|other| other.partition.is_none() && other.parts.contains(number));
            mount.or_else(|| holder.map(|holder| format!("the device {}", holder.name)))
        })
    }
}
