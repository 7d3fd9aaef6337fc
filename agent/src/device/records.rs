//! Where devices' records are: `<state>/devices/<device ID>/`, which holds volumes' folders as a pool's `volumes` does.
//!
//! Once a device has that folder, the folder is complete: a volume that is not in it is not on the device.

use std::{collections::BTreeMap, io};

use berth_shared::{
    identifiers::Identifiers,
    ids::{PoolId, VolumeId},
};
use serde::{Deserialize, Serialize};

use super::{Device, ids::Recorded};
use crate::fs::{Dir, versioned};

const ENROLLED: &str = "enrolled.json";
const IDENTIFIERS: &str = "identifiers.json";
const LAPSED: &str = "lapsed.json";
const MAX_LAPSED: usize = 4096;
/// Present if the last wipe was one that may leave data. It holds the fingerprint of what was left, or is empty.
const RESIDUE: &str = "residue";

#[derive(Serialize, Deserialize)]
struct Enrolled {
    token: String,
}

#[derive(Serialize, Deserialize)]
struct IdentifiersFile {
    identifiers: Identifiers,
}

#[derive(Default, Serialize, Deserialize)]
struct Lapsed {
    tokens: Vec<String>,
}

pub struct Records(pub Dir);

impl Records {
    pub fn open(state: &Dir) -> io::Result<Self> {
        Self::named(state, "devices")
    }

    pub fn named(state: &Dir, name: &str) -> io::Result<Self> {
        let records = state.ensure_child(name, 0o700)?;
        state.sync().map(|()| Self(records))
    }

    pub fn folder(&self, id: &PoolId) -> io::Result<Option<Dir>> {
        self.0.child(id.as_str())
    }

    pub fn ensure_folder(&self, id: &PoolId) -> io::Result<Dir> {
        let folder = self.0.ensure_child(id.as_str(), 0o700)?;
        self.0.sync().map(|()| folder)
    }

    /// The folder of a device, with its identifiers recorded. No volume's record is written before them.
    pub fn ensure_folder_of(&self, device: &Device) -> io::Result<Dir> {
        let folder = self.ensure_folder(&device.id)?;
        record_identifiers(&folder, &device.identifiers).map(|()| folder)
    }

