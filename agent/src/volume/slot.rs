//! One volume's place in a verified pool: reading what is there, and the durable steps that change it.

use std::io;

use berth_shared::{
    ids::VolumeId,
    proto::{self, Permissions, VolumeState},
};

use super::{
    device::Links,
    directory::{self, DATA, STAGED},
    image,
    loops::Loops,
    record::{Layout, Record},
};
use crate::{
    device::Device,
    error::{Error, Step},
    fs::{Dir, TEMPORARY},
    inventory::{Backing, ReadyPool},
    place::roots::Roots,
    pool::{
        identity::{self, VOLUMES},
        space::{Usage, recorded_size},
    },
};

pub struct Slot<'a> {
    pub pool: &'a ReadyPool,
    /// The pool's folder of volumes.
    pub volumes: &'a Dir,
    pub id: &'a VolumeId,
    pub links: &'a Links,
    pub loops: &'a Loops,
    pub roots: &'a Roots,
}

impl Slot<'_> {
    /// The top of a pool that is a directory, verified anew.
    pub fn top(&self) -> io::Result<Dir> {
        identity::open(self.roots, &self.pool.path, &self.pool.id).map_err(|problem| io::Error::other(problem.message))
    }

    pub fn usage(&self) -> io::Result<Usage> {
        if self.pool.id.is_import() { Usage::of(&self.top()?) } else { Usage::of(self.volumes) }
    }

    /// The volume's folder and record. What a crash left before the record, or after it, is no volume.
    pub fn read(&self) -> Result<Option<(Dir, Record)>, Error> {
        let Some(folder) = self.volumes.child(self.id.as_str()).step("open the volume")? else { return Ok(None) };
        match Record::read(&folder, self.id) {
            Ok(Some(record)) if record.pv_uid.is_none() && folder.has(DATA).step("read the volume")? => Err(
                Error::Frozen("it has data, but its record is uncommitted: restore the record from a backup".into()),
            ),
            Ok(Some(record)) => Ok(Some((folder, record))),
            Ok(None) if is_debris(&folder).step("read the volume")? => Ok(None),
            Ok(None) => Err(Error::Frozen("it has files but no record: restore the record from a backup".into())),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(Error::Frozen(error.to_string())),
            Err(error) => Err(error).step("read the volume's record"),
        }
    }

    /// Makes the volume. The record comes last, so a volume that has one is complete.
    pub fn create(&self, record: &mut Record, permissions: Permissions) -> io::Result<()> {
        if self.volumes.has(self.id.as_str())? {
            self.sweep()?;
        }
        let folder = self.volumes.ensure_child(self.id.as_str(), 0o700)?;
        match record.layout {
            Layout::Directory | Layout::Dedicated => {
                record.quota = self.pool.quotas.map(|quotas| quotas.create(&folder, STAGED)).transpose()?;
                directory::stage(&folder, permissions)?;
            }
            Layout::Image => {
                record.sector_bytes = Some(image::create(&folder.ensure_child(STAGED, 0o700)?, record.size_bytes)?)
            }
            Layout::Device => {}
        }
        record.write(&folder)?;
        self.volumes.sync()
    }

    /// The part of `publish` that changes the pool: all of it, but for an image or a device.
    pub fn publish_in_pool(&self, folder: &Dir, record: &Record) -> io::Result<()> {
        if let Backing::Device(_) = self.pool.backing {
            return Ok(());
        }
        // The limit follows the record that names the quota, so that none leaks, and precedes the path.
        record.quota.map(|quota| quota.limit(folder, record.size_bytes)).transpose()?;
        directory::publish(folder)
    }

    /// Makes the volume's path appear. Returns the device that it leads to, if it is one.
    pub fn publish(&self, folder: &Dir, record: &Record) -> io::Result<Option<Device>> {
        self.publish_in_pool(folder, record)?;
        let device = match &self.pool.backing {
            Backing::Device(device) => device.clone(),
            Backing::Folder(_) if record.layout != Layout::Image => return Ok(None),
            Backing::Folder(_) => {
                let no_size = || io::Error::other("its record has no sectorBytes: restore it from a backup");
                let sector_bytes = record.sector_bytes.ok_or_else(no_size)?;
                let file = image::open(&folder.child(DATA)?.ok_or(io::ErrorKind::NotFound)?)?;
                image::set_size(&file, record.size_bytes)?;
                self.loops.attach(&file, self.id, record.size_bytes, sector_bytes)?
            }
        };
        self.links.publish(self.id, &device).map(|()| Some(device))
    }

    /// Makes the volume's path vanish. Returns the loop device of its image, if that is attached.
    pub fn withdraw(&self, folder: &Dir, record: &Record) -> io::Result<Option<Device>> {
        // A volume of this ID in another pool may own the link.
        let unlink = |device: &Device| self.links.withdraw_if(self.id, |target| target == device.host_path()).map(drop);
        if let Backing::Device(device) = &self.pool.backing {
            return unlink(device).map(|()| None);
        }
        self.withdraw_import(folder, record)?;
        directory::withdraw(folder)?;
        let trash = folder.child(directory::TRASH)?.filter(|_| record.layout == Layout::Image);
        let file = trash.map(|trash| trash.open_file(image::FILE)).transpose()?.flatten();
        let attached = file.map(|file| self.loops.device_of(&file, self.id)).transpose()?.flatten();
        attached.iter().try_for_each(unlink).map(|()| attached)
    }

    /// Removes a folder that has no record. It cannot remove data, since what is staged never had a path.
    pub fn sweep(&self) -> io::Result<()> {
        if let Some(folder) = self.volumes.child(self.id.as_str())? {
            folder.remove_temporaries()?;
            folder.child(STAGED)?.map(|staged| staged.remove_file(image::FILE)).transpose()?;
            folder.remove_dir(STAGED)?;
            self.volumes.remove_dir(self.id.as_str())?;
        }
        self.volumes.sync()
    }

    pub fn folder_path(&self) -> String {
        format!("{}/{VOLUMES}/{}", self.pool.path, self.id)
    }

    pub fn describe(&self, record: &Record) -> proto::Volume {
        let (volume, lapsed) = (record.describe(), record.quota.is_some_and(|quota| !quota.is_enforced(self.volumes)));
        let mut volume = self.locate(proto::Volume { size_enforced: volume.size_enforced && !lapsed, ..volume });
        if let Some(path) = record.imported.as_ref().filter(|_| record.layout != Layout::Device) {
            volume.path = format!("{}/{path}", self.pool.path).trim_end_matches('/').into();
        }
        volume
    }

    pub fn describe_frozen(&self, problem: String) -> proto::Volume {
        let folder = self.volumes.child(self.id.as_str()).ok().flatten();
        let size_bytes = folder.as_ref().and_then(recorded_size).map_or(0, |size| size.0);
        let state = VolumeState::Frozen.into();
        self.locate(proto::Volume { id: self.id.to_string(), state, size_bytes, problem, ..Default::default() })
    }

    fn locate(&self, volume: proto::Volume) -> proto::Volume {
        let path = match self.pool.backing {
            Backing::Folder(_) if volume.layout() != proto::Layout::Image => format!("{}/{DATA}", self.folder_path()),
            _ => self.links.path(self.id).display().to_string(),
        };
        proto::Volume { pool_id: self.pool.id.to_string(), path, ..volume }
    }
}

fn is_debris(folder: &Dir) -> io::Result<bool> {
    for entry in folder.entries()? {
        let (name, _) = entry?;
        if name.to_bytes() != STAGED.as_bytes() && !name.to_bytes().starts_with(TEMPORARY.as_bytes()) {
            return Ok(false);
        }
    }
    Ok(true)
}
