//! Preparing and committing volumes. Everything here blocks, and runs to its end whether or not the caller stays.

pub mod cleanup;
pub mod device;
pub mod directory;
mod expand;
pub mod image;
pub mod import;
pub mod loops;
pub mod record;
mod recover;
pub mod slot;
pub mod turns;

use std::{collections::BTreeSet, io, sync::Arc};

use berth_shared::{
    ids::{PoolId, Uid, VolumeId},
    proto::{self, Permissions},
};
use parking_lot::Mutex;
use record::{Claim, Record};
use slot::Slot;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::{
    device::{
        probe,
        records::{Records, volumes_in},
    },
    error::{Error, Step},
    fs::Dir,
    heartbeat,
    host::Host,
    inventory::{Backing, Inventory, ReadyPool},
    place::{Problem, roots::Roots},
    pool::{identity, owner},
    sys::block::Access,
    watchdog::Watchdog,
};

/// A volume by its pool and its ID. A claim can briefly have one in each of two pools.
pub type VolumeKey = (PoolId, VolumeId);

pub struct Volumes {
    pub node: String,
    pub host: Arc<Host>,
    pub roots: Roots,
    pub records: Records,
    /// Likewise for the mounted disks that are imported volumes.
    pub imports: Records,
    pub links: device::Links,
    pub loops: loops::Loops,
    pub inventory: Mutex<Inventory>,
    /// The volumes that the controller says no pod is about to use.
    pub idle: Mutex<BTreeSet<VolumeId>>,
    pub watchdog: Arc<Watchdog>,
    /// Calls for a survey.
    pub changed: Arc<Notify>,
    /// Cancelled once the agent is told to stop. It then begins nothing that it would have to wait for.
    pub stopping: CancellationToken,
    pub turns: turns::Turns,
}

impl Volumes {
    pub fn new(
        node: String,
        host: Arc<Host>,
        roots: Roots,
        [records, imports]: [Records; 2],
        links: device::Links,
    ) -> io::Result<Self> {
        let changed = Arc::new(Notify::new());
        Ok(Self {
            inventory: Mutex::new(Inventory::new(node.clone(), links.folder.display().to_string())),
            loops: loops::Loops::find(host.dev.clone())?,
            idle: Mutex::default(),
            watchdog: Watchdog::new(changed.clone()),
            stopping: CancellationToken::new(),
            turns: Default::default(),
            node,
            host,
            roots,
            records,
            imports,
            links,
            changed,
        })
    }

    pub fn is_idle(&self, id: &VolumeId) -> bool {
        self.idle.lock().contains(id)
    }

    fn slot<'a>(&'a self, pool: &'a ReadyPool, volumes: &'a Dir, id: &'a VolumeId) -> Slot<'a> {
        Slot { pool, volumes, id, links: &self.links, loops: &self.loops, roots: &self.roots }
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
        let _turn = self.turns.take(pool, Some(id))?;
        let pool = self.inventory.lock().ready_pool(pool)?;
        let volumes = self.open(&pool)?;
        // A call that has waited out a hang may no longer be wanted: its caller was told that it failed.
        volumes.wait_until_thawed();
        if heartbeat::is_abandoned() {
            return Err(Error::Busy("the call was given up before it could begin"));
        }
        let slot = self.slot(&pool, &volumes, id);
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
        self.drop_from_inventory(slot)
    }

    fn drop_from_inventory(&self, slot: &Slot) -> Result<(), Error> {
        let usage = slot.usage().step("read the free space")?;
        self.inventory.lock().remove(slot.pool, slot.id, usage);
        if let Backing::Device(_) = slot.pool.backing {
            self.changed.notify_one();
        }
        Ok(())
    }

    pub fn prepare(&self, pool: PoolId, wanted: Record, permissions: Permissions) -> Result<proto::Volume, Error> {
        let ready = self.inventory.lock().ready_pool(&pool)?;
        if let Backing::Device(device) = &ready.backing
            && device.free
        {
            self.records.ensure_folder_of(device).step("make the device's records")?;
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
        let created = self
            .check_vacant(slot)
            .and_then(|()| slot.create(&mut record, permissions))
            .and_then(|()| self.undo_unless_owner(slot));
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

    /// Fails if another node has taken over the pool since the last survey.
    fn check_owner(&self, slot: &Slot) -> io::Result<()> {
        if matches!(slot.pool.backing, Backing::Device(_)) || slot.pool.id.is_import() {
            return Ok(());
        }
        let top = slot.volumes.parent()?;
        if !owner::is_recorded(&top)? {
            self.changed.notify_one();
            return Err(io::Error::other("the pool names no node yet: if this lasts, free some space on its disk"));
        }
        let Some(other) = owner::other_than(&top, &self.node)? else { return Ok(()) };
        self.changed.notify_one();
        Err(io::Error::other(owner::explain(&slot.pool.path, &other)))
    }

    /// A node that takes over a pool writes its name and then reads the records. This one writes the record and then
    /// reads the name, so one of the two sees the other.
    fn undo_unless_owner(&self, slot: &Slot) -> io::Result<()> {
        let Err(error) = self.check_owner(slot) else { return Ok(()) };
        slot.volumes.child(slot.id.as_str())?.as_ref().map(Record::drop_unwiped).transpose()?;
        Err(error)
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
            // It has a PersistentVolume now, whatever the last declaration said.
            self.idle.lock().remove(slot.id);
            slot.publish(&folder, &record).step("make the volume's path")?;
            Ok(self.report(slot, &record))
        })
    }
}
