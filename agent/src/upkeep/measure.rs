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
use tokio::{task::spawn_blocking, time::sleep};

use super::PERIOD;
use crate::{
    error::{Error, Step},
    host::mounts::DeviceNumber,
    inventory::ReadyPool,
    pool::space::Usage,
    volume::{Volumes, directory, image},
};

/// After walking, rest this many times as long.
const REST_FACTOR: u32 = 100;

const MAX_AGE: Duration = Duration::from_secs(3600);

/// Measures until dropped. A filesystem is walked when its used space has moved by a MiB, or a
/// pool was read anew, and otherwise hourly.
pub async fn run(volumes: Arc<Volumes>) -> Result<(), Error> {
    let mut measured: HashMap<DeviceNumber, (Bytes, u64, Instant)> = HashMap::new();
    loop {
        let (started, readings) = (Instant::now(), volumes.inventory.lock().readings);
        for (device, (usage, pools)) in filesystems(&volumes) {
            if measured.get(&device).is_some_and(|(used, reading, at)| {
                used.0.abs_diff(usage.used.0) < Bytes::mib(1).0 && *reading == readings && at.elapsed() < MAX_AGE
            }) {
                continue;
            }
            let volumes = volumes.clone();
            match spawn_blocking(move || measure(&volumes, device, &pools)).await.step("run a measurement")? {
                Ok(()) => drop(measured.insert(device, (usage.used, readings, started))),
                Err(error) => tracing::debug!(%device, error = text::chain(&error), "cannot measure the volumes"),
            }
        }
        sleep(PERIOD.max(started.elapsed() * REST_FACTOR)).await;
    }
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
            let folder = match dir.child(id.as_str()) {
                // An admin has removed it.
                Ok(None) => volumes.reread(&(pool.id.clone(), id.clone())).map(|()| None)?,
                folder => folder.ok().flatten(),
            };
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
