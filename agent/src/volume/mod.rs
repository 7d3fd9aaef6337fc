//! Preparing and committing volumes. Everything here blocks, and runs to its end whether or not the caller stays.

pub mod cleanup;
pub mod device;
pub mod directory;
mod expand;
pub mod image;
pub mod import;
pub mod record;
mod recover;
pub mod slot;
mod turns;

use std::sync::Arc;

use berth_shared::{
    ids::{PoolId, Uid, VolumeId},
    proto::{self, Permissions},
};
use parking_lot::Mutex;
use record::{Claim, Record};
use slot::Slot;
use tokio::sync::Notify;

use crate::{
    device::{
        probe,
        records::{Records, volumes_in},
    },
    error::{Error, Step},
    fs::Dir,
    host::Host,
    inventory::{Backing, Inventory, ReadyPool},
    place::{Problem, roots::Roots},
    pool::identity,
    sys::block::Access,
};

/// A volume by its pool and its ID. A claim can briefly have one in each of two pools.
pub type VolumeKey = (PoolId, VolumeId);

pub struct Volumes {
    pub host: Arc<Host>,
    pub roots: Roots,
    pub records: Records,
    /// Likewise for the mounted disks that are imported volumes.
    pub imports: Records,
    pub links: device::Links,
    pub inventory: Mutex<Inventory>,
    /// Calls for a survey.
    pub changed: Notify,
    turns: turns::Turns,
}

impl Volumes {
    pub fn new(
        host: Arc<Host>,
        roots: Roots,
        [records, imports]: [Records; 2],
        links: device::Links,
        inventory: Inventory,
    ) -> Self {
        Self {
            host,
            roots,
            records,
            imports,
            links,
            inventory: Mutex::new(inventory),
            changed: Notify::new(),
            turns: Default::default(),
        }
    }

