//! The periodic check of a pool. It shows a disk that hangs although no call has come, and volumes that were added or
//! removed by other hands than the agent's.

use std::collections::BTreeSet;

use rustix::fs::{Advice, fadvise, fsync};

use crate::{
    device::records::volumes_in,
    error::{Error, Step},
    inventory::{Backing, ReadyPool},
    place::ID_FILE,
    sys::block::Access,
    volume::Volumes,
};

/// Makes the disk answer a read and a flush. It writes nothing. The watchdog notes if this does not return.
pub fn probe(volumes: &Volumes, pool: &ReadyPool) -> Result<(), Error> {
    if let Backing::Device(device) = &pool.backing {
        return volumes.host.dev.open(device, Access::DirectRead).and_then(|block| block.read_start()).step("read");
    }
    let top = volumes.top(pool)?;
    if !pool.id.is_import()
        && let Some(id_file) = top.open_file(ID_FILE).step("open the ID file")?
    {
        fadvise(id_file, 0, None, Advice::DontNeed).step("drop the cached ID file")?;
        top.read(ID_FILE).step("read the ID file")?;
    }
    top.wait_until_thawed();
    fsync(&top).step("flush")
}

/// Rereads each volume that is only on the disk or only in the inventory.
pub fn compare_volumes(volumes: &Volumes, pool: &ReadyPool) -> Result<(), Error> {
    if matches!(pool.backing, Backing::Device(_)) {
        return Ok(());
    }
    let on_disk = BTreeSet::from_iter(volumes_in(&volumes.open(pool)?).step("list the volumes")?);
    let known = volumes.inventory.lock().volume_ids(&pool.id).unwrap_or_default();
    on_disk.symmetric_difference(&known).try_for_each(|id| volumes.reread(&(pool.id.clone(), id.clone())))
}
