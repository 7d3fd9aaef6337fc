//! Wipes. Each runs in a task of its own until it is complete, and callers only watch.

mod attempt;
pub mod job;
mod method;
pub mod metrics;
mod progress;
pub mod script;
mod task;
pub mod wiper;

use std::{collections::HashMap, io, sync::Arc};

use berth_shared::{
    ids::Uid,
    proto::{CleanPhase, CleanResponse, Info, VolumeState},
};
use metrics::WipeMetrics;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use wiper::Wiper;

use crate::{
    error::{Error, Step},
    fs::Dir,
    volume::{
        VolumeKey, Volumes,
        cleanup::Cleanup,
        record::{Layout, Record},
    },
};

const MAX_DIRECTORY_WIPES: usize = 32;

pub struct Wipes {
    volumes: Arc<Volumes>,
    wiper: Wiper,
    metrics: WipeMetrics,
    /// Entries are added and removed only in their volume's turn, so no caller joins a wipe that has ended.
    tasks: Mutex<HashMap<VolumeKey, watch::Receiver<CleanResponse>>>,
    /// The settings of the wipes whose disks are too full to record them.
    unrecorded: Mutex<HashMap<VolumeKey, Cleanup>>,
    directories: Semaphore,
    devices: Semaphore,
    recheck: watch::Sender<()>,
}

impl Wipes {
    pub fn new(volumes: Arc<Volumes>, wiper: Wiper, metrics: WipeMetrics, max_device_wipes: usize) -> Arc<Self> {
        let (directories, devices) = (Semaphore::new(MAX_DIRECTORY_WIPES), Semaphore::new(max_device_wipes));
        Arc::new(Self {
            volumes,
            wiper,
            metrics,
            tasks: Mutex::default(),
            unrecorded: Mutex::default(),
            directories,
            devices,
            recheck: watch::Sender::new(()),
        })
    }

    /// The inventory, with how each wipe is going.
    pub fn info(&self) -> Info {
        let mut info = self.volumes.inventory.lock().info();
        for volume in info.volumes.iter_mut().filter(|volume| volume.state() == VolumeState::Wiping) {
            let key = volume.pool_id.parse().ok().zip(volume.id.parse().ok());
            volume.wipe = key.and_then(|key| Some(self.tasks.lock().get(&key)?.borrow().clone()));
        }
        info
    }

    /// Tells waiting wipes that the host's mounts, the devices or the pools may have changed.
    pub fn recheck(&self) {
        self.recheck.send_replace(());
    }

    /// Starts or joins the wipe of a volume that `owner` committed, or that nobody did. Blocks.
    ///
    /// With `keep_stronger`, `cleanup` does not replace a device's recorded method that is stronger.
    pub fn clean(
        self: &Arc<Self>,
        key: &VolumeKey,
        owner: Option<Uid>,
        cleanup: Option<Cleanup>,
        keep_stronger: bool,
    ) -> Result<watch::Receiver<CleanResponse>, Error> {
        self.volumes.with_slot(key, |slot| {
            let Some((folder, mut record)) = slot.read()? else {
                self.volumes.forget(slot)?;
                return Ok(watch::channel(self.done()).1);
            };
            if let Some(recorded) = record.pv_uid.clone().filter(|recorded| Some(recorded) != owner.as_ref()) {
                return Err(Error::OtherOwner(recorded));
            }
            if let Some(mut cleanup) = cleanup {
                let is_weaker = cleanup.method.strength_on_device() < record.cleanup.method.strength_on_device();
                if keep_stronger && is_weaker && record.layout == Layout::Device {
                    cleanup.method = record.cleanup.method.clone();
                }
                self.change_cleanup(key, &folder, &mut record, cleanup)?;
            }
            record.mark_wiping(&folder).step("record the wipe")?;
            self.volumes.report(slot, &record);
            Ok(self.join(key))
        })
    }

    fn change_cleanup(
        &self,
        key: &VolumeKey,
        folder: &Dir,
        record: &mut Record,
        cleanup: Cleanup,
    ) -> Result<(), Error> {
        if cleanup == record.cleanup {
            self.unrecorded.lock().remove(key);
            return Ok(());
        }
        let is_device = record.layout == Layout::Device;
        if !is_device && (cleanup.by_job || !cleanup.method.suits_files()) {
            return Err(Error::Invalid("a directory is wiped by Auto or Script, and not by a Job"));
        }
        // A tenant can fill its pool, which must not stop its wipe. A device never gets a weaker method than was asked
        // for, not even from an agent that has restarted.
        let may_stay_unrecorded = !is_device || cleanup.method == record.cleanup.method && !cleanup.by_job;
        record.cleanup = cleanup.clone();
        let is_full =
            |error: &io::Error| matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
        match record.write(folder) {
            Ok(()) => _ = self.unrecorded.lock().remove(key),
            Err(error) if is_full(&error) && may_stay_unrecorded => {
                _ = self.unrecorded.lock().insert(key.clone(), cleanup)
            }
            Err(error) => return Err(error).step("record the new cleanup method"),
        }
        self.recheck();
        Ok(())
    }

    /// Goes on with a wipe that an earlier run recorded. Blocks.
    pub fn resume(self: &Arc<Self>, key: &VolumeKey) -> Result<(), Error> {
        if self.tasks.lock().contains_key(key) {
            return Ok(());
        }
        self.volumes.with_slot(key, |_| Ok(self.join(key))).map(drop)
    }

    fn join(self: &Arc<Self>, key: &VolumeKey) -> watch::Receiver<CleanResponse> {
        let start = || {
            let (sender, receiver) =
                watch::channel(CleanResponse { phase: CleanPhase::Wiping.into(), ..Default::default() });
            tokio::spawn(task::run(self.clone(), key.clone(), sender));
            receiver
        };
        self.tasks.lock().entry(key.clone()).or_insert_with(start).clone()
    }

    fn done(&self) -> CleanResponse {
        CleanResponse {
            phase: CleanPhase::Done.into(),
            revision: self.volumes.inventory.lock().revision(),
            ..Default::default()
        }
    }
}