    /// What is recorded of each of these devices.
    pub fn identifiers<'a>(&self, ids: impl Iterator<Item = &'a PoolId>) -> BTreeMap<PoolId, Recorded> {
        let read = |id| match self.folder(id)? {
            Some(folder) => versioned::read::<IdentifiersFile>(&folder, IDENTIFIERS),
            None => Ok(None),
        };
        let recorded = |id| match read(id) {
            Ok(Some(file)) => Recorded::Identifiers(file.identifiers),
            Ok(None) => Recorded::OnlyId,
            Err(error) => Recorded::Unreadable(error.to_string()),
        };
        ids.map(|id| (id.clone(), recorded(id))).collect()
    }

    /// Makes a device's folder with its identifiers, if any are known, and its first content, in one step.
    pub fn create_folder(
        &self,
        id: &PoolId,
        identifiers: &Identifiers,
        fill: impl FnOnce(&Dir) -> io::Result<()>,
    ) -> io::Result<()> {
        let draft = format!(".{id}");
        let folder = self.0.ensure_child(draft.as_str(), 0o700)?;
        // A crash may have left another volume's folder in the draft.
        for volume in volumes_in(&folder)? {
            crate::fs::remove::remove(&folder, &std::ffi::CString::new(volume.as_str())?, &Default::default())?;
        }
        folder.remove_file(IDENTIFIERS)?;
        record_identifiers(&folder, identifiers)?;
        fill(&folder).and_then(|()| folder.sync())?;
        self.0.rename(&draft, id.as_str())
    }

    /// Each device that has a folder, and whether that holds a volume.
    pub fn list(&self) -> io::Result<BTreeMap<PoolId, bool>> {
        let mut devices = BTreeMap::new();
        for entry in self.0.entries()? {
            let Ok(id) = entry?.0.to_string_lossy().parse() else { continue };
            let occupied =
                self.folder(&id)?.map(|folder| volumes_in(&folder)).transpose()?.is_some_and(|ids| !ids.is_empty());
            devices.insert(id, occupied);
        }
        Ok(devices)
    }

    /// Present if the device's last wipe may have left data: the fingerprint of that, or an empty text.
    pub fn residue(&self, id: &PoolId) -> io::Result<Option<String>> {
        let Some(folder) = self.folder(id)? else { return Ok(None) };
        Ok(folder.read(RESIDUE)?.map(|fingerprint| String::from_utf8_lossy(&fingerprint).into_owned()))
    }

    pub fn set_residue(&self, id: &PoolId, fingerprint: Option<&str>) -> io::Result<()> {
        let folder = self.ensure_folder(id)?;
        match fingerprint {
            Some(fingerprint) => folder.write(RESIDUE, fingerprint.as_bytes()),
            None => folder.remove_file(RESIDUE),
        }
    }

    /// The enrolment tokens that matched no device when they were given. No device has one of them again.
    pub fn lapsed_tokens(&self) -> io::Result<Vec<String>> {
        Ok(versioned::read::<Lapsed>(&self.0, LAPSED)?.unwrap_or_default().tokens)
    }

    pub fn lapse<'a>(&self, tokens: impl Iterator<Item = &'a String>) -> io::Result<()> {
        let mut lapsed = self.lapsed_tokens()?;
        let new: Vec<_> = tokens.take(MAX_LAPSED).filter(|token| !lapsed.contains(token)).cloned().collect();
        if new.is_empty() {
            return Ok(());
        }
        lapsed.extend(new);
        lapsed.drain(..lapsed.len().saturating_sub(MAX_LAPSED));
        versioned::write(&self.0, LAPSED, &Lapsed { tokens: lapsed })
    }

    /// What the device's next token builds on: its last, or else a random one that is lost with these records.
    pub fn last_enrolment(&self, id: &PoolId) -> io::Result<String> {
        for folder in self.folder(id)?.iter().chain([&self.0]) {
            if let Some(Enrolled { token }) = versioned::read(folder, ENROLLED)? {
                return Ok(token);
            }
        }
        let token = uuid::Uuid::new_v4().to_string();
        versioned::write(&self.0, ENROLLED, &Enrolled { token: token.clone() }).map(|()| token)
    }

    pub fn note_enrolment(&self, device: &Device, token: &str) -> io::Result<()> {
        versioned::write(&self.ensure_folder_of(device)?, ENROLLED, &Enrolled { token: token.into() })
    }
}

/// Adds the kinds of identifier that the folder lacks. One that is recorded is never replaced.
pub fn record_identifiers(folder: &Dir, shown: &Identifiers) -> io::Result<()> {
    // A call and a survey can both come here for one device.
    static WRITING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _alone = WRITING.lock();
    let recorded = versioned::read::<IdentifiersFile>(folder, IDENTIFIERS)?.map(|file| file.identifiers);
    let recorded = recorded.unwrap_or_default();
    // An NVMe drive that shows another WWID than the recorded one also shows that WWID's EUI, which is not its own.
    let is_renamed = recorded.contains_key("wwid") && recorded.get("wwid") != shown.get("wwid");
    if is_renamed || shown.keys().all(|kind| recorded.contains_key(kind)) {
        return Ok(());
    }
    let identifiers = shown.clone().into_iter().chain(recorded).collect();
    versioned::write(folder, IDENTIFIERS, &IdentifiersFile { identifiers })
}

pub fn volumes_in(folder: &Dir) -> io::Result<Vec<VolumeId>> {
    let names = folder.entries()?.collect::<io::Result<Vec<_>>>()?;
    Ok(names.iter().filter_map(|(name, _)| name.to_str().ok()?.parse().ok()).collect())
}
