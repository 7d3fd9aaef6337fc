//! The last checks before a device is given to a volume, or wiped for an enrolment. They read everything anew.

use std::io;

use super::{
    attached::AttachedDevice, content::Content, identity, ids, records::RecordStore, topology::Topology, users,
};
use crate::host::{DevDir, Host};

/// Checks that a device is unused and blank, and overlaps none that holds a volume.
pub fn check_blank(host: &Host, device: &AttachedDevice, records: &RecordStore) -> io::Result<()> {
    let topology = Topology::read(&host.dev)?;
    let user = users::find_any_in(&topology, &host.mounts()?, &host.dev, device)?;
    if let Some(user) = user.or(overlapping_volume(&host.dev, device, &topology, records)?) {
        return Err(io::Error::other(format!("it is in use by {user}")));
    }
    let content = Content::read(&host.dev.node(&device.name))?;
    match content.why_not_blank(topology.has_partitions(device.number), records.residue(&device.id)?.is_some()) {
        Some(reason) => Err(io::Error::other(reason)),
        None => Ok(()),
    }
}

/// Names a volume on a device that this one lies within, or that lies within this one.
pub fn overlapping_volume(
    dev: &DevDir,
    device: &AttachedDevice,
    topology: &Topology,
    records: &RecordStore,
) -> io::Result<Option<String>> {
    let beneath = topology.beneath(device.number);
    let holds_volume = records.list()?;
    for (&number, entry) in &topology.devices {
        if !beneath.contains(&number) && !topology.beneath(number).contains(&device.number) {
            continue;
        }
        let shown = identity::read(dev, &entry.name, number)?;
        let id = ids::assign(&shown, std::iter::empty(), &records.identifiers(holds_volume.keys()));
        if id.is_some_and(|id| holds_volume.get(&id) == Some(&true)) {
            return Ok(Some(format!("the volume on {}", entry.name)));
        }
    }
    Ok(None)
}
