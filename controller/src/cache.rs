//! The world, and the tasks that its changes wake.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use berth_shared::ids::VolumeId;
use parking_lot::Mutex;

use crate::{workers::Workers, world::World};

#[derive(Default)]
pub struct Cache {
    world: Mutex<World>,
    /// A standby keeps its world current, and wakes nothing.
    leading: AtomicBool,
    pub volumes: Arc<Workers<VolumeId>>,
    pub links: Arc<Workers<String>>,
    pub storages: Arc<Workers<String>>,
    pub capacities: Arc<Workers<String>>,
    pub ledger: Arc<Workers<()>>,
}

impl Cache {
    pub fn read(&self) -> impl std::ops::Deref<Target = World> {
        self.world.lock()
    }

    pub fn is_leading(&self) -> bool {
        self.leading.load(Ordering::SeqCst)
    }

    pub fn lead(&self) {
        self.leading.store(true, Ordering::SeqCst);
        self.update(World::wake_all);
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut World) -> T) -> T {
        let world = &mut *self.world.lock();
        let result = change(world);
        if world.wakes.lost && self.is_leading() {
            world.wake_lost();
        }
        let wakes = mem::take(&mut world.wakes);
        if !self.is_leading() {
            return result;
        }
        self.volumes.wake(wakes.volumes);
        self.links.wake(wakes.links);
        self.capacities.wake(wakes.capacities);
        self.ledger.wake(wakes.ledger.then_some(()));
        if wakes.storages {
            self.storages.wake(world.storages.keys().cloned());
        }
        result
    }
}
