//! Surveying the pools: at start, on `Configure`, when the host's mounts change, and periodically.

use std::{sync::Arc, time::Duration};

use berth_shared::{
    ids::PoolId,
    proto::{Layout, PoolState, VolumeState},
    text,
};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{
    PERIOD,
    devices::{self, Orders},
};
use crate::{
    error::{Error, Step},
    fs::Dir,
    host,
    inventory::{Contents, ReadyPool},
    place::{Problem, patience::Patience, roots::Roots},
    pool::{
        Pool,
        devices::{Cache, Survey},
        memory::Memory,
        survey::{Declaration, survey},
    },
    volume::Volumes,
    wipe::Wipes,
};

/// A pod's start is a burst of mounts. This gathers one into few surveys.
const REST: Duration = Duration::from_millis(100);
/// udev makes a device's links a moment after the kernel has announced it.
const ECHO: Duration = Duration::from_secs(1);

pub struct Surveyor {
    volumes: Arc<Volumes>,
    wipes: Arc<Wipes>,
    state_dir: Dir,
    /// Where links to devices may lie.
    link_roots: Roots,
    patience: Patience,
    /// Held for a whole survey.
    knowledge: Mutex<Knowledge>,
}

struct Knowledge {
    declaration: Option<(Declaration, Orders)>,
    memory: Memory,
    saved: Memory,
    devices: Cache,
}

impl Surveyor {
    pub fn new(
        volumes: Arc<Volumes>,
        wipes: Arc<Wipes>,
        state_dir: Dir,
        link_roots: Roots,
    ) -> Result<Arc<Self>, Error> {
        let memory = Memory::load(&state_dir).step("read the agent's state (the pools survive its removal)")?;
        let knowledge =
            Mutex::new(Knowledge { declaration: None, saved: memory.clone(), memory, devices: Cache::default() });
        Ok(Arc::new(Self { volumes, wipes, state_dir, link_roots, patience: Patience::default(), knowledge }))
    }

    /// Surveys until dropped.
    pub async fn run(self: Arc<Self>) -> Result<(), Error> {
        let notifier = || {
            let volumes = self.volumes.clone();
            move || volumes.changed.notify_one()
        };
        self.volumes.host.on_mount_change(notifier()).step("watch the host's mounts")?;
        host::on_device_change(notifier()).step("watch the host's devices")?;
        let mut announced = false;
        loop {
            let surveyor = self.clone();
            if let Err(error) = spawn_blocking(move || surveyor.survey(None)).await.step("run a survey")? {
                tracing::warn!(error = text::chain(&error), "the survey failed");
            }
            sleep(REST).await;
            announced = timeout(if announced { ECHO } else { PERIOD }, self.volumes.changed.notified()).await.is_ok();
        }
    }

    /// Looks at the pools and the devices.
    fn look(
        &self,
        declaration: &Declaration,
        orders: Option<&Orders>,
        memory: &mut Memory,
        cache: &mut Cache,
    ) -> std::io::Result<Vec<Pool>> {
        let Volumes { host, roots, records, .. } = &*self.volumes;
        orders.into_iter().for_each(|orders| devices::restore_records(&self.volumes, orders));
        let devices = Survey::begin(&host.dev, records, &self.patience, orders.map(|orders| &orders.survey), cache);
        let taken = devices.as_ref().map(Survey::taken).unwrap_or_default();
        let mut pools = survey(host, roots, &self.patience, declaration, &taken, memory)?;
        let devices = match devices {
            Ok(devices) => devices.finish(&self.link_roots, &host.mounts()?, &pools),
            // No device can then be vouched for, but the directories go on.
            Err(error) => {
                tracing::warn!(%error, "cannot read the devices");
                let (problem, known) = (Problem::from(error), self.volumes.inventory.lock().pools().to_vec());
                let known = known.into_iter().filter(|pool| pool.layout == Layout::Device);
                known.map(|pool| Pool { problem: Some(problem.clone()), device: None, ..pool }).collect()
            }
        };
        pools.extend(devices);
        Ok(pools)
    }

