//! Reading what volumes hold from their quotas and filesystems, which is cheap. `measure` walks the rest.

use std::{path::Path, sync::Arc};

use berth_shared::{
    bytes::Bytes,
    proto::{self, Layout, volume},
};
use rustix::fs::{AtFlags, CWD, StatVfs, StatxAttributes, StatxFlags, fstatvfs, statvfs, statx};
use tokio::{task::spawn_blocking, time::sleep};

use super::PERIOD;
use crate::{
    error::{Error, Step},
    fs::Dir,
    inventory::{Backing, ReadyPool},
    pool::quota::Quota,
    volume::{Volumes, image},
};

/// Where the kubelet mounts the filesystems of devices, below its own folder.
const KUBELET_MOUNTS: &str = "plugins/kubernetes.io/local-volume/mounts";

/// Reads until dropped.
pub async fn run(volumes: Arc<Volumes>) -> Result<(), Error> {
    loop {
        let volumes = volumes.clone();
        spawn_blocking(move || read_all(&volumes)).await.step("read the volumes' usage")?;
        sleep(PERIOD).await;
    }
}

fn read_all(volumes: &Volumes) {
    image::remove_idle(&volumes.host.dev).ok();
    let pools = volumes.inventory.lock().pools().to_vec();
    for pool in pools.iter().filter(|pool| pool.problem.is_none()).filter_map(ReadyPool::of) {
        let counted = volumes.inventory.lock().select(&pool.id, |volume| volume.size_enforced);
        let dir = (!counted.is_empty() && matches!(pool.backing, Backing::Folder(_)))
            .then(|| volumes.top(&pool).ok())
            .flatten();
        for (id, volume) in counted {
            if let Some((bytes, inodes)) = read(&volume, dir.as_ref(), &volumes.host.kubelet_dir) {
                volumes.inventory.lock().set_used(&pool.id, &id, Some(bytes), inodes);
            }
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
