//! Other provisioners' volumes, taken over where they are.
//!
//! Such a volume is a device, a directory in a pool, or the top of a mounted disk. The last two are known by a mark,
//! not by their path. A disk has no room for Berth's files, so it is a pool of one volume whose record is in the
//! agent's state, until it is wiped and can become a Dedicated pool.

use std::{io, path::Path};

use berth_shared::{
    crash,
    ids::{PoolId, Uid},
    proto,
};

use super::{
    VolumeKey, Volumes,
    directory::TRASH,
    record::{Layout, Record},
    slot::Slot,
};
use crate::{
    device::records::volumes_in,
    error::{Error, Step},
    fs::{Dir, remove::make_writable},
    inventory::Backing,
    place::{ID_FILE, Problem},
    pool::{
        Pool,
        identity::{VOLUMES, mark_of, set_mark},
    },
};

pub const NO_RECORD: &str = "it is an imported volume, and the agent has lost its record: annotate its \
                             PersistentVolume with storage.berth.dev/import=Wanted";

fn require(holds: bool, otherwise: &str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::NotImportable(otherwise.into())) }
}

fn mark(dir: &Dir, record: &Record) -> Result<(), Error> {
    let other = mark_of(dir).step("read the directory's mark")?.filter(|other| *other != record.id);
    require(other.is_none(), "another volume has that directory")?;
    set_mark(dir, Some(&record.id)).step("mark the directory with an extended attribute")
}

impl Volumes {
    /// A directory in a pool, or a device.
    pub fn import(&self, pool: PoolId, mut record: Record) -> Result<(), Error> {
        // Checking for overlap and recording are one step.
        let _alone = self.turns.take(&pool, None)?;
        self.with_slot(&(pool, record.id.clone()), |slot| {
            if let Some((_, recorded)) = slot.read()? {
                // Under another UID it stays as it is, for an adoption.
                let is_same = recorded.pv_uid == record.pv_uid || recorded.imported == record.imported;
                require(is_same, "the pool has a volume of its name")?;
                self.report(slot, &recorded);
                return Ok(());
            }
            require(slot.pool.offered || slot.pool.cordoned, "no LocalStorage declares its pool")?;
            if let Backing::Device(device) = &slot.pool.backing {
                require(volumes_in(slot.volumes).step("list the volumes")?.is_empty(), "the device has a volume")?;
                (record.layout, record.size_bytes) = (Layout::Device, device.size);
            } else {
                mark(&self.find_directory(slot, record.imported.as_deref().unwrap_or_default())?, &record)?;
            }
            let folder = slot.volumes.ensure_child(slot.id.as_str(), 0o700);
            folder
                .and_then(|folder| record.write(&folder))
                .and_then(|()| slot.volumes.sync())
                .step("write the record")?;
            tracing::info!(volume = %slot.id, "imported");
            self.report(slot, &record);
            Ok(())
        })
    }

    fn find_directory(&self, slot: &Slot, path: &str) -> Result<Dir, Error> {
        require(slot.pool.layout == proto::Layout::Directory, "its pool is not of the layout Directory")?;
        let first = path.split('/').next().unwrap_or_default();
        require(
            !["", VOLUMES, "lost+found"].contains(&first),
            "it is the pool itself, or one of the pool's own folders",
        )?;
        let own = Path::new(&slot.pool.path).join(path);
        let overlaps = |other: &proto::Volume| own.starts_with(&other.path) || Path::new(&other.path).starts_with(&own);
        require(self.inventory.lock().select(&slot.pool.id, overlaps).is_empty(), "it overlaps another volume")?;
        let found = slot.top().and_then(|top| top.child(path)).step("open it with no link or mount on the way")?;
        found.ok_or_else(|| Error::NotImportable(format!("there is no directory {}", own.display())))
    }

