//! The Image layout's file: `image`, preallocated, in a directory that lives as a Directory volume does.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::MetadataExt,
};

use berth_shared::{bytes::Bytes, crash};
use linux_raw_sys::general::BTRFS_SUPER_MAGIC;
use rustix::{
    fs::{AtFlags, FallocateFlags, IFlags, StatxFlags, fallocate, fstatfs, ioctl_getflags, ioctl_setflags, statx},
    io::Errno,
};

use crate::{fs::Dir, heartbeat};

pub const FILE: &str = "image";

/// Makes the file, and returns the smallest sector size that allows direct I/O on it.
pub fn create(dir: &Dir, size: Bytes) -> io::Result<u32> {
    let file = dir.create_file(FILE)?;
    // Copying on write would need new space for every write.
    if u32::try_from(fstatfs(&file)?.f_type) == Ok(BTRFS_SUPER_MAGIC) {
        ioctl_setflags(&file, ioctl_getflags(&file)? | IFlags::NOCOW)?;
    }
    reserve(&file, size)?;
    file.set_len(size.0)?;
    file.sync_all().and_then(|()| dir.sync())?;
    Ok(statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN)?.stx_dio_offset_align.clamp(512, 4096))
}

pub fn open(dir: &Dir) -> io::Result<File> {
    dir.open_to_write(FILE)?.ok_or_else(|| io::Error::other("its image is gone: restore it from a backup"))
}

/// Allocates from the file's end up to `size`. Where the filesystem allows, its length does not change.
pub fn reserve(mut file: &File, size: Bytes) -> io::Result<()> {
    let length = file.metadata()?.len();
    let Some(more) = size.0.checked_sub(length).filter(|more| *more > 0) else { return Ok(()) };
    // This takes as long as the image is large.
    let reserved = heartbeat::pause(|| match fallocate(file, FallocateFlags::KEEP_SIZE, length, more) {
        Err(Errno::OPNOTSUPP) => {
            file.seek(SeekFrom::End(0))?;
            io::copy(&mut io::repeat(0).take(more), &mut file)?;
            file.sync_data()
        }
        other => other.map_err(Into::into),
    });
    reserved.inspect_err(|_| drop(file.set_len(length))).map(|()| crash::point("reserved an image's space"))
}

/// Gives the file its size. That also frees what a growth that was cut short has reserved beyond it.
pub fn set_size(file: &File, size: Bytes) -> io::Result<()> {
    let (length, allocated) = file.metadata().map(|file| (file.len(), file.blocks() * 512))?;
    if length < size.0 || allocated > length {
        file.set_len(size.0.max(length)).and_then(|()| file.sync_all())?;
        crash::point("set an image's length");
    }
    Ok(())
}

/// Allocates again what a request to zero a range has given away.
pub fn mend(dir: &Dir) -> io::Result<()> {
    // XFS wants free space for the whole range, even where that is allocated.
    const STEP: u32 = 8 << 20;
    let file = open(dir)?;
    let metadata = file.metadata()?;
    if metadata.blocks() * 512 < metadata.len() {
        for offset in (0..metadata.len()).step_by(STEP as usize) {
            fallocate(&file, FallocateFlags::KEEP_SIZE, offset, (metadata.len() - offset).min(STEP.into()))?;
            heartbeat::beat();
        }
    }
    Ok(())
}
