//! Keeping the links of Device and Image volumes true, and releasing the disks that idle images would keep busy.

use std::{
    collections::BTreeSet,
    io,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use berth_shared::{
    ids::VolumeId,
    proto::{Layout, PoolState, VolumeState},
    text,
};
use parking_lot::Mutex;

use crate::{
    device::topology::Topology,
    error::{Error, Step},
    heartbeat,
    host::mounts::{DeviceNumber, MountTable},
    inventory::ReadyPool,
    pool::Pool,
    sys::block::{Access, Block},
    volume::{Volumes, loops::volume_behind},
};

/// Making or removing a loop device mostly waits for the kernel, so a pool's images are taken so many at a time.
const THREADS: usize = 8;

/// The name of the loop device that a link leads to, if that has an image of the volume.
fn image_at(target: &Path, id: &VolumeId) -> io::Result<Option<String>> {
    let name = target.file_name().unwrap_or_default().to_string_lossy();
    Ok((volume_behind(&name)?.as_ref() == Some(id)).then(|| name.into_owned()))
}

/// Removes each link that no longer leads to its volume's device. Returns the volumes whose images are attached, but
/// in no pool that can serve them: the disk was unmounted or has failed. It reads no disk.
pub fn remove_false(volumes: &Volumes, pools: &[Pool]) -> io::Result<Vec<VolumeId>> {
    // An image keeps its device while the pool only hangs, or only its ID is damaged: pods can still use it.
    let keeps_links = |pool: &&Pool| match &pool.problem {
        Some(problem) => problem.is_unreadable() && !problem.is_io_error,
        None => true,
    };
    let (mut served, mut has_unread_pool) = (BTreeSet::new(), false);
    for pool in pools.iter().filter(keeps_links).filter(|pool| pool.layout != Layout::Device) {
        match pool.id.as_ref().and_then(|id| volumes.inventory.lock().volume_ids(id)) {
            Some(ids) => served.extend(ids),
            None => has_unread_pool = true,
        }
    }
    let is_confirmed = |pool: &&Pool| pool.problem.as_ref().is_none_or(|problem| problem.state == PoolState::Hung);
    let devices: Vec<_> = pools.iter().filter(is_confirmed).filter_map(|pool| pool.device.as_ref()).collect();

    let hung =
        pools.iter().filter(|pool| pool.problem.as_ref().is_some_and(|problem| problem.state == PoolState::Hung));
    let hung: Vec<_> = hung.filter_map(|pool| pool.id.as_ref()).collect();
    // `update` releases the other idle images.
    let is_idle_and_unreadable = |id: &VolumeId| {
        volumes.is_idle(id)
            && !is_usable(volumes, id)
            && !hung.iter().any(|pool| volumes.inventory.lock().has(pool, id))
    };

    let mut stranded = Vec::new();
    for id in volumes.links.list()? {
        let is_false = |target: &Path| match image_at(target, &id) {
            Ok(Some(_)) => {
                if !served.contains(&id) && !has_unread_pool || is_idle_and_unreadable(&id) {
                    stranded.push(id.clone());
                }
                false
            }
            Ok(None) => !devices
                .iter()
                .any(|device| target == device.host_path() && volumes.inventory.lock().has(&device.id, &id)),
            Err(_) => true,
        };
        if volumes.links.withdraw_if(&id, is_false)? {
            tracing::warn!(volume = %id, "its link no longer leads to its device, and is removed");
        }
    }
    Ok(stranded)
}

/// The state of a volume in a pool that is ready.
fn state_in_ready_pool(volumes: &Volumes, id: &VolumeId) -> Option<VolumeState> {
    let inventory = volumes.inventory.lock();
    let ready = inventory.pools().iter().filter(|pool| pool.problem.is_none());
    ready.filter_map(|pool| pool.id.as_ref()).find_map(|pool| inventory.state_of(pool, id))
}

fn is_usable(volumes: &Volumes, id: &VolumeId) -> bool {
    state_in_ready_pool(volumes, id).is_some_and(|state| state != VolumeState::Frozen)
}

/// The node's devices and mounts, read once for many volumes.
struct Users(Topology, MountTable);

impl Users {
    fn read(volumes: &Volumes) -> io::Result<Self> {
        Ok(Self(Topology::read(&volumes.host.dev)?, volumes.host.mounts()?))
    }

    /// Removes the volume's link and detaches its image, unless something uses its device.
    fn release(&self, volumes: &Volumes, id: &VolumeId) -> io::Result<()> {
        let Some(target) = volumes.links.target(id) else { return Ok(()) };
        let dev = &volumes.host.dev;
        let node = dev.localise(&target);
        let Some((&number, _)) = self.0.0.iter().find(|(_, entry)| dev.node(&entry.name) == node) else {
            return Ok(());
        };
        if self.0.user_of(number, &self.1).is_some() {
            return Ok(());
        }
        // While this is open, nothing can mount the device.
        let claim = match Block::open(&node, number.raw(), Access::Claim) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => return Ok(()),
            claim => claim?,
        };
        let unlink = || {
            volumes.links.withdraw_if(id, |now| now == target)?;
            drop(claim);
            Ok(())
        };
        tracing::info!(volume = %id, "nothing uses it, so it gives up its device and its link");
        match image_at(&target, id)? {
            Some(name) => volumes.loops.detach(&name, id, unlink),
            None => unlink(),
        }
    }
}

