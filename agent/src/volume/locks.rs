//! One operation at a time on each volume. The volumes of one ID in two pools do not wait for each other.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use berth_shared::ids::{PoolId, VolumeId};
use parking_lot::{Condvar, Mutex};

use crate::{error::Error, heartbeat};

/// How long an operation waits for the one before it. That is within the controller's deadline for a call.
const DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Volume(PoolId, VolumeId),
    ImportsInto(PoolId),
}

#[derive(Default)]
pub struct VolumeLocks {
    held: Mutex<HashSet<Key>>,
    released: Condvar,
}

/// Releases its lock when it is dropped.
pub struct Guard<'a> {
    locks: &'a VolumeLocks,
    key: Key,
}

impl VolumeLocks {
    /// Blocks until no other thread has the volume's lock, or until the deadline.
    pub fn lock(&self, pool: &PoolId, volume: &VolumeId) -> Result<Guard<'_>, Error> {
        self.wait_for(Key::Volume(pool.clone(), volume.clone()))
    }

    /// Blocks until no other thread is importing a volume into the pool, or until the deadline.
    pub fn lock_imports(&self, pool: &PoolId) -> Result<Guard<'_>, Error> {
        self.wait_for(Key::ImportsInto(pool.clone()))
    }

    pub fn try_lock(&self, pool: &PoolId, volume: &VolumeId) -> Option<Guard<'_>> {
        let key = Key::Volume(pool.clone(), volume.clone());
        let was_free = self.held.lock().insert(key.clone());
        was_free.then(|| Guard { locks: self, key })
    }

    fn wait_for(&self, key: Key) -> Result<Guard<'_>, Error> {
        let deadline = Instant::now() + DEADLINE;
        let mut held = self.held.lock();
        while !held.insert(key.clone()) {
            if heartbeat::pause(|| self.released.wait_until(&mut held, deadline)).timed_out() {
                return Err(Error::Busy("another operation on the volume is still running"));
            }
        }
        Ok(Guard { locks: self, key })
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        self.locks.held.lock().remove(&self.key);
        self.locks.released.notify_all();
    }
}
