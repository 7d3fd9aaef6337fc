//! Finding out whether a device is blank. A probe that fails never means that it is.

use std::{
    collections::BTreeSet,
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read, Seek, SeekFrom},
    path::Path,
    process::Command,
};

use serde::Deserialize;

use super::program::output_of;
use crate::heartbeat;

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
        let mut file = File::open(node)?;
        let mut hasher = DefaultHasher::new();
        let mut has_data = false;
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
    pub fn why_not_blank(&self, has_partitions: bool, has_residue: bool) -> Option<String> {
        if !self.signatures.is_empty() {
            Some(format!("it has a signature of {}", Vec::from_iter(self.signatures.iter().cloned()).join(" and ")))
        } else if has_partitions {
            Some("it has partitions".into())
        } else {
            (self.has_data && !has_residue).then(|| "it holds data, though with no signature".into())
        }
    }
}
