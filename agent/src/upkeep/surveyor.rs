//! Surveying the pools: at start, on `Configure`, when the host's mounts change, and periodically.
//!
//! The survey's own thread touches no pool's disk. It hands that work to the watchdog.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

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
    health, links, usage,
};
use crate::{
    error::{Error, Step},
    fs::Dir,
    host::{self, mounts::DeviceNumber},
    inventory::{Backing, Contents, ReadyPool},
    place::{Problem, roots::Roots},
    pool::{
        Pool, Unserved,
        devices::{Cache, Survey},
        memory::Memory,
        owner,
        survey::{Declaration, Tools, survey},
    },
    volume::Volumes,
    watchdog::Pending,
    wipe::Wipes,
};

/// A pod's start is a burst of mounts. This gathers one into few surveys.
const REST: Duration = Duration::from_millis(100);
/// udev makes a device's links a moment after the kernel has announced it.
const ECHO: Duration = Duration::from_secs(1);
/// How long a survey waits for the work that follows from it. What takes longer goes on in the background.
const FOLLOW_UP: Duration = Duration::from_secs(1);
/// Stands for the disks of the images that are in no pool.
const NO_POOL: DeviceNumber = DeviceNumber(0, 1);

pub struct Surveyor {
    volumes: Arc<Volumes>,
    wipes: Arc<Wipes>,
    state_dir: Dir,
    /// Where links to devices may lie.
    link_roots: Roots,
    /// Set by work that must be tried again sooner than the next periodic survey.
    again_soon: Arc<AtomicBool>,
    /// Held for a whole survey.
    knowledge: Mutex<Knowledge>,
}

