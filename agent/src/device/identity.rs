//! Reading what tells a device from every other, whatever it is called.

use std::{io, process::Command};

use berth_shared::identifiers::Identifiers;

use super::{
    program::output_of,
    sysfs::{attribute, has_attribute, optional_bytes, parent_name},
};
use crate::{
    host::{DevDir, mounts::DeviceNumber},
    sys::block::{Access, BlockFile, LoopBacking},
};

/// SCSI's page with the unit's serial number. It is the only place that has a virtio-scsi disk's.
const SERIAL_PAGE: &str = "device/vpd_pg80";
const SERIAL_FILES: &[&str] = &["serial", "device/serial", SERIAL_PAGE];

/// Each kind of identifier, with the files that can show it. The first that does counts.
const SOURCES: [(&str, &[&str]); 7] = [
    ("wwid", &["wwid", "device/wwid"]),
    ("dm", &["dm/uuid"]),
    ("md", &["md/uuid"]),
    ("serial", SERIAL_FILES),
    ("nsid", &["nsid"]),
    ("eui", &["eui"]),
    ("nguid", &["nguid"]),
];

/// All identifiers that the device shows. None of them can be changed by writing to the device, as a tenant could.
pub fn read(dev: &DevDir, name: &str, number: DeviceNumber) -> io::Result<Identifiers> {
    let mut found = Vec::new();
    if has_attribute(name, "partition")? {
        found.push(("partuuid", partition_uuid(dev, name)?));
        // Disks that were written from one image have the same PARTUUIDs.
        found.push(("disk-serial", first_of(&parent_name(name)?, SERIAL_FILES)?));
    } else if has_attribute(name, "loop")? {
        let backing = BlockFile::open(&dev.node(name), number.raw(), Access::Read)?.loop_backing()?;
        found.push(("loop", Some(of_loop(&backing))));
    } else {
        for (kind, files) in SOURCES {
            found.push((kind, first_of(name, files)?));
        }
    }
    Ok(found.into_iter().filter_map(|(kind, value)| Some((kind.to_owned(), value?))).collect())
}

fn first_of(name: &str, files: &[&str]) -> io::Result<Option<String>> {
    for &file in files {
        let bytes = optional_bytes(name, file)?.unwrap_or_default();
        let value = if file == SERIAL_PAGE { serial_in_page(&bytes) } else { String::from_utf8_lossy(&bytes).into() };
        let words: Vec<_> = value.split_whitespace().collect();
        if !words.is_empty() {
            return Ok(Some(words.join(" ")));
        }
    }
    Ok(None)
}

/// The page has a header of four bytes, and its text may be padded with zeroes.
fn serial_in_page(page: &[u8]) -> String {
    String::from_utf8_lossy(page.get(4..).unwrap_or_default()).replace('\0', " ")
}

/// The number of the file's filesystem is left out, since it can change at a reboot.
fn of_loop(backing: &LoopBacking) -> String {
    format!("{}:{}:{}", backing.name, backing.inode, backing.offset)
}

/// A partition's UUID is in its disk's partition table. Recent kernels pass it on.
fn partition_uuid(dev: &DevDir, name: &str) -> io::Result<Option<String>> {
    let uuid = match attribute(name, "uevent")?.lines().find_map(|line| line.strip_prefix("PARTUUID=")) {
        Some(uuid) => uuid.to_owned(),
        None => {
            let options = ["--show", "--noheadings", "--output", "UUID", "--nr", &attribute(name, "partition")?];
            output_of(Command::new("partx").args(options).arg(dev.node(&parent_name(name)?)))?
        }
    };
    let uuid = uuid.trim().to_ascii_lowercase();
    Ok((!uuid.is_empty()).then_some(uuid))
}