    pub fn turn<'a>(&'a self, id: &'a VolumeId) -> impl Drop {
        self.turns.take(id)
    }

    /// Reopens a pool by its path and checks its ID, or a device and checks its identity. Returns its volumes' folder.
    pub fn open(&self, pool: &ReadyPool) -> Result<Dir, Error> {
        let unusable = |problem: String| Error::PoolUnusable { path: pool.path.clone(), problem };
        match &pool.backing {
            Backing::Folder(_) if pool.id.is_import() => {
                self.top(pool)?;
                let folder = self.imports.folder(&pool.id).step("open the disk's records")?;
                folder.ok_or_else(|| unusable(import::NO_RECORD.into()))
            }
            Backing::Folder(_) => {
                identity::open_volumes(&self.roots, &pool.path, &pool.id).map_err(|problem| unusable(problem.message))
            }
            Backing::Device(device) => {
                self.host.dev.open(device, Access::Read).map_err(|error| unusable(error.to_string()))?;
                let folder = self.records.folder(&pool.id).step("open the device's records")?;
                folder.ok_or_else(|| unusable("the agent has no record of it".into()))
            }
        }
    }

    /// The verified top of a pool that is a directory.
    pub fn top(&self, pool: &ReadyPool) -> Result<Dir, Error> {
        let unusable = |problem: Problem| Error::PoolUnusable { path: pool.path.clone(), problem: problem.message };
        identity::open(&self.roots, &pool.path, &pool.id).map_err(unusable)
    }

    /// Runs one operation on a volume, in its turn and in its verified pool.
    pub fn with_slot<T>(
        &self,
        (pool, id): &VolumeKey,
        work: impl FnOnce(&Slot) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _turn = self.turns.take(id);
        let pool = self.inventory.lock().ready_pool(pool)?;
        let slot = Slot {
            pool: &pool,
            volumes: &self.open(&pool)?,
            id,
            links: &self.links,
            dev: &self.host.dev,
            roots: &self.roots,
        };
        let result = work(&slot);
        if let Err(Error::Frozen(problem)) = &result {
            let frozen = slot.describe_frozen(problem.clone());
            self.inventory.lock().put(&pool.id, id, frozen);
        }
        result
    }

    /// Shows a record in the inventory.
    pub fn report(&self, slot: &Slot, record: &Record) -> proto::Volume {
        let volume = slot.describe(record);
        self.inventory.lock().put(&slot.pool.id, slot.id, volume.clone());
        volume
    }

    /// Removes what is left of a volume that has no record, and frees its space.
    pub fn forget(&self, slot: &Slot) -> Result<(), Error> {
        slot.sweep().step("remove the volume's folder")?;
        let usage = slot.usage().step("read the free space")?;
        self.inventory.lock().remove(slot.pool, slot.id, usage);
        if let Backing::Device(_) = slot.pool.backing {
            self.changed.notify_one();
        }
        Ok(())
    }

    pub fn prepare(&self, pool: PoolId, wanted: Record, permissions: Permissions) -> Result<proto::Volume, Error> {
        let ready = self.inventory.lock().ready_pool(&pool)?;
        if matches!(ready.backing, Backing::Device(device) if device.free) {
            self.records.ensure_folder(&pool).step("make the device's records")?;
        }
        self.with_slot(&(pool, wanted.id.clone()), |slot| match slot.read()? {
            Some((_, record)) if record.wiping => Err(Error::Wiping),
            Some((_, record)) if (record.layout, record.block) != (wanted.layout, wanted.block) => {
                Err(Error::Invalid("the volume exists already, in another layout or mode"))
            }
            Some((_, record)) if record.size_bytes < wanted.size_bytes => Err(Error::Smaller(record.size_bytes)),
            Some((folder, record)) => {
                // The call that made it may have died before its last flush.
                folder.sync().and_then(|()| slot.volumes.sync()).step("flush the volume")?;
                Ok(self.report(slot, &record))
            }
            None => self.create(slot, wanted.clone(), permissions),
        })
    }

    fn create(&self, slot: &Slot, mut record: Record, permissions: Permissions) -> Result<proto::Volume, Error> {
        if !slot.pool.offered {
            return Err(Error::NotOffered(slot.pool.path.clone()));
        }
        if slot.pool.layout != record.layout.into() {
            return Err(Error::Invalid("layout must be the pool's"));
        }
        let usage = slot.usage().step("read the free space")?;
        record.size_bytes = self.inventory.lock().hold(slot.pool, record.size_bytes, usage)?;
        let created = self.check_vacant(slot).and_then(|()| slot.create(&mut record, permissions));
        // A failure after the record was written still leaves a volume, which must be counted.
        let exists = created.is_ok() || !matches!(slot.read(), Ok(None));
        if !exists {
            slot.sweep().ok();
        }
        let volume = slot.describe(&record);
        let usage = slot.usage().unwrap_or(usage);
        let mut inventory = self.inventory.lock();
        inventory.let_go(slot.pool, record.size_bytes, usage);
        if exists {
            inventory.put(&slot.pool.id, slot.id, volume.clone());
        }
        drop(inventory);
        created.step("create the volume")?;
        tracing::info!(volume = %slot.id, pool = slot.pool.path, size = %record.size_bytes, "prepared");
        Ok(volume)
    }

    /// The last survey may be seconds old, so a device is looked at once more.
    fn check_vacant(&self, slot: &Slot) -> std::io::Result<()> {
        let Backing::Device(device) = &slot.pool.backing else { return Ok(()) };
        if volumes_in(slot.volumes)?.iter().any(|other| other != slot.id) {
            return Err(std::io::Error::other("the device has the record of another volume"));
        }
        probe::check_blank(&self.host.dev, device, &self.records, &self.host.mounts()?)
            .inspect_err(|_| self.changed.notify_one())
    }

    /// An `adoption` is the UID that must be recorded for `pv_uid` to replace it, and the volume's new claim.
    pub fn commit(&self, key: &VolumeKey, pv_uid: Uid, adoption: Option<(Uid, Claim)>) -> Result<proto::Volume, Error> {
        self.with_slot(key, |slot| {
            let Some((folder, mut record)) = slot.read()? else {
                self.forget(slot)?;
                return Err(Error::NoVolume);
            };
            let (previous, claim) = adoption.unzip();
            match record.pv_uid {
                _ if record.wiping => return Err(Error::Wiping),
                Some(ref owner) if *owner == pv_uid => folder.sync().step("flush the record")?,
                Some(owner) if Some(&owner) != previous.as_ref() => return Err(Error::OtherOwner(owner)),
                _ => {
                    (record.pv_uid, record.claim) = (Some(pv_uid), claim.or(record.claim));
                    record.write(&folder).step("write the record")?;
                    tracing::info!(volume = %slot.id, adopted = previous.is_some(), "committed");
                }
            }
            slot.publish(&folder, &record).step("make the volume's path")?;
            Ok(self.report(slot, &record))
        })
    }
}