struct Knowledge {
    declaration: Option<(Declaration, Orders)>,
    memory: Memory,
    saved: Memory,
    devices: Cache,
    /// The devices that are a tenant's, as of the last time that the devices could be read.
    taken: Option<BTreeSet<DeviceNumber>>,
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
            Knowledge { declaration: None, saved: memory.clone(), memory, devices: Cache::default(), taken: None };
        let again_soon = Arc::default();
        Ok(Arc::new(Self { volumes, wipes, state_dir, link_roots, again_soon, knowledge: knowledge.into() }))
    }

    /// Surveys and checks until dropped.
    pub async fn run(self: Arc<Self>) -> Result<(), Error> {
        let notifier = || {
            let volumes = self.volumes.clone();
            move || volumes.changed.notify_one()
        };
        self.volumes.host.on_mount_change(notifier()).step("watch the host's mounts")?;
        host::on_device_change(notifier()).step("watch the host's devices")?;
        let (mut announced, mut next_check) = (false, Instant::now());
        loop {
            let surveyor = self.clone();
            if let Err(error) = spawn_blocking(move || surveyor.survey(None)).await.step("run a survey")? {
                tracing::warn!(error = text::chain(&error), "the survey failed");
            }
            if Instant::now() >= next_check {
                self.check_health();
                next_check = Instant::now() + PERIOD;
            }
            sleep(REST).await;
            let is_soon = self.again_soon.swap(false, SeqCst) || announced;
            let pause = if is_soon { ECHO } else { next_check.saturating_duration_since(Instant::now()) + REST };
            announced = timeout(pause, self.volumes.changed.notified()).await.is_ok();
        }
    }

    /// Surveys once, under a new declaration if one is given. Blocks.
    pub fn survey(&self, declaration: Option<(Declaration, Orders)>) -> Result<(), Error> {
        let Knowledge { declaration: current, memory, saved, devices: cache, taken } = &mut *self.knowledge.lock();
        if let Some((_, orders)) = &declaration {
            self.volumes.idle.lock().clone_from(&orders.idle_volumes);
            self.volumes.inventory.lock().frozen_sizes.clone_from(&orders.frozen_sizes);
            *current = declaration;
        }
        let nothing = Declaration::default();
        let (declaration, orders) = current.as_ref().map_or((&nothing, None), |(pools, orders)| (pools, Some(orders)));
        let (mut pools, mut unserved) =
            self.look(declaration, orders, memory, cache, taken).step("read the mount tables")?;

        let before = self.volumes.inventory.lock().pools().to_vec();
        let mut read = self.read_new_pools(&before, &mut pools, &mut unserved);
        // A pool that nothing names stays listed for as long as it holds a volume.
        pools.retain(|pool| {
            let Some(ReadyPool { id, .. }) = ReadyPool::of(pool) else { return true };
            let is_empty = read.get(&id).map_or_else(|| self.volumes.inventory.lock().is_empty(&id), Vec::is_empty);
            let is_named = pool.offered || declaration.expected.contains_key(&pool.path);
            let is_listed = is_named || pool.device.is_some() || id.is_import() || !is_empty;
            if !is_listed {
                read.remove(&id);
            }
            is_listed
        });
        for pool in &mut pools {
            let names = pool.id.iter().map(PoolId::as_str).chain([pool.path.as_str()]);
            pool.cordoned = names.into_iter().any(|name| declaration.cordoned.contains(name));
            pool.offered &= !pool.cordoned && pool.disk.as_ref().is_none_or(|disk| disk.shared_with.is_none());
        }
        log_changes(&before, &pools);
        if orders.is_some() {
            memory.pools.retain(|path, _| pools.iter().any(|pool| pool.path == *path));
        }
        // A full root disk must not take the pools on other disks with it.
        if memory != saved {
            match memory.save(&self.state_dir) {
                Ok(()) => *saved = memory.clone(),
                Err(error) => tracing::warn!(%error, "cannot save the agent's state"),
            }
        }
        devices::complete_identifiers(&self.volumes, &pools);
        self.volumes.inventory.lock().set_pools(pools.clone(), unserved, read.into_iter().collect(), orders.is_some());

        let mut follow_ups = Vec::from_iter(self.remove_false_links(&pools));
        if let Some(orders) = orders {
            devices::void_records(&self.volumes, &pools);
            devices::adopt(&self.volumes, orders, &pools);
            devices::enrol(&self.volumes, orders, &pools);
        }
        let is_unnamed = |pool: &ReadyPool| orders.is_some() && !declaration.expected.contains_key(&pool.path);
        for (disk, pools) in ready_by_disk(&pools) {
            let returnable = pools.iter().filter(|pool| pool.id.is_import() && is_unnamed(pool)).cloned().collect();
            follow_ups.extend(self.follow_up(disk, pools, returnable));
        }
        self.wipes.recheck();
        let deadline = Instant::now() + FOLLOW_UP;
        follow_ups.into_iter().for_each(|follow_up| follow_up.wait_until(deadline));
        Ok(())
    }

    /// Looks at the pools and the devices.
    fn look(
        &self,
        declaration: &Declaration,
        orders: Option<&Orders>,
        memory: &mut Memory,
        cache: &mut Cache,
        taken: &mut Option<BTreeSet<DeviceNumber>>,
    ) -> std::io::Result<(Vec<Pool>, Vec<Unserved>)> {
        let Volumes { node, host, roots, records, watchdog, .. } = &*self.volumes;
        orders.into_iter().for_each(|orders| devices::restore_records(&self.volumes, orders));
        let devices = Survey::begin(&host.dev, records, watchdog, orders.map(|orders| &orders.survey), cache);
        if let Ok(devices) = &devices {
            *taken = Some(devices.taken());
        }
        let (mut pools, unserved) = survey(Tools { node, host, roots, watchdog }, declaration, taken.as_ref(), memory)?;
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
        Ok((pools, unserved))
    }

    /// Reads the volumes of each pool that is new or has changed, each disk's on a thread of its own. A pool that
    /// cannot be read gets that as its problem.
    fn read_new_pools(
        &self,
        before: &[Pool],
        pools: &mut [Pool],
        unserved: &mut Vec<Unserved>,
    ) -> BTreeMap<PoolId, Contents> {
        let is_hung = |pool: &Pool| pool.problem.as_ref().is_some_and(|problem| problem.state == PoolState::Hung);
        let mut new = BTreeMap::<_, Vec<_>>::new();
        let must_be_read = |pool: &Pool| {
            let must_be_taken = pool.problem.is_none() && pool.disk.as_ref().is_some_and(|disk| disk.lacks_owner);
            must_be_taken || !before.iter().any(|old| is_same(old, pool))
        };
        for pool in pools.iter_mut().filter(|pool| !is_hung(pool) && must_be_read(pool)) {
            let Some(ready) = ReadyPool::of(pool) else { continue };
            self.volumes.inventory.lock().begin_reading(&ready.id);
            new.entry(ready.disk()).or_default().push((ready, pool));
        }
        let start = |(disk, pools): (&DeviceNumber, &Vec<(ReadyPool, &mut Pool)>)| {
            let pools: Vec<_> = pools.iter().map(|(ready, pool)| (ready.clone(), pool.problem.is_none())).collect();
            let volumes = self.volumes.clone();
            let read_all = move || Vec::from_iter(pools.iter().map(|(pool, writable)| read(&volumes, pool, *writable)));
            self.volumes.watchdog.start(*disk, read_all)
        };
        let started: Vec<_> = new.iter().map(start).collect();

        let mut read = BTreeMap::new();
        for (pending, pools) in started.into_iter().zip(new.into_values()) {
            let results = pending.wait().unwrap_or_else(|hung| vec![Err(hung.into()); pools.len()]);
            for ((ready, pool), result) in pools.into_iter().zip(results) {
                match result {
                    Ok((contents, is_taken_over)) => {
                        read.insert(ready.id, contents);
                        pool.disk.iter_mut().filter(|_| is_taken_over).for_each(|disk| disk.shared_with = None);
                    }
                    Err(problem) => {
                        let filesystem = pool.disk.take().map(|disk| disk.place.device);
                        let path = pool.path.clone();
                        unserved.extend(filesystem.map(|filesystem| Unserved { path, filesystem, promised: None }));
                        (pool.problem, pool.device) = (Some(problem), None);
                    }
                }
            }
        }
        read
    }

    fn remove_false_links(&self, pools: &[Pool]) -> Option<Pending<()>> {
        let warn = |error: &std::io::Error| tracing::warn!(%error, "cannot mend the links to devices");
        let stranded = links::remove_false(&self.volumes, pools).inspect_err(warn).ok()?;
        if stranded.is_empty() {
            return None;
        }
        let volumes = self.volumes.clone();
        let release = move || _ = links::release_stranded(&volumes, NO_POOL, stranded).inspect_err(warn);
        self.volumes.watchdog.start_job(NO_POOL, "release", true, release)
    }

    /// Resumes the pools' wipes, rereads their frozen volumes, updates their links, and unmarks the imported disks that
    /// are `returnable`. Whatever fails is tried again by the next survey.
    fn follow_up(&self, disk: DeviceNumber, pools: Vec<ReadyPool>, returnable: Vec<ReadyPool>) -> Option<Pending<()>> {
        let (volumes, wipes, runtime) = (self.volumes.clone(), self.wipes.clone(), Handle::current());
        let again_soon = self.again_soon.clone();
        self.volumes.watchdog.start_job(disk, "follow-up", true, move || {
            let _runtime = runtime.enter();
            for pool in &pools {
                let [wiping, frozen] = [VolumeState::Wiping, VolumeState::Frozen]
                    .map(|state| volumes.inventory.lock().volumes_in(&pool.id, state));
                wiping.into_iter().for_each(|id| drop(wipes.resume(&(pool.id.clone(), id))));
                frozen.into_iter().for_each(|id| drop(volumes.reread(&(pool.id.clone(), id))));
                match links::update(&volumes, pool) {
                    Ok(must_wait) => _ = again_soon.fetch_or(must_wait, SeqCst),
                    Err(error) => tracing::warn!(pool = pool.path, %error, "cannot update the volumes' links"),
                }
            }
            for pool in &returnable {
                if let Err(error) = volumes.return_disk(pool) {
                    tracing::warn!(pool = pool.path, error = text::chain(&error), "cannot give the imported disk back");
                }
            }
        })
    }

    /// Starts the periodic work on each disk.
    fn check_health(&self) {
        if self.volumes.stopping.is_cancelled() {
            return;
        }
        let pools = self.volumes.inventory.lock().pools().to_vec();
        for (disk, pools) in ready_by_disk(&pools) {
            let (volumes, own_pools) = (self.volumes.clone(), pools.clone());
            self.volumes.watchdog.start_job(disk, "health", false, move || {
                for pool in &own_pools {
                    if let Err(error) =
                        health::probe(&volumes, pool).and_then(|()| health::compare_volumes(&volumes, pool))
                    {
                        tracing::debug!(pool = pool.path, error = text::chain(&error), "the periodic check failed");
                    }
                }
            });
            let volumes = self.volumes.clone();
            let update = move || pools.iter().for_each(|pool| usage::update(&volumes, pool));
            self.volumes.watchdog.start_job(disk, "usage", false, update);
        }
        let volumes = self.volumes.clone();
        self.volumes.watchdog.start_job(NO_POOL, "loops", false, move || drop(volumes.loops.remove_detached()));
    }
}

