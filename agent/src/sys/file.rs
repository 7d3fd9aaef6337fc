//! Files and directories.

use std::{io, os::fd::AsFd};

use linux_raw_sys::ioctl::{BTRFS_IOC_SUBVOL_SETFLAGS, FS_IOC_FIEMAP};
use rustix::ioctl::{Setter, Updater, ioctl};

/// Makes a btrfs subvolume writable.
pub fn clear_subvolume_flags(subvolume: impl AsFd) -> io::Result<()> {
    // SAFETY: this ioctl reads one u64 of flags.
    Ok(unsafe { ioctl(subvolume, Setter::<BTRFS_IOC_SUBVOL_SETFLAGS, u64>::new(0)) }?)
}

/// `struct fiemap_extent`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Extent {
    logical: u64,
    physical: u64,
    length: u64,
    reserved64: [u64; 2],
    flags: u32,
    reserved: [u32; 3],
}

/// `struct fiemap`, with room for its extents.
#[repr(C)]
#[derive(Default)]
struct ExtentMap {
    start: u64,
    length: u64,
    flags: u32,
    mapped: u32,
    capacity: u32,
    reserved: u32,
    extents: [Extent; 32],
}

/// The bytes of a file that are neither shared with another nor compressed.
pub fn unshared_bytes(file: impl AsFd) -> io::Result<u64> {
    const LAST: u32 = 0x1;
    const ENCODED_OR_SHARED: u32 = 0x8 | 0x2000;
    let (mut start, mut bytes) = (0, 0);
    loop {
        let mut map = ExtentMap { start, length: u64::MAX - start, capacity: 32, ..Default::default() };
        // SAFETY: the kernel writes the header and at most `capacity` extents, which `map` has room for.
        unsafe { ioctl(&file, Updater::<FS_IOC_FIEMAP, ExtentMap>::new(&mut map)) }?;
        crate::heartbeat::beat();
        let extents = || map.extents.iter().take(map.mapped as usize);
        bytes +=
            extents().filter(|extent| extent.flags & ENCODED_OR_SHARED == 0).map(|extent| extent.length).sum::<u64>();
        match extents().next_back() {
            Some(last) if last.flags & LAST == 0 && last.logical + last.length > start => {
                start = last.logical + last.length
            }
            _ => return Ok(bytes),
        }
    }
}
