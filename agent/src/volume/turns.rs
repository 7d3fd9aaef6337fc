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

/// With no volume, the turn to import into the pool.
type Key = (PoolId, Option<VolumeId>);

#[derive(Default)]
pub struct Turns {
    taken: Mutex<HashSet<Key>>,
    freed: Condvar,
}

pub struct Turn<'a>(&'a Turns, Key);

impl Turns {
    /// Blocks until no other thread has the turn, or until the deadline.
    pub fn take(&self, pool: &PoolId, volume: Option<&VolumeId>) -> Result<Turn<'_>, Error> {
        let (key, deadline) = ((pool.clone(), volume.cloned()), Instant::now() + DEADLINE);
        let mut taken = self.taken.lock();
        while !taken.insert(key.clone()) {
            if heartbeat::pause(|| self.freed.wait_until(&mut taken, deadline)).timed_out() {
                return Err(Error::Busy("another operation on the volume is still running"));
            }
        }
        Ok(Turn(self, key))
    }

    pub fn try_take(&self, pool: &PoolId, volume: &VolumeId) -> Option<Turn<'_>> {
        let key = (pool.clone(), Some(volume.clone()));
        let is_free = self.taken.lock().insert(key.clone());
        is_free.then(|| Turn(self, key))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.taken.lock().remove(&self.1);
        self.0.freed.notify_all();
    }
}
