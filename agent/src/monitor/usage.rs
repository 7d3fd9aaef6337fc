//! Reading what volumes hold from their quotas and filesystems, which is cheap. `measure` walks the rest.

use berth_shared::layout::Layout;

use crate::{backend, heartbeat, pool::ready::ReadyPool, volume::node_storage::NodeStorage};

pub fn update(storage: &NodeStorage, pool: &ReadyPool) {
    let volumes = storage.inventory.committed(&pool.id, |volume| volume.size_enforced);
    if volumes.is_empty() {
        return;
    }
    let pool_dir = if pool.device().is_none() { storage.open_pool_dir(pool).ok() } else { None };
    for (id, volume) in volumes {
        let Some(backend) = Layout::from_proto(volume.layout()).map(backend::of_layout) else { continue };
        // A tenant can keep its own filesystem busy, which says nothing of the pool's disk.
        if let Some(usage) = heartbeat::pause(|| backend.usage(&storage.host, pool_dir.as_ref(), &volume)) {
            storage.inventory.set_used(&pool.id, &id, Some(usage.bytes), usage.inodes);
        }
    }
}