/// A pool's volumes, and whether this node has taken it over first.
fn read(volumes: &Volumes, pool: &ReadyPool, writable: bool) -> Result<(Contents, bool), Problem> {
    let failed = |error: Error| Problem::new(PoolState::Failed, text::chain(&error));
    let has_owner = matches!(pool.backing, Backing::Folder(_)) && !pool.id.is_import();
    // On a disk that is too full for the name, the volumes are still served and wiped.
    let is_taken_over =
        writable && has_owner && owner::take(&volumes.top(pool).map_err(failed)?, &volumes.node).is_ok();
    let pool = ReadyPool { is_shared: pool.is_shared && !is_taken_over, ..pool.clone() };
    Ok((volumes.read_all(&pool, writable).map_err(failed)?, is_taken_over))
}

fn ready_by_disk(pools: &[Pool]) -> BTreeMap<DeviceNumber, Vec<ReadyPool>> {
    let mut by_disk = BTreeMap::<_, Vec<_>>::new();
    for pool in pools.iter().filter(|pool| pool.problem.is_none()).filter_map(ReadyPool::of) {
        by_disk.entry(pool.disk()).or_default().push(pool);
    }
    by_disk
}

/// Whether the volumes that were read for `old` still stand for `new`.
fn is_same(old: &Pool, new: &Pool) -> bool {
    let place = |pool: &Pool| {
        (
            pool.disk.as_ref().map(|disk| disk.place.clone()),
            pool.device.as_ref().map(|device| (device.number, device.adopt_token.is_some(), device.needs_zeroing)),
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