/// Runs `work` for each volume, on a few threads that the watchdog counts to `disk`.
fn for_each(
    volumes: &Volumes,
    disk: DeviceNumber,
    ids: Vec<VolumeId>,
    work: impl Fn(VolumeId) -> Result<(), Error> + Sync,
) {
    let threads = ids.len().min(THREADS);
    let (queue, has_failed) = (Mutex::new(ids), AtomicBool::new(false));
    let next = || queue.lock().pop();
    let drain = || {
        while let Some(id) = next() {
            if let Err(error) = work(id.clone())
                && !has_failed.swap(true, Relaxed)
            {
                tracing::warn!(volume = %id, error = text::chain(&error), "cannot make or remove its link");
            }
            heartbeat::beat();
        }
    };
    heartbeat::pause(|| {
        thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(|| volumes.watchdog.watch(disk).run(drain)))));
    });
}

/// Detaches the images that `remove_false` returned, so that their filesystems are really released.
pub fn release_stranded(volumes: &Volumes, disk: DeviceNumber, stranded: Vec<VolumeId>) -> io::Result<()> {
    let users = Users::read(volumes)?;
    // Since the survey, the disk may have come back or the volume may have been made.
    let is_served = |id: &VolumeId| match state_in_ready_pool(volumes, id) {
        Some(VolumeState::Frozen) => !volumes.is_idle(id),
        state => state.is_some(),
    };
    let release = |id| if is_served(&id) { Ok(()) } else { users.release(volumes, &id).step("detach the image") };
    for_each(volumes, disk, stranded, release);
    Ok(())
}

/// Gives each volume of the pool its link, and takes it from those that are idle. Returns whether some must wait.
pub fn update(volumes: &Volumes, pool: &ReadyPool) -> io::Result<bool> {
    let linkable =
        volumes.inventory.lock().select(&pool.id, |volume| matches!(volume.layout(), Layout::Device | Layout::Image));
    let (mut to_link, mut to_release, mut must_wait) = (Vec::new(), Vec::new(), false);
    for (id, _) in linkable {
        match (volumes.is_idle(&id), volumes.links.target(&id).is_some()) {
            (true, true) => to_release.push(id),
            (false, false) if volumes.links.must_stay_away(&id) => must_wait = true,
            (false, false) => to_link.push(id),
            (true, false) | (false, true) => {}
        }
    }
    for_each(volumes, pool.disk(), to_link, |id| volumes.reread(&(pool.id.clone(), id)));
    if !to_release.is_empty() {
        let users = Users::read(volumes)?;
        for_each(volumes, pool.disk(), to_release, |id| match volumes.turns.try_take(&pool.id, &id) {
            Some(_turn) if volumes.is_idle(&id) => users.release(volumes, &id).step("release the idle volume"),
            _ => Ok(()),
        });
    }
    Ok(must_wait)
}
