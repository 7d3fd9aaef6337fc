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
    pub fn clean(
        self: &Arc<Self>,
        key: &VolumeKey,
        owner: Option<Uid>,
        cleanup: Option<Cleanup>,
    ) -> Result<watch::Receiver<CleanResponse>, Error> {
        self.volumes.with_slot(key, |slot| {
            let Some((folder, mut record)) = slot.read()? else {
                self.volumes.forget(slot)?;
                return Ok(watch::channel(self.done()).1);
            };
            if let Some(recorded) = record.pv_uid.clone().filter(|recorded| Some(recorded) != owner.as_ref()) {
                return Err(Error::OtherOwner(recorded));
            }
            if let Some(cleanup) = cleanup.filter(|cleanup| *cleanup != record.cleanup) {
                change_cleanup(&folder, &mut record, cleanup)?;
                self.recheck();
            }
            record.mark_wiping(&folder).step("record the wipe")?;
            self.volumes.report(slot, &record);
            Ok(self.join(key))
        })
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

fn change_cleanup(folder: &Dir, record: &mut Record, cleanup: Cleanup) -> Result<(), Error> {
    if record.layout != Layout::Device && (cleanup.by_job || !cleanup.method.suits_files()) {
        return Err(Error::Invalid("a directory is wiped by Auto or Script, and not by a Job"));
    }
    let same_method = cleanup.method == record.cleanup.method;
    record.cleanup = cleanup;
    match record.write(folder) {
        // A full disk does not stop a wipe, but it never gets another method than was asked for.
        Err(error) if error.kind() == io::ErrorKind::StorageFull && same_method => Ok(()),
        written => written.step("record the new cleanup method"),
    }
}
