//! The node's block devices, and which is built on which.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs, io,
    path::Path,
    sync::Arc,
};

use berth_shared::{
    bytes::Bytes,
    identifiers::{self, Identifiers},
    ids::PoolId,
    proto::PoolState,
};

use super::{
    Dev, Device, identity,
    ids::{self, Recorded},
    image_loop_index,
    sysfs::{self, attribute, has_attribute},
};
use crate::{
    heartbeat,
    host::mounts::{DeviceNumber, MountTable},
    place::Problem,
    sys::block::{Access, Block},
    watchdog::Watchdog,
};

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
    /// Whether it is the loop device of an Image volume.
    is_image: bool,
    /// Set by [`Topology::identify`], as are the next two.
    identifiers: Identifiers,
    id: Option<PoolId>,
    /// Whether reading the identifiers failed, so that this could be any device.
    is_unreadable: bool,
}

impl Entry {
    pub(super) fn read(dev: &Dev, name: String) -> io::Result<Option<(DeviceNumber, Self)>> {
        let sectors: u64 = attribute(&name, "size")?.parse().map_err(io::Error::other)?;
        if sectors == 0 || attribute(&name, "hidden").is_ok_and(|hidden| hidden == "1") {
            return Ok(None);
        }
        let (directory, mut parts, mut backing) = (sysfs::folder(&name), Vec::new(), None);
        let number = number_in(&directory)?;
        // This asks nothing of the image's filesystem, which may have failed, and rests on nothing that a tenant sets.
        let is_image = image_loop_index(&name).is_some()
            && sysfs::backing_file(&name)?.is_some_and(|path| path.trim_end_matches(" (deleted)").ends_with("/image"));
        let mut partition = None;
        if is_image {
            // An image is made of no other device.
        } else if has_attribute(&name, "partition")? {
            partition = Some(attribute(&name, "partition")?.parse().map_err(io::Error::other)?);
            parts.push(number_in(&directory.join(".."))?);
        } else if has_attribute(&name, "loop")? {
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
            Self {
                name,
                size,
                read_only,
                partition,
                parts,
                backing,
                generation,
                is_image,
                identifiers: Identifiers::new(),
                id: None,
                is_unreadable: false,
            },
        )))
    }
}

/// What devices showed at the last survey, by name and generation.
pub type LastShown = HashMap<(String, String), Identifiers>;

#[derive(Debug, Default)]
pub struct Topology(pub BTreeMap<DeviceNumber, Entry>);

impl Topology {
    /// Fails rather than leave out a device that is there, since that might be holding another.
    pub fn read(dev: &Dev) -> io::Result<Self> {
        let mut entries = BTreeMap::new();
        for entry in fs::read_dir("/sys/class/block")? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            heartbeat::beat();
            match Entry::read(dev, name.clone()) {
                Ok(entry) => entries.extend(entry),
                Err(error) if error.raw_os_error() == Some(libc::ENXIO) => {}
                Err(_) if attribute(&name, "size").ok().is_none_or(|sectors| sectors == "0") => {}
                Err(error) => return Err(io::Error::other(format!("cannot read the device {name}: {error}"))),
            }
        }
        Ok(Self(entries))
    }

    /// Reads each device's identifiers, and gives it its ID. One that cannot be read has none.
    pub fn identify(
        &mut self,
        dev: &Dev,
        watchdog: &Arc<Watchdog>,
        recorded: &BTreeMap<PoolId, Recorded>,
        last_shown: &mut LastShown,
    ) {
        let before = std::mem::take(last_shown);
        for (&number, entry) in self.0.iter_mut().filter(|(_, entry)| !entry.is_image) {
            let (dev, name) = (dev.clone(), entry.name.clone());
            let key = (entry.name.clone(), entry.generation.clone());
            let shown = match before.get(&key) {
                // Reading a partition's can take a process and disk I/O.
                Some(shown) if entry.partition.is_some() && shown.contains_key("partuuid") => Some(shown.clone()),
                shown => match watchdog.run(number, move || identity::read(&dev, &name, number)) {
                    Ok(read) => read.ok(),
                    // This only names the device that hangs. Nothing is done with one until it has answered again.
                    Err(_) => shown.cloned(),
                },
            };
            entry.is_unreadable = shown.is_none();
            last_shown.extend(shown.clone().map(|shown| (key, shown)));
            entry.identifiers = shown.unwrap_or_default();
        }
        for entry in self.0.values_mut() {
            entry.id = ids::assign(&entry.identifiers, last_shown.values(), recorded);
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
        self.0.get(&number)?.id.clone()
    }

    /// Whether a device lies within one of these, or is an Image volume or lies within one.
    pub fn is_within(&self, number: DeviceNumber, owned: &BTreeSet<PoolId>) -> bool {
        let is_image = |number| self.0.get(number).is_some_and(|entry| entry.is_image);
        let beneath = self.beneath(number);
        beneath.iter().chain([&number]).any(is_image) || beneath.iter().any(|below| self.may_be_owned(*below, owned))
    }

    /// Whether a device is one of these. One that cannot be read may be any that is not in sight.
    pub fn may_be_owned(&self, number: DeviceNumber, owned: &BTreeSet<PoolId>) -> bool {
        self.0.get(&number).is_some_and(|entry| match &entry.id {
            Some(id) => owned.contains(id),
            None => entry.is_unreadable && owned.iter().any(|id| !self.has(id)),
        })
    }

    pub fn has(&self, id: &PoolId) -> bool {
        self.0.values().any(|entry| entry.id.as_ref() == Some(id))
    }

    /// The devices that show the identity which `id` is a hash of, and that have other IDs since the rest differs.
    pub fn lookalikes(&self, id: &PoolId) -> impl Iterator<Item = (&PoolId, &str, &Identifiers)> {
        self.0.values().filter_map(move |entry| {
            let own = entry.id.as_ref().filter(|own| *own != id)?;
            let is_alike = PoolId::for_device(&identifiers::identity(&entry.identifiers)?) == *id;
            is_alike.then_some((own, entry.name.as_str(), &entry.identifiers))
        })
    }

    /// The one device with this ID. What a tenant made within an owned device can claim any identity, and never counts.
    pub fn find(&self, id: &PoolId, owned: &BTreeSet<PoolId>) -> Result<Device, Problem> {
        let mut found =
            self.0.iter().filter(|(number, entry)| entry.id.as_ref() == Some(id) && !self.is_within(**number, owned));
        match (found.next(), found.next()) {
            (Some((&number, entry)), None) => {
                Ok(Device::new(id.clone(), entry.identifiers.clone(), entry.name.clone(), number, entry.size))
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
