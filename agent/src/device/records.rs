//! Where devices' records are: `<state>/devices/<device ID>/`, which holds volumes' folders as a pool's `volumes` does.
//!
//! Once a device has that folder, the folder is complete: a volume that is not in it is not on the device.

use std::{collections::BTreeMap, io};

use berth_shared::ids::{PoolId, VolumeId};
use serde::{Deserialize, Serialize};

use crate::fs::{Dir, versioned};

const ENROLLED: &str = "enrolled.json";
/// An empty file, present if the last wipe was one that may leave data.
const RESIDUE: &str = "residue";

#[derive(Serialize, Deserialize)]
struct Enrolled {
    token: String,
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

    /// Makes a device's folder with its first content, in one step.
    pub fn create_folder(&self, id: &PoolId, fill: impl FnOnce(&Dir) -> io::Result<()>) -> io::Result<()> {
        let draft = format!(".{id}");
        let folder = self.0.ensure_child(draft.as_str(), 0o700)?;
        // A crash may have left another volume's folder in the draft.
        for volume in volumes_in(&folder)? {
            crate::fs::remove::remove(&folder, &std::ffi::CString::new(volume.as_str())?, &Default::default())?;
        }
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

    pub fn has_residue(&self, id: &PoolId) -> io::Result<bool> {
        self.folder(id)?.map_or(Ok(false), |folder| folder.has(RESIDUE))
    }

    pub fn set_residue(&self, id: &PoolId, present: bool) -> io::Result<()> {
        let folder = self.ensure_folder(id)?;
        if present { folder.write(RESIDUE, b"") } else { folder.remove_file(RESIDUE) }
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

    pub fn note_enrolment(&self, id: &PoolId, token: &str) -> io::Result<()> {
        versioned::write(&self.ensure_folder(id)?, ENROLLED, &Enrolled { token: token.into() })
    }
}

pub fn volumes_in(folder: &Dir) -> io::Result<Vec<VolumeId>> {
    let names = folder.entries()?.collect::<io::Result<Vec<_>>>()?;
    Ok(names.iter().filter_map(|(name, _)| name.to_str().ok()?.parse().ok()).collect())
}
