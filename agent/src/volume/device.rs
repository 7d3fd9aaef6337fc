//! The Device layout. A volume's path is a link to the device's present name.
//!
//! The links are in `/run`, which is empty after a reboot. A pod therefore waits until the agent has checked which
//! device is which.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use berth_shared::{crash, ids::VolumeId};

use crate::device::Device;

pub struct Links(pub PathBuf);

impl Links {
    pub fn create(run_dir: &Path) -> io::Result<Self> {
        let links = run_dir.join("volumes");
        fs::create_dir_all(&links).map(|()| Self(links))
    }

    pub fn path(&self, id: &VolumeId) -> PathBuf {
        self.0.join(id.as_str())
    }

    pub fn target(&self, id: &VolumeId) -> Option<PathBuf> {
        fs::read_link(self.path(id)).ok()
    }

    /// The caller has just checked the device's identity.
    pub fn publish(&self, id: &VolumeId, device: &Device) -> io::Result<()> {
        if self.target(id) == Some(device.host_path()) {
            return Ok(());
        }
        self.withdraw(id)?;
        symlink(device.host_path(), self.path(id)).map(|()| crash::point("made a link"))
    }

    pub fn withdraw(&self, id: &VolumeId) -> io::Result<()> {
        match fs::remove_file(self.path(id)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other.map(|()| crash::point("removed a link")),
        }
    }

    pub fn list(&self) -> io::Result<Vec<VolumeId>> {
        let entries = fs::read_dir(&self.0)?.collect::<io::Result<Vec<_>>>()?;
        Ok(entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
    }
}
