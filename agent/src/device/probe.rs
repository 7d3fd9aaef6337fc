//! Finding out whether a device is blank. A probe that fails never means that it is.

use std::{
    collections::BTreeSet,
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read, Seek, SeekFrom},
    path::Path,
    process::Command,
    time::Duration,
};

use parking_lot::Mutex;
use serde::Deserialize;

use super::{Dev, Device, identity, ids, program::output_of, records::Records, topology::Topology};
use crate::{heartbeat, host::mounts::MountTable, sys::block::Access};

/// Two of the agent's own checks must not take each other for a user.
static CLAIMING: Mutex<()> = Mutex::new(());

#[derive(Debug, Hash, Deserialize)]
pub struct Signature {
    #[serde(rename = "type")]
    pub kind: String,
    uuid: Option<String>,
    offset: String,
}

pub fn signatures(node: &Path) -> io::Result<Vec<Signature>> {
    #[derive(Deserialize)]
    struct Listing {
        signatures: Vec<Signature>,
    }
    let listing =
        output_of(Command::new("wipefs").args(["--no-act", "--json", "--output", "TYPE,UUID,OFFSET"]).arg(node))?;
    Ok(serde_json::from_str::<Listing>(&listing)?.signatures)
}

/// What was found on a device.
#[derive(Clone, Debug)]
pub struct Content {
    signatures: BTreeSet<String>,
    has_data: bool,
    pub fingerprint: u64,
}

impl Content {
    /// Reads the signatures, and samples both ends and evenly spaced places. Reading also shows a device that fails,
    /// for which wipefs would list nothing.
    pub fn read(node: &Path) -> io::Result<Self> {
        const SAMPLE: u64 = 64 << 10;
        let (mut file, mut hasher, mut has_data) = (File::open(node)?, DefaultHasher::new(), false);
        let size = file.seek(SeekFrom::End(0))?;
        let ends = (0..16).flat_map(|n| [n * SAMPLE, size.saturating_sub((n + 1) * SAMPLE)]);
        for offset in ends.chain((1..64).map(|n| size / 64 * n)) {
            let mut sample = Vec::new();
            file.seek(SeekFrom::Start(offset.min(size)))?;
            (&file).take(SAMPLE).read_to_end(&mut sample)?;
            has_data |= sample.iter().any(|byte| *byte != 0);
            sample.hash(&mut hasher);
            heartbeat::beat();
        }
        let signatures = signatures(node)?;
        signatures.hash(&mut hasher);
        Ok(Self {
            signatures: signatures.into_iter().map(|signature| signature.kind).collect(),
            has_data,
            fingerprint: hasher.finish(),
        })
    }

    /// Why the device is not blank. A raw volume has no signature, so data counts too, unless a weak wipe left it.
    pub fn objection(&self, has_partitions: bool, has_residue: bool) -> Option<String> {
        if !self.signatures.is_empty() {
            Some(format!("it has a signature of {}", Vec::from_iter(self.signatures.iter().cloned()).join(" and ")))
        } else if has_partitions {
            Some("it has partitions".into())
        } else {
            (self.has_data && !has_residue).then(|| "it holds data, though with no signature".into())
        }
    }
}

/// What uses the device, including what only an exclusive open shows, such as swap or a mount in a container.
pub fn user_of(dev: &Dev, device: &Device, topology: &Topology, mounts: &MountTable) -> io::Result<Option<String>> {
    if let Some(user) = topology.user_of(device.number, mounts) {
        return Ok(Some(user));
    }
    // The check that has the lock may be stuck on a disk that hangs.
    let _alone = CLAIMING.try_lock_for(Duration::from_millis(200));
    match dev.open(device, Access::Claim) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
            Ok(Some("something that holds it exclusively".into()))
        }
        other => other.map(|_| None),
    }
}

/// Checks afresh that a device is unused and blank, and overlaps none that holds a volume.
pub fn check_blank(dev: &Dev, device: &Device, records: &Records, mounts: &MountTable) -> io::Result<()> {
    let topology = Topology::read(dev)?;
    let user = user_of(dev, device, &topology, mounts)?.or(occupied_relative(dev, device, &topology, records)?);
    let objection = match user {
        Some(user) => Some(format!("it is in use by {user}")),
        None => Content::read(&dev.node(&device.name))?
            .objection(topology.partitions(device.number).next().is_some(), records.residue(&device.id)?.is_some()),
    };
    objection.map_or(Ok(()), |objection| Err(io::Error::other(objection)))
}

/// A device above or below this one that has a volume's record.
pub fn occupied_relative(
    dev: &Dev,
    device: &Device,
    topology: &Topology,
    records: &Records,
) -> io::Result<Option<String>> {
    let (beneath, occupied) = (topology.beneath(device.number), records.list()?);
    let relatives = topology
        .0
        .iter()
        .filter(|(other, _)| beneath.contains(other) || topology.beneath(**other).contains(&device.number));
    for (number, entry) in relatives {
        let shown = identity::read(dev, &entry.name, *number)?;
        let id = ids::assign(&shown, std::iter::empty(), &records.identifiers(occupied.keys()));
        if id.is_some_and(|id| occupied.get(&id) == Some(&true)) {
            return Ok(Some(format!("the volume on {}", entry.name)));
        }
    }
    Ok(None)
}