    /// A mounted disk, which its PersistentVolume already names by the ID that the mark gives it.
    pub fn import_disk(&self, id: &PoolId, record: Record) -> Result<(), Error> {
        let _turn = self.turns.take(id, Some(&record.id))?;
        let listed = self.inventory.lock().pools().iter().find(|pool| pool.id.as_ref() == Some(id)).cloned();
        let pool =
            listed.filter(|pool| pool.layout == proto::Layout::Dedicated && *id == PoolId::for_import(&record.id));
        let undeclared = "no LocalStorage of the layout Dedicated declares its mount point. If it is a block device, \
                          undo the import and repeat it with --devices";
        let Some(Pool { path, problem, .. }) = pool else { return require(false, undeclared) };
        if let Some(Problem { state: proto::PoolState::Hung, message, .. }) = problem {
            return Err(Error::PoolUnusable { path, problem: message });
        }
        let mounts = self.host.mounts().step("read the host's mounts")?;
        let mount = mounts.covering(path.as_ref()).filter(|mount| mount.point == Path::new(&path));
        let is_system = |top: &Path| {
            mounts.covering(top).zip(mount).is_some_and(|(system, own)| own.source.contains(&system.source))
        };
        require(
            mount.is_some() && !is_system("/".as_ref()) && !is_system(&self.host.kubelet_dir),
            "no disk of its own is mounted there",
        )?;
        let top =
            self.roots.open(&path).map_err(|problem| Error::NotImportable(problem.message))?.ok_or(Error::NoVolume)?;
        let is_marked = mark_of(&top).step("read the disk's mark")?.is_some();
        let has_volumes = || {
            io::Result::Ok(
                top.has(ID_FILE)?
                    && top.child(VOLUMES)?.map(|all| volumes_in(&all)).transpose()?.is_some_and(|ids| !ids.is_empty()),
            )
        };
        require(is_marked || !has_volumes().step("read the disk")?, "the disk is a pool with volumes of Berth's")?;

        let record = Record { layout: Layout::Dedicated, ..record.clone() };
        let write =
            |folder: Dir| record.write(&folder.ensure_child(record.id.as_str(), 0o700)?).and_then(|()| folder.sync());
        self.imports.ensure_folder(id).and_then(write).step("write the record")?;
        mark(&top, &record)?;
        // The survey reads a pool only when it is new.
        self.inventory.lock().put(id, &record.id, proto::Volume { pool_id: id.to_string(), path, ..record.describe() });
        Ok(())
    }

    pub fn disown(&self, key: &VolumeKey, pv_uid: &Uid) -> Result<(), Error> {
        // A disk or device whose import never got so far is not a ready pool either.
        for (records, is_kind) in [(&self.imports, key.0.is_import()), (&self.records, key.0.is_device())] {
            if is_kind && records.folder(&key.0).step("open the records")?.is_none() {
                return Ok(());
            }
        }
        self.with_slot(key, |slot| {
            if let Some((folder, record)) = slot.read()? {
                match &record.pv_uid {
                    _ if record.wiping => return Err(Error::Wiping),
                    Some(owner) if owner != pv_uid => return Err(Error::OtherOwner(owner.clone())),
                    _ if record.imported.is_none() && record.layout != Layout::Device => {
                        return Err(Error::Invalid("the volume was not imported"));
                    }
                    _ => {}
                }
                let unmark = || match slot.imported_directory(&record)? {
                    Some(dir) if mark_of(&dir)?.as_ref() == Some(slot.id) => set_mark(&dir, None),
                    _ => Ok(()),
                };
                unmark().and_then(|()| Record::drop_unwiped(&folder)).step("drop the record")?;
            }
            self.forget(slot)
        })
    }

    /// Unmarks an imported disk if its volume is gone. The caller has seen that no PersistentVolume names it.
    pub fn return_disk(&self, pool: &crate::inventory::ReadyPool) -> Result<(), Error> {
        let Some(folder) = self.imports.folder(&pool.id).step("open the disk's records")? else { return Ok(()) };
        if folder.entries().step("list the disk's records")?.next().is_some() {
            return Ok(());
        }
        set_mark(&self.top(pool)?, None).step("unmark the disk")?;
        self.imports.0.remove_dir(pool.id.as_str()).step("remove the disk's records")?;
        self.changed.notify_one();
        Ok(())
    }
}

impl Slot<'_> {
    fn imported_directory(&self, record: &Record) -> io::Result<Option<Dir>> {
        match record.imported.as_deref().filter(|_| record.layout == Layout::Directory) {
            Some(path) => self.top()?.child(path),
            None => Ok(None),
        }
    }

    /// Moves an imported directory into the volume's folder, where it is wiped like any other.
    pub(super) fn withdraw_import(&self, folder: &Dir, record: &Record) -> io::Result<()> {
        let Some((dir, path)) = self.imported_directory(record)?.zip(record.imported.as_deref().map(Path::new)) else {
            return Ok(());
        };
        if mark_of(&dir)?.as_ref() != Some(self.id) {
            // The kubelet makes a hostPath anew, and another volume may have taken the name.
            let is_harmless =
                mark_of(&dir)?.is_some() || dir.entries()?.next().is_none() || folder.child(TRASH)?.is_some();
            let why = format!("{} is not the directory that was imported: move it away", path.display());
            return if is_harmless { Ok(()) } else { Err(io::Error::other(why)) };
        }
        let parent = dir.parent()?;
        make_writable(&dir, &dir.stat()?)?;
        rustix::fs::renameat(&parent, path.file_name().unwrap_or_default(), folder, TRASH)?;
        crash::point("withdrew an imported directory");
        parent.sync().and_then(|()| folder.sync())
    }
}
