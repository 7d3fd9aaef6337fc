//! The Directory layout. The directory is `staged` until it is committed, `data` while it is in use, and `trash` while
//! it is wiped. Only `data` is ever a PersistentVolume's path.

use std::{ffi::CStr, io};

use berth_shared::{bytes::Bytes, proto::Permissions};
use linux_raw_sys::general::{BTRFS_SUPER_MAGIC, XFS_SUPER_MAGIC};
use parking_lot::Mutex;
use rustix::fs::{Gid, Mode, Statx, Uid, fchmod, fchown, fstatfs};
use tokio::sync::Semaphore;

use crate::fs::{
    Dir,
    remove::make_writable,
    walk::{Visitor, walk},
};

pub const STAGED: &str = "staged";
pub const DATA: &str = "data";
pub const TRASH: &CStr = c"trash";

pub fn stage(folder: &Dir, permissions: Permissions) -> io::Result<()> {
    let dir = folder.ensure_child(STAGED, 0o700)?;
    fchown(&dir, Some(Uid::from_raw(permissions.uid)), Some(Gid::from_raw(permissions.gid)))?;
    fchmod(&dir, Mode::from_raw_mode(permissions.mode))?;
    dir.sync()
}

pub fn publish(folder: &Dir) -> io::Result<()> {
    folder.rename(STAGED, DATA)
}

pub fn withdraw(folder: &Dir) -> io::Result<()> {
    let trash = TRASH.to_string_lossy();
    folder.rename(STAGED, &trash)?;
    match folder.rename(DATA, &trash) {
        // The tenant has made it immutable or read-only.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::EROFS)) => {
            let data = folder.child(DATA)?.ok_or(error)?;
            make_writable(&data, &data.stat()?)?;
            folder.rename(DATA, &trash)
        }
        renamed => renamed,
    }
}

/// What a volume's data takes.
#[derive(Default)]
pub struct Footprint {
    /// As `du` counts.
    pub bytes: Bytes,
    pub inodes: u64,
    /// The space on the disk. It may be too little, never too much: a surplus would hide foreign data.
    pub own_bytes: Bytes,
}

pub fn measure(folder: &Dir, name: &CStr) -> io::Result<Footprint> {
    let shares = matches!(u32::try_from(fstatfs(folder)?.f_type), Ok(XFS_SUPER_MAGIC | BTRFS_SUPER_MAGIC));
    let tally = Tally { shares, sum: Mutex::default() };
    walk(folder, name, &tally, &Semaphore::new(0))?;
    Ok(tally.sum.into_inner())
}

struct Tally {
    /// Whether the filesystem can share or compress extents, which `stat` counts in full.
    shares: bool,
    sum: Mutex<Footprint>,
}

impl Tally {
    fn add(&self, bytes: u64, own_bytes: u64) {
        let mut sum = self.sum.lock();
        *sum = Footprint {
            bytes: sum.bytes + Bytes(bytes),
            inodes: sum.inodes + 1,
            own_bytes: sum.own_bytes + Bytes(own_bytes),
        };
    }
}

impl Visitor for Tally {
    fn enter(&self, _: &Dir, stat: &Statx) -> io::Result<()> {
        self.add(stat.stx_blocks * 512, stat.stx_blocks * 512);
        Ok(())
    }

    fn file(&self, dir: &Dir, name: &CStr) -> io::Result<()> {
        let Some(stat) = dir.stat_entry(name)? else { return Ok(()) };
        let (bytes, links) = (stat.stx_blocks * 512, u64::from(stat.stx_nlink.max(1)));
        let unshared = || dir.open_file(name).ok().flatten().map_or(Ok(0), crate::sys::file::unshared_bytes);
        let own_bytes = if self.shares && bytes > 0 { bytes.min(unshared()?) } else { bytes };
        self.add(bytes / links, own_bytes / links);
        Ok(())
    }

    fn leave(&self, _: &Dir, _: &CStr) -> io::Result<()> {
        Ok(())
    }
}
