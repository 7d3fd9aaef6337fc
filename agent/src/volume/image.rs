//! The Image layout: a preallocated file, `image`, in a directory that lives as a Directory volume does, and a loop
//! device on it.
//!
//! Each image gets a loop device that is made for it and removed after it. Discards are switched off there, since they
//! would give the file's space away, and only removing the device undoes that.

use std::{
    fs::{self, File},
    io::{self, Read},
    ops::Range,
    os::unix::fs::MetadataExt,
};

use berth_shared::{bytes::Bytes, crash, ids::VolumeId};
use linux_raw_sys::general::BTRFS_SUPER_MAGIC;
use rustix::{
    fs::{AtFlags, FallocateFlags, IFlags, StatxFlags, fallocate, fstatfs, ioctl_getflags, ioctl_setflags, statx},
    io::Errno,
};

use crate::{
    device::{Device, IMAGE_LABEL, topology::attribute},
    fs::Dir,
    host::Dev,
    sys::{
        block::Access,
        loops::{Control, Loop},
    },
};

pub const FILE: &str = "image";
/// Clear of the devices that others get, and valid however many partitions the loop module allows.
const INDEXES: Range<usize> = 2048..4096;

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
    let reserved = match fallocate(file, FallocateFlags::KEEP_SIZE, length, more) {
        Err(Errno::OPNOTSUPP) => io::Seek::seek(&mut file, io::SeekFrom::End(0))
            .and_then(|_| io::copy(&mut io::repeat(0).take(more), &mut file).map(drop)),
        other => other.map_err(Into::into),
    };
    reserved.inspect_err(|_| drop(file.set_len(length))).map(|()| crash::point("reserved an image's space"))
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
        }
    }
    Ok(())
}

fn own_indexes() -> io::Result<Vec<usize>> {
    let names = fs::read_dir("/sys/block")?.collect::<io::Result<Vec<_>>>()?;
    let index = |entry: &fs::DirEntry| entry.file_name().to_str()?.strip_prefix("loop")?.parse().ok();
    Ok(names.iter().filter_map(index).filter(|index| INDEXES.contains(index)).collect())
}

/// Whether the loop device of this name is attached to an image of this volume. It reads no disk.
pub fn is_behind(name: &str, id: &VolumeId) -> io::Result<bool> {
    match attribute(name, "loop/backing_file") {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV)) => Ok(false),
        // Taking any other failure for a no could attach an image twice.
        path => Ok(path?.split('/').any(|part| part == id.as_str())),
    }
}

/// The loop device that the file is attached to.
pub fn attached(dev: &Dev, file: &File, id: &VolumeId) -> io::Result<Option<Device>> {
    let file = file.metadata()?;
    for name in own_indexes()?.into_iter().map(|index| format!("loop{index}")) {
        if !is_behind(&name, id)? {
            continue;
        }
        let device = Device::named(dev, &name)?;
        let backing = dev.open(&device, Access::Read)?.loop_backing()?;
        if (backing.filesystem, backing.inode) == (file.dev(), file.ino()) {
            return Ok(Some(device));
        }
    }
    Ok(None)
}

/// Gives the file its size and a loop device of that size, unless it has them.
pub fn attach(dev: &Dev, file: &File, id: &VolumeId, size: Bytes, sector_bytes: u32) -> io::Result<Device> {
    // Setting the length also frees what a growth that was cut short has reserved beyond it.
    let (length, allocated) = file.metadata().map(|file| (file.len(), file.blocks() * 512))?;
    if length < size.0 || allocated > length {
        file.set_len(size.0.max(length)).and_then(|()| file.sync_all())?;
        crash::point("set an image's length");
    }
    let device = match attached(dev, file, id)? {
        Some(device) => device,
        None => Device::named(dev, &attach_anew(dev, file, id, sector_bytes)?)?,
    };
    crash::point("attached an image");
    if device.size < size {
        Loop::open(&dev.node(&device.name), false)?.resize()?;
    }
    fs::write(format!("/sys/block/{}/queue/discard_max_bytes", device.name), "0")?;
    Ok(device)
}

fn attach_anew(dev: &Dev, file: &File, id: &VolumeId, sector_bytes: u32) -> io::Result<String> {
    let (control, start) = (Control::open(&dev.node("loop-control"))?, fastrand::usize(INDEXES));
    // Starting at random makes it unlikely that a name which was just given up is used again.
    for index in (start..INDEXES.end).chain(INDEXES.start..start) {
        let name = format!("loop{index}");
        let attach = |()| Loop::open(&dev.node(&name), true)?.attach(file, sector_bytes, &format!("{IMAGE_LABEL}{id}"));
        match control.add(index).and_then(attach) {
            Ok(()) => return Ok(name),
            // It exists, or another process has taken or removed it in between.
            Err(error)
                if matches!(error.raw_os_error(), Some(libc::EEXIST | libc::EBUSY | libc::ENOENT | libc::ENXIO)) => {}
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::other(format!("all {} loop devices for images are taken: use another layout", INDEXES.len())))
}

/// The caller has removed the volume's link, and has seen that nothing uses the device.
pub fn detach(dev: &Dev, device: &Device) -> io::Result<()> {
    Loop::open(&dev.node(&device.name), false)?.detach()?;
    crash::point("detached an image");
    remove_idle(dev)
}

/// Removes the loop devices that images have left, with their settings. One that is still open goes the next time.
pub fn remove_idle(dev: &Dev) -> io::Result<()> {
    for index in own_indexes()? {
        if attribute(&format!("loop{index}"), "loop/backing_file").is_err() {
            Control::open(&dev.node("loop-control"))?.remove(index).ok();
        }
    }
    Ok(())
}
