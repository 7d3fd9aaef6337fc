//! Reading what volumes hold from their quotas and filesystems, which is cheap. `measure` walks the rest.

use std::path::Path;

use berth_shared::{
    bytes::Bytes,
    proto::{self, Layout, volume},
};
use rustix::fs::{AtFlags, CWD, StatVfs, StatxAttributes, StatxFlags, fstatvfs, statvfs, statx};

use crate::{
    fs::Dir,
    heartbeat,
    inventory::{Backing, ReadyPool},
    pool::quota::Quota,
    volume::Volumes,
};

/// Where the kubelet mounts the filesystems of devices, below its own folder.
const KUBELET_MOUNTS: &str = "plugins/kubernetes.io/local-volume/mounts";

pub fn update(volumes: &Volumes, pool: &ReadyPool) {
    let counted = volumes.inventory.lock().select(&pool.id, |volume| volume.size_enforced);
    let needs_top = !counted.is_empty() && matches!(pool.backing, Backing::Folder(_));
    let top = if needs_top { volumes.top(pool).ok() } else { None };
    for (id, volume) in counted {
        // A tenant can keep its own filesystem busy, which says nothing of the pool's disk.
        if let Some((bytes, inodes)) = heartbeat::pause(|| read(&volume, top.as_ref(), &volumes.host.kubelet_dir)) {
            volumes.inventory.lock().set_used(&pool.id, &id, Some(bytes), inodes);
        }
    }
}

fn read(volume: &proto::Volume, pool: Option<&Dir>, kubelet_dir: &Path) -> Option<(Bytes, Option<u64>)> {
    let used = |stat: StatVfs| {
        (
            Bytes(stat.f_blocks.saturating_sub(stat.f_bfree) * stat.f_frsize),
            Some(stat.f_files.saturating_sub(stat.f_ffree)),
        )
    };
    match (volume.quota, volume.layout()) {
        (Some(volume::Quota::ProjectId(id)), _) => Quota::Project(id).usage(pool?).ok(),
        (Some(volume::Quota::QgroupId(id)), _) => Quota::Group(id).usage(pool?).ok(),
        (None, Layout::Dedicated) => fstatvfs(pool?).ok().map(used),
        // By path, since an open descriptor would get in the way of the kubelet's unmount.
        (None, _) => {
            let mount = kubelet_dir.join(KUBELET_MOUNTS).join(&volume.id);
            let is_mounted = || {
                statx(CWD, &mount, AtFlags::empty(), StatxFlags::empty())
                    .is_ok_and(|stat| stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
            };
            is_mounted().then(|| statvfs(&mount).ok()).flatten().filter(|_| is_mounted()).map(used)
        }
    }
}
