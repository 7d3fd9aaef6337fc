//! The node's unfinished wipes, and the limits on how many run at once.

use std::{collections::HashMap, sync::Arc};

use berth_shared::proto::{CleanPhase, CleanResponse, Info, VolumeState};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use super::metrics::WipeMetrics;
use crate::{
    volume::{
        cleanup::Cleanup,
        node_storage::{NodeStorage, VolumeKey},
    },
    wipe::script::Scripts,
};

const MAX_DIRECTORY_WIPES: usize = 32;

pub struct Wipes {
    pub storage: Arc<NodeStorage>,
    pub scripts: Scripts,
    pub metrics: WipeMetrics,
    pub directory_permits: Semaphore,
    pub device_permits: Semaphore,
    /// Entries are added and removed only under their volume's lock, so no caller joins a wipe that has ended.
    tasks: Mutex<HashMap<VolumeKey, watch::Receiver<CleanResponse>>>,
    /// The settings of the wipes whose disks are too full to record them.
    unrecorded_cleanups: Mutex<HashMap<VolumeKey, Cleanup>>,
    wake_up: watch::Sender<()>,
}

impl Wipes {
    pub fn new(
        storage: Arc<NodeStorage>,
        scripts: Scripts,
        metrics: WipeMetrics,
        max_device_wipes: usize,
    ) -> Arc<Self> {
        Arc::new(Self {
            storage,
            scripts,
            metrics,
            directory_permits: Semaphore::new(MAX_DIRECTORY_WIPES),
            device_permits: Semaphore::new(max_device_wipes),
            tasks: Mutex::default(),
            unrecorded_cleanups: Mutex::default(),
            wake_up: watch::Sender::new(()),
        })
    }

    /// The inventory, with the progress of each wipe.
    pub fn info(&self) -> Info {
        let mut info = self.storage.inventory.info();
        for volume in info.volumes.iter_mut().filter(|volume| volume.state() == VolumeState::Wiping) {
            if let (Ok(pool), Ok(id)) = (volume.pool_id.parse(), volume.id.parse()) {
                volume.wipe = self.progress_of(&(pool, id));
            }
        }
        info
    }

    /// Absent if the volume has no wipe task.
    pub fn progress_of(&self, key: &VolumeKey) -> Option<CleanResponse> {
        Some(self.tasks.lock().get(key)?.borrow().clone())
    }

    /// Returns the progress of the volume's task. If it has none, `start` is called to make one.
    pub fn task_or_insert_with(
        &self,
        key: &VolumeKey,
        start: impl FnOnce() -> watch::Receiver<CleanResponse>,
    ) -> watch::Receiver<CleanResponse> {
        self.tasks.lock().entry(key.clone()).or_insert_with(start).clone()
    }

    pub fn remove_task(&self, key: &VolumeKey) {
        self.tasks.lock().remove(key);
        self.set_unrecorded_cleanup(key, None);
    }

    pub fn unrecorded_cleanup(&self, key: &VolumeKey) -> Option<Cleanup> {
        self.unrecorded_cleanups.lock().get(key).cloned()
    }

    pub fn set_unrecorded_cleanup(&self, key: &VolumeKey, cleanup: Option<Cleanup>) {
        let mut unrecorded = self.unrecorded_cleanups.lock();
        match cleanup {
            Some(cleanup) => unrecorded.insert(key.clone(), cleanup),
            None => unrecorded.remove(key),
        };
    }

    /// Tells waiting wipes that the host's mounts, the devices or the pools may have changed.
    pub fn wake_waiting(&self) {
        self.wake_up.send_replace(());
    }

    /// The receiver is marked as changed at each call of [`Self::wake_waiting`].
    pub fn subscribe_to_wake_ups(&self) -> watch::Receiver<()> {
        self.wake_up.subscribe()
    }

    /// The last message of a wipe.
    pub fn done_response(&self) -> CleanResponse {
        let revision = self.storage.inventory.revision();
        CleanResponse { phase: CleanPhase::Done.into(), revision, ..Default::default() }
    }
}
