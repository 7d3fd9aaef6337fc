//! Destroying one volume's data. The agent and a Job do it the same way, holding the volume's lock.

use std::{
    io,
    path::Path,
    sync::Arc,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use berth_shared::ids::VolumeId;

use super::{
    method::{self, Target},
    progress::{Checkpoint, Meter},
    script::{Run, Scripts},
};
use crate::{
    device::{Device, probe, sysfs::sectors_changed, topology::Topology},
    fs::{
        Dir,
        remove::{empty, remove},
    },
    host::Host,
    sys::{block::Access, process::lower_io_priority},
    volume::{
        cleanup::Method,
        directory::TRASH,
        record::{Layout, Record},
    },
};

pub struct Wiper {
    pub host: Arc<Host>,
    pub scripts: Scripts,
}

/// Runs work at low I/O priority, on a thread of its own that does not outlive it.
pub fn gently<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let worker = thread::Builder::new()
            .name("wipe".into())
            .spawn_scoped(scope, || lower_io_priority().and_then(|()| work()))?;
        worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Gives up a folder's lock and takes it anew, which fails while a process that a script started still has it.
fn relock(folder: Dir) -> io::Result<Dir> {
    let again = folder.child(".")?.ok_or(io::ErrorKind::NotFound)?;
    drop(folder);
    let deadline = Instant::now() + Duration::from_secs(2);
    while !again.try_lock()? {
        if Instant::now() > deadline {
            return Err(io::Error::other("the script left a process running: end it"));
        }
        sleep(Duration::from_millis(10));
    }
    Ok(again)
}

impl Wiper {
    /// Runs the record's script, if it has one. Takes and returns the locked folder.
    fn script(
        &self,
        folder: Dir,
        record: &Record,
        target: (&'static str, &Path),
        activity: &dyn Fn() -> u64,
    ) -> io::Result<Dir> {
        let Method::Script { script: name } = &record.cleanup.method else { return Ok(folder) };
        let stall_timeout = record.cleanup.stall_timeout();
        self.scripts.run(&Run { name, volume: &record.id, target, lock: &folder, stall_timeout, activity })?;
        relock(folder)
    }

    /// Wipes a directory that has been withdrawn. `path` is that of the locked folder.
    pub fn directory(&self, mut folder: Dir, path: &Path, record: &Record, meter: &Meter) -> io::Result<Dir> {
        record.quota.map(|quota| quota.lift(&folder)).transpose()?;
        if let Some(trash) = folder.child(TRASH)?.filter(|_| record.may_hold_data()) {
            // On a shared filesystem the free space also moves with other tenants' work.
            let activity = || match (record.layout, rustix::fs::fstatvfs(&trash), trash.stat()) {
                (Layout::Dedicated, Ok(usage), _) => usage.f_bfree.wrapping_add(usage.f_ffree),
                (_, _, stat) => stat.map_or(0, |stat| stat.stx_mtime.tv_nsec.into()),
            };
            let target = path.join(&*TRASH.to_string_lossy());
            folder = self.script(folder, record, ("LOCAL_PV_FILESYSTEM", &target), &activity)?;
            if record.cleanup.method != Method::Auto {
                rustix::fs::syncfs(&folder)?;
            }
        }
        remove(&folder, TRASH, &meter.removed_entries)?;
        record.quota.into_iter().for_each(|quota| quota.discard(&folder));
        folder.sync().map(|()| folder)
    }

    /// Empties a mounted disk that was imported, and takes its top back from the tenant.
    pub fn disk(&self, folder: Dir, top: &Dir, path: &Path, record: &Record, meter: &Meter) -> io::Result<Dir> {
        let activity = || rustix::fs::fstatvfs(top).map_or(0, |usage| usage.f_bfree.wrapping_add(usage.f_ffree));
        let folder = self.script(folder, record, ("LOCAL_PV_FILESYSTEM", path), &activity)?;
        empty(top, &meter.removed_entries)?;
        rustix::fs::fchown(top, Some(rustix::fs::Uid::ROOT), Some(rustix::fs::Gid::ROOT))?;
        rustix::fs::fchmod(top, rustix::fs::Mode::from_raw_mode(0o755))?;
        rustix::fs::syncfs(top)?;
        Ok(folder)
    }

    /// What the host shows as using the device. With `claim`, an exclusive open is tried too.
    pub fn user_of(&self, device: &Device, claim: bool) -> io::Result<Option<String>> {
        let (topology, mounts) = (Topology::read(&self.host.dev)?, self.host.mounts()?);
        if claim {
            probe::user_of(&self.host.dev, device, &topology, &mounts)
        } else {
            Ok(topology.user_of(device.number, &mounts))
        }
    }

    /// Wipes a device that nothing uses. Takes and returns the locked folder.
    pub fn device(&self, folder: Dir, device: &Device, record: &Record, meter: &Meter) -> io::Result<Dir> {
        let (dev, node) = (&self.host.dev, self.host.dev.node(&device.name));
        // A script may need the device to itself, so this only keeps its name from passing to another.
        let _pinned = dev.open(device, Access::Read)?;
        let activity = || sectors_changed(&device.name).map_or(0, |sectors| sectors.iter().sum());
        let folder = self.script(folder, record, ("LOCAL_PV_BLKDEVICE", &node), &activity)?;

        let block = dev.open(device, Access::Wipe)?;
        for (_, partition) in Topology::read(dev)?.partitions(device.number) {
            let dropped = partition.partition.map(|number| block.drop_partition(number)).transpose();
            dropped
                .map_err(|error| io::Error::other(format!("cannot drop the partition {}: {error}", partition.name)))?;
        }
        let (size, method) = (block.size()?, &record.cleanup.method);
        let checkpoint = Checkpoint::load(&folder, method, size);
        log_start(&record.id, device, method, checkpoint.wiped_bytes);
        method::wipe(
            method,
            &mut Target { block: &block, name: &device.name, node: &node, size, folder: &folder, checkpoint, meter },
        )?;
        Ok(folder)
    }
}

fn log_start(volume: &VolumeId, device: &Device, method: &Method, from_byte: u64) {
    tracing::info!(%volume, device = device.name, identity = device.identity(), method = method.name(), from_byte, "wiping");
}
