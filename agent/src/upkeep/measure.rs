//! Measuring what the volumes hold, to tell their data from foreign data.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::CString,
    sync::Arc,
    time::{Duration, Instant},
};

use berth_shared::{
    bytes::Bytes,
    proto::{Layout, volume::Quota},
    text,
};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::PERIOD;
use crate::{
    error::{Error, Step},
    heartbeat,
    host::mounts::DeviceNumber,
    inventory::ReadyPool,
    pool::space::Usage,
    volume::{Volumes, directory, image},
};

/// After walking a filesystem, leave it alone for this many times as long as that took, not counting stalls.
const REST_FACTOR: u32 = 100;

const MAX_AGE: Duration = Duration::from_secs(3600);

/// A filesystem's last measurement.
struct Measured {
    used: Bytes,
    /// The inventory's count of readings at that time.
    readings: u64,
    at: Instant,
    rests_until: Instant,
}

/// Measures until dropped, each filesystem on a thread of its own. One is walked when its used space has moved by a
/// MiB, or a pool was read anew, and otherwise hourly.
pub async fn run(volumes: Arc<Volumes>) -> Result<(), Error> {
    let measured = Arc::new(Mutex::new(HashMap::<DeviceNumber, Measured>::new()));
    while !volumes.stopping.is_cancelled() {
        let readings = volumes.inventory.lock().readings;
        for (device, (usage, pools)) in filesystems(&volumes) {
            let is_current = |last: &Measured| {
                let has_moved = last.used.0.abs_diff(usage.used.0) >= Bytes::mib(1).0;
                !has_moved && last.readings == readings && last.at.elapsed() < MAX_AGE
            };
            if measured.lock().get(&device).is_some_and(|last| is_current(last) || last.rests_until > Instant::now()) {
                continue;
            }
            let (own, measured, at) = (volumes.clone(), measured.clone(), Instant::now());
            volumes.watchdog.start_job(device, "measure", false, move || match measure(&own, device, &pools) {
                Ok(()) => {
                    let rests_until = Instant::now() + heartbeat::busy_time() * REST_FACTOR;
                    measured.lock().insert(device, Measured { used: usage.used, readings, at, rests_until });
                }
                Err(error) => tracing::debug!(%device, error = text::chain(&error), "cannot measure the volumes"),
            });
        }
        sleep(PERIOD).await;
    }
    std::future::pending().await
}

fn filesystems(volumes: &Volumes) -> BTreeMap<DeviceNumber, (Usage, Vec<ReadyPool>)> {
    let inventory = volumes.inventory.lock();
    let mut filesystems = BTreeMap::new();
    for (id, disk) in inventory.pools().iter().filter_map(|pool| pool.id.as_ref().zip(pool.disk.as_ref())) {
        if let Ok(pool) = inventory.ready_pool(id) {
            filesystems.entry(disk.place.device).or_insert((disk.usage, Vec::new())).1.push(pool);
        }
    }
    filesystems
}

fn measure(volumes: &Volumes, device: DeviceNumber, pools: &[ReadyPool]) -> Result<(), Error> {
    let (mut measured, mut usage) = (Vec::new(), Usage::default());
    for pool in pools {
        let (dir, top) = (volumes.open(pool)?, volumes.top(pool)?);
        let committed = volumes.inventory.lock().select(&pool.id, |_| true);
        for (id, volume) in committed {
            let folder = dir.child(id.as_str()).ok().flatten();
            if volume.layout() == Layout::Image {
                if let Some(Err(error)) =
                    folder.and_then(|folder| folder.child(directory::DATA).ok()?).map(|data| image::mend(&data))
                {
                    tracing::warn!(volume = %id, %error, "cannot keep the image allocated");
                }
                continue;
            }
            // A volume that cannot be measured gets no credit, which only promises less.
            let found =
                match volume.path.strip_prefix(&pool.path).and_then(|rest| CString::new(format!(".{rest}")).ok()) {
                    Some(path) if folder.is_some() => directory::measure(&top, &path).ok(),
                    _ => None,
                };
            if let Some(found) = &found {
                // A quota or a filesystem knows better, but a quota group counts no inodes.
                let inodes = !volume.size_enforced || matches!(volume.quota, Some(Quota::QgroupId(_)));
                volumes.inventory.lock().set_used(
                    &pool.id,
                    &id,
                    (!volume.size_enforced).then_some(found.bytes),
                    inodes.then_some(found.inodes),
                );
            }
            measured.push((pool.id.clone(), id, found.unwrap_or_default().own_bytes));
        }
        usage = Usage::of(&top).step("read the free space")?;
    }
    volumes.inventory.lock().credit(device, measured, usage);
    Ok(())
}
