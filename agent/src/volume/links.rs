//! The paths of the volumes that are block devices. Each is a link to its device's present name.
//!
//! The links are in `/run`, which is empty after a reboot. A pod therefore waits until the agent has checked which
//! device is which.

use std::{
    collections::HashMap,
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use berth_shared::{crash, ids::VolumeId};
use parking_lot::Mutex;

use crate::device::attached::AttachedDevice;

/// How long the agent waits before it makes a removed link again. The kubelet takes a link that is gone during its
/// `blkid` for a blank device, and would format the volume if the link were back for its `mkfs`.
const RELINK_DELAY: Duration = Duration::from_secs(5);

pub struct DeviceLinks {
    pub folder: PathBuf,
    /// When each link was last removed, if that was within [`RELINK_DELAY`]. Locked for every change to a link.
    withdrawn: Mutex<HashMap<VolumeId, Instant>>,
}

impl DeviceLinks {
    pub fn create(run_dir: &Path) -> io::Result<Self> {
        let folder = run_dir.join("volumes");
        fs::create_dir_all(&folder)?;
        Ok(Self { folder, withdrawn: Mutex::default() })
    }

    pub fn path(&self, id: &VolumeId) -> PathBuf {
        self.folder.join(id.as_str())
    }

    pub fn target(&self, id: &VolumeId) -> Option<PathBuf> {
        fs::read_link(self.path(id)).ok()
    }

    /// Whether the link was removed too recently for the agent to make it again unasked.
    pub fn was_just_withdrawn(&self, id: &VolumeId) -> bool {
        self.withdrawn.lock().get(id).is_some_and(|at| at.elapsed() < RELINK_DELAY)
    }

    /// Makes the volume's link lead to `device`, whose identity the caller has just checked.
    pub fn publish(&self, id: &VolumeId, device: &AttachedDevice) -> io::Result<()> {
        self.withdraw_if(id, |target| target != device.host_path())?;
        let _changing = self.withdrawn.lock();
        if self.target(id) == Some(device.host_path()) {
            return Ok(());
        }
        symlink(device.host_path(), self.path(id))?;
        crash::point("made a link");
        Ok(())
    }

    /// Removes the volume's link if it leads to `device`. A volume of the same ID in another pool keeps its link.
    pub fn withdraw_from(&self, id: &VolumeId, device: &AttachedDevice) -> io::Result<()> {
        self.withdraw_if(id, |target| target == device.host_path()).map(drop)
    }

    /// Removes the link if its target passes a test, and returns whether it did.
    pub fn withdraw_if(&self, id: &VolumeId, test: impl FnOnce(&Path) -> bool) -> io::Result<bool> {
        let mut withdrawn = self.withdrawn.lock();
        match fs::read_link(self.path(id)) {
            Ok(target) if test(&target) => fs::remove_file(self.path(id))?,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => return Ok(false),
        }
        crash::point("removed a link");
        withdrawn.retain(|_, at| at.elapsed() < RELINK_DELAY);
        withdrawn.insert(id.clone(), Instant::now());
        Ok(true)
    }

    pub fn list(&self) -> io::Result<Vec<VolumeId>> {
        let entries = fs::read_dir(&self.folder)?.collect::<io::Result<Vec<_>>>()?;
        Ok(entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
    }
}