    /// Surveys once, under a new declaration if one is given. Blocks.
    pub fn survey(&self, declaration: Option<(Declaration, Orders)>) -> Result<(), Error> {
        let knowledge = &mut *self.knowledge.lock();
        knowledge.declaration = declaration.or(knowledge.declaration.take());
        let nothing = Declaration::default();
        let (declaration, orders) =
            knowledge.declaration.as_ref().map_or((&nothing, None), |(pools, orders)| (pools, Some(orders)));
        let mut pools = self
            .look(declaration, orders, &mut knowledge.memory, &mut knowledge.devices)
            .step("read the mount tables")?;

        let before = self.volumes.inventory.lock().pools().to_vec();
        let mut read = Vec::new();
        pools.retain_mut(|pool| {
            let Some(ready) = ReadyPool::of(pool) else { return true };
            let id = ready.id.clone();
            let unread = !before.iter().any(|old| is_same(old, pool));
            let contents = match unread.then(|| self.read(ready, pool.problem.is_none())).transpose() {
                Ok(contents) => contents,
                Err(problem) => {
                    (pool.problem, pool.disk, pool.device) = (Some(problem), None, None);
                    return true;
                }
            };
            // A pool that nothing names stays listed for as long as it holds a volume.
            let empty = contents.as_ref().map_or_else(|| self.volumes.inventory.lock().is_empty(&id), Vec::is_empty);
            let listed = pool.offered
                || pool.device.is_some()
                || id.is_import()
                || declaration.expected.contains_key(&pool.path)
                || !empty;
            read.extend(contents.filter(|_| listed).map(|contents| (id, contents)));
            listed
        });
        for pool in &mut pools {
            let names = pool.id.iter().map(PoolId::as_str).chain([pool.path.as_str()]);
            pool.cordoned = names.into_iter().any(|name| declaration.cordoned.contains(name));
            pool.offered &= !pool.cordoned;
        }
        log_changes(&before, &pools);
        if knowledge.declaration.is_some() {
            knowledge.memory.pools.retain(|path, _| pools.iter().any(|pool| pool.path == *path));
        }
        // A full root disk must not take the pools on other disks with it.
        if knowledge.memory != knowledge.saved {
            match knowledge.memory.save(&self.state_dir) {
                Ok(()) => knowledge.saved = knowledge.memory.clone(),
                Err(error) => tracing::warn!(%error, "cannot save the agent's state"),
            }
        }
        self.volumes.inventory.lock().set_pools(pools.clone(), read, knowledge.declaration.is_some());

        if let Err(error) = devices::mend_links(&self.volumes, &pools) {
            tracing::warn!(%error, "cannot mend the links to devices");
        }
        if let Some(orders) = orders {
            self.volumes.return_disks(&pools, |pool| declaration.expected.contains_key(&pool.path));
            devices::void_records(&self.volumes, &pools);
            devices::adopt(&self.volumes, orders, &pools);
            devices::enrol(&self.volumes, orders, &pools);
        }
        for pool in pools.iter().filter(|pool| pool.problem.is_none()) {
            pool.id.iter().for_each(|id| self.catch_up(id, &pool.path));
        }
        self.wipes.recheck();
        Ok(())
    }

    fn read(&self, ready: ReadyPool, writable: bool) -> Result<Contents, Problem> {
        let volumes = self.volumes.clone();
        self.patience.run(&ready.path.clone(), move || {
            volumes.read_all(&ready, writable).map_err(|error| Problem::new(PoolState::Failed, text::chain(&error)))
        })
    }

    /// Resumes the pool's wipes and rereads its frozen volumes. Whatever fails is tried again by the next survey.
    fn catch_up(&self, pool: &PoolId, path: &str) {
        let [wiping, frozen] = [VolumeState::Wiping, VolumeState::Frozen]
            .map(|state| self.volumes.inventory.lock().volumes_in(pool, state));
        if wiping.is_empty() && frozen.is_empty() {
            return;
        }
        let (volumes, wipes, pool, runtime) =
            (self.volumes.clone(), self.wipes.clone(), pool.clone(), Handle::current());
        let work = move || {
            let _runtime = runtime.enter();
            wiping.into_iter().for_each(|id| drop(wipes.resume(&(pool.clone(), id))));
            frozen.into_iter().for_each(|id| drop(volumes.reread(&(pool.clone(), id))));
            Ok(())
        };
        self.patience.run(path, work).ok();
    }
}

/// Whether the volumes that were read for `old` still stand for `new`.
fn is_same(old: &Pool, new: &Pool) -> bool {
    let place = |pool: &Pool| {
        (
            pool.disk.as_ref().map(|disk| disk.place.clone()),
            pool.device.as_ref().map(|device| (device.number, device.adopt_token.is_some())),
        )
    };
    (&old.id, &old.path, &old.problem, place(old)) == (&new.id, &new.path, &new.problem, place(new))
}

fn log_changes(before: &[Pool], after: &[Pool]) {
    for pool in after.iter().filter(|pool| !before.iter().any(|old| is_same(old, pool))) {
        match &pool.problem {
            Some(problem) => tracing::warn!(pool = pool.path, problem = problem.message, "the pool is not ready"),
            None => tracing::info!(pool = pool.path, "the pool is ready"),
        }
    }
}
