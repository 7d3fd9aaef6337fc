//! The loop devices of images.
//!
//! Each image gets a loop device that is made for it and removed after it. Discards are switched off there, since they
//! would give the file's space away, and only removing the device undoes that.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
};

use berth_shared::{bytes::Bytes, crash, ids::VolumeId};
use parking_lot::Mutex;

use crate::{
    device::{Device, IMAGE_LOOPS, image_loop_index, sysfs::backing_file},
    host::Dev,
    sys::{
        block::Access,
        loops::{Control, Loop},
    },
};

pub struct Loops {
    dev: Dev,
    /// The loop devices that have had an image of each volume ID, so that no call looks at them all. Each is checked
    /// before it is used.
    attached: Mutex<BTreeSet<(VolumeId, usize)>>,
}

fn name_of(index: usize) -> String {
    format!("loop{index}")
}

fn existing_indexes() -> io::Result<Vec<usize>> {
    let names = fs::read_dir("/sys/block")?.collect::<io::Result<Vec<_>>>()?;
    Ok(names.iter().filter_map(|entry| image_loop_index(entry.file_name().to_str()?)).collect())
}

/// The ID of the volume whose image a loop device is attached to. It reads no disk.
pub fn volume_behind(name: &str) -> io::Result<Option<VolumeId>> {
    Ok(backing_file(name)?.and_then(|path| path.rsplit('/').nth(2)?.parse().ok()))
}

impl Loops {
    /// Finds the images that an earlier agent has left attached.
    pub fn find(dev: Dev) -> io::Result<Self> {
        let mut attached = BTreeSet::new();
        for index in existing_indexes()? {
            attached.extend(volume_behind(&name_of(index))?.map(|id| (id, index)));
        }
        Ok(Self { dev, attached: attached.into() })
    }

    /// The loop device that the file is attached to.
    pub fn device_of(&self, file: &File, id: &VolumeId) -> io::Result<Option<Device>> {
        let file = file.metadata()?;
        let known: Vec<_> = self.attached.lock().range((id.clone(), 0)..(id.clone(), usize::MAX)).cloned().collect();
        for entry in known {
            let name = name_of(entry.1);
            if volume_behind(&name)?.as_ref() != Some(id) {
                self.attached.lock().remove(&entry);
                continue;
            }
            let device = Device::named(&self.dev, &name)?;
            let backing = self.dev.open(&device, Access::Read)?.loop_backing()?;
            if (backing.filesystem, backing.inode) == (file.dev(), file.ino()) {
                return Ok(Some(device));
            }
        }
        Ok(None)
    }

    /// Gives the file a loop device of its size, unless it has one.
    pub fn attach(&self, file: &File, id: &VolumeId, size: Bytes, sector_bytes: u32) -> io::Result<Device> {
        let device = match self.device_of(file, id)? {
            Some(device) => device,
            None => Device::named(&self.dev, &self.attach_anew(file, id, sector_bytes)?)?,
        };
        crash::point("attached an image");
        if device.size < size {
            Loop::open(&self.dev.node(&device.name), false)?.resize()?;
        }
        // Writing this stops the device's queue for a moment, and waits for all I/O that is under way.
        let limit = format!("/sys/block/{}/queue/discard_max_bytes", device.name);
        if fs::read_to_string(&limit)?.trim() != "0" {
            fs::write(limit, "0")?;
        }
        Ok(device)
    }

    fn attach_anew(&self, file: &File, id: &VolumeId, sector_bytes: u32) -> io::Result<String> {
        let (control, start) = (self.control()?, fastrand::usize(IMAGE_LOOPS));
        // Starting at random makes it unlikely that a name which was just given up is used again.
        for index in (start..IMAGE_LOOPS.end).chain(IMAGE_LOOPS.start..start) {
            let name = name_of(index);
            let attach =
                |()| Loop::open(&self.dev.node(&name), true)?.attach(file, sector_bytes, &format!("berth:{id}"));
            match control.add(index).and_then(attach) {
                Ok(()) => {
                    self.attached.lock().insert((id.clone(), index));
                    return Ok(name);
                }
                // It exists, or another process has taken or removed it in between.
                Err(error)
                    if matches!(
                        error.raw_os_error(),
                        Some(libc::EEXIST | libc::EBUSY | libc::ENOENT | libc::ENXIO)
                    ) => {}
                Err(error) => return Err(error),
            }
        }
        Err(io::Error::other(format!(
            "all {} loop devices for images are taken: use another layout",
            IMAGE_LOOPS.len()
        )))
    }

    /// Detaches the volume's image from the device of this name, which nothing uses. `while_open` runs before the
    /// name can pass to another image.
    pub fn detach(&self, name: &str, id: &VolumeId, while_open: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let Some(index) = image_loop_index(name) else { return Ok(()) };
        let pinned = Loop::open(&self.dev.node(name), false)?;
        if volume_behind(name)?.as_ref() == Some(id) {
            Loop::open(&self.dev.node(name), false)?.detach()?;
        }
        while_open()?;
        drop(pinned);
        crash::point("detached an image");
        if volume_behind(name)?.is_none() {
            self.attached.lock().remove(&(id.clone(), index));
        }
        // One that is still open goes with the next `remove_detached`.
        self.control()?.remove(index).ok();
        Ok(())
    }

    /// Removes the loop devices that images have left, with their settings.
    pub fn remove_detached(&self) -> io::Result<()> {
        for index in existing_indexes()? {
            if backing_file(&name_of(index))?.is_none() {
                self.control()?.remove(index).ok();
            }
            crate::heartbeat::beat();
        }
        Ok(())
    }

    fn control(&self) -> io::Result<Control> {
        Control::open(&self.dev.node("loop-control"))
    }
}
