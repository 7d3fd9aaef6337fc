//! Logging the facts about a node that help to explain a fault later: its kernel, and the kinds of its disks.

use std::thread;

use sysinfo::{DiskRefreshKind, Disks, System};

use super::roots::Roots;

/// Listing the disks touches every mount point, and one of them may hang. So this returns at once, and logs later.
pub fn log_in_background(roots: Roots) {
    thread::spawn(move || {
        tracing::info!(kernel = System::kernel_long_version().ok(), "the node's kernel");
        let Ok(disks) = Disks::new_with_refreshed_list_specifics(DiskRefreshKind::nothing().with_kind()) else {
            return;
        };
        for disk in &disks {
            let mount_point = disk.mount_point().to_string_lossy();
            if roots.split(&mount_point).is_ok() {
                let filesystem = disk.file_system().display();
                tracing::info!(%mount_point, device = %disk.name().display(), %filesystem, kind = %disk.kind(), "a disk");
            }
        }
    });
}
