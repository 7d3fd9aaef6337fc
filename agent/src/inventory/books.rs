//! Promising space: the agent is its final judge.

use berth_shared::{
    bytes::Bytes,
    ids::{PoolId, VolumeId},
    proto::{Layout, VolumeState},
};

use super::{Backing, Inventory, ReadyPool, shelf::Shelf};
use crate::{
    error::Error,
    host::mounts::DeviceNumber,
    pool::{
        Pool, owner,
        space::{Ledger, Usage},
    },
};

impl Inventory {
    /// Holds space for a volume that is about to be made, until [`Self::let_go`]. Returns how much: all of a whole disk.
    pub fn hold(&mut self, ready: &ReadyPool, wanted: Bytes, usage: Usage) -> Result<Bytes, Error> {
        self.check_accounts(ready)?;
        self.refresh(ready, usage);
        let pool = self.pools.iter().find(|pool| pool.id.as_ref() == Some(&ready.id));
        let held = self.held(ready);
        let is_whole = ready.layout.is_whole();
        let available =
            pool.filter(|_| !is_whole || held == Bytes::ZERO).map_or(Bytes::ZERO, |pool| self.available(pool)) - held;
        if wanted > available {
            self.publish(None, None);
            return Err(Error::NoSpace { path: ready.path.clone(), available, wanted });
        }
        let granted = if is_whole { available } else { wanted };
        self.shelves.entry(ready.id.clone()).or_default().held += granted;
        Ok(granted)
    }

    /// Likewise for a volume of `size` that is to grow to `wanted`. Returns by how much it does.
    pub fn hold_growth(
        &mut self,
        ready: &ReadyPool,
        layout: Layout,
        size: Bytes,
        wanted: Bytes,
        usage: Usage,
    ) -> Result<Bytes, Error> {
        self.check_accounts(ready)?;
        self.refresh(ready, usage);
        self.publish(None, None);
        let available = match &ready.backing {
            Backing::Folder(place) => {
                self.ledger(place.device).map_or(Bytes::ZERO, |ledger| ledger.available()) - self.held(ready)
            }
            Backing::Device(device) => device.size - size,
        };
        let is_whole = layout.is_whole();
        match wanted - size {
            extra if extra > available && is_whole => Err(Error::DiskTooSmall(size + available)),
            extra if extra > available => Err(Error::NoSpace { path: ready.path.clone(), available, wanted: extra }),
            extra => {
                let granted = if is_whole { available } else { extra };
                self.shelves.entry(ready.id.clone()).or_default().held += granted;
                Ok(granted)
            }
        }
    }

    fn check_accounts(&self, ready: &ReadyPool) -> Result<(), Error> {
        match self.promised_outside_records(ready.disk()) {
            Err(problem) => Err(Error::PoolUnusable { path: ready.path.clone(), problem }),
            Ok(_) => Ok(()),
        }
    }

    /// What a filesystem has promised beyond the sizes in the inventory. If that cannot be known, the cause and the
    /// remedy; it then promises nothing more.
    pub(super) fn promised_outside_records(&self, device: DeviceNumber) -> Result<Bytes, String> {
        for pool in &self.pools {
            let disk = pool.disk.as_ref().filter(|disk| disk.place.device == device);
            if let Some(other) = disk.and_then(|disk| disk.shared_with.as_ref()) {
                return Err(owner::explain(&pool.path, other));
            }
        }
        let unknown = |what: String| format!("its filesystem takes no new volumes, since {what}: mend that first");
        let mut promised = Bytes::ZERO;
        for id in self.shelves_on(device).flat_map(|shelf| &shelf.without_size) {
            let size = self.frozen_sizes.get(id);
            promised += *size.ok_or_else(|| unknown(format!("the record of volume {id} does not show its size")))?;
        }
        for unserved in self.unserved.iter().filter(|unserved| unserved.filesystem == device) {
            let ids = self.pools.iter().filter(|pool| pool.path == unserved.path).filter_map(|pool| pool.id.as_ref());
            let mut shelves = ids.filter_map(|id| self.shelves.get(id));
            let counted = shelves.find(|shelf| shelf.was_read && shelf.device == Some(device));
            promised += match (unserved.promised, counted) {
                (Some(recorded), Some(shelf)) => recorded - shelf.allocated,
                (Some(recorded), None) => recorded,
                (None, Some(_)) => Bytes::ZERO,
                (None, None) => return Err(unknown(format!("the volumes in {} cannot be read", unserved.path))),
            };
        }
        Ok(promised)
    }

    /// What calls under way hold of the space that the pool draws on.
    fn held(&self, ready: &ReadyPool) -> Bytes {
        match &ready.backing {
            Backing::Folder(place) => self.shelves_on(place.device).map(|shelf| shelf.held).sum(),
            Backing::Device(_) => self.shelves.get(&ready.id).map_or(Bytes::ZERO, |shelf| shelf.held),
        }
    }

    pub(super) fn available(&self, pool: &Pool) -> Bytes {
        let is_vacant = |shelf: &Shelf| shelf.volumes.is_empty();
        match (&pool.disk, &pool.device) {
            (Some(disk), _) => {
                // A Dedicated volume owns its filesystem, whatever the pool is declared as now.
                let is_owned = |shelf: &Shelf| {
                    shelf.volumes.first_key_value().is_some_and(|(_, (volume, _))| {
                        pool.layout == Layout::Dedicated || volume.layout() == Layout::Dedicated
                    })
                };
                let ledger =
                    self.ledger(disk.place.device).filter(|_| !self.shelves_on(disk.place.device).any(is_owned));
                let is_known = self.promised_outside_records(disk.place.device).is_ok();
                ledger.filter(|_| is_known).map_or(Bytes::ZERO, |ledger| ledger.available())
            }
            (None, Some(device)) if device.free && self.shelves.get(&device.id).is_none_or(is_vacant) => device.size,
            _ => Bytes::ZERO,
        }
    }

    pub fn let_go(&mut self, pool: &ReadyPool, size: Bytes, usage: Usage) {
        self.refresh(pool, usage);
        if let Some(shelf) = self.shelves.get_mut(&pool.id) {
            shelf.held -= size;
        }
    }

    /// Records what each volume of a filesystem was measured to hold.
    pub fn credit(&mut self, device: DeviceNumber, measured: Vec<(PoolId, VolumeId, Bytes)>, usage: Usage) {
        for (pool, id, used) in measured {
            let Some(shelf) = self.shelves.get_mut(&pool) else { continue };
            let Some((volume, _)) = shelf.take(&id) else { continue };
            let limit = if volume.state() == VolumeState::Committed { volume.size_bytes } else { 0 };
            shelf.put(id, volume, used.min(Bytes(limit)));
        }
        self.set_usage(device, usage);
        let credited = self.shelves_on(device).map(|shelf| shelf.credited).sum();
        // An image that is being made would pass for foreign data.
        let held = self.shelves_on(device).map(|shelf| shelf.held).sum();
        self.measured_foreign.insert(device, usage.used - credited - held);
        self.publish(None, None);
    }

    pub(super) fn refresh(&mut self, pool: &ReadyPool, usage: Usage) {
        if let Backing::Folder(place) = &pool.backing {
            self.set_usage(place.device, usage);
        }
    }

    fn set_usage(&mut self, device: DeviceNumber, usage: Usage) {
        let disks = self.pools.iter_mut().filter_map(|pool| pool.disk.as_mut());
        disks.filter(|disk| disk.place.device == device).for_each(|disk| disk.usage = usage);
    }

    fn shelves_on(&self, device: DeviceNumber) -> impl Iterator<Item = &Shelf> {
        self.shelves.values().filter(move |shelf| shelf.device == Some(device))
    }

    pub(super) fn ledger(&self, device: DeviceNumber) -> Option<Ledger> {
        let disks = self.pools.iter().filter_map(|pool| pool.disk.as_ref()).filter(|disk| disk.place.device == device);
        let (usage, limits) = disks.map(|disk| (disk.usage, disk.limits)).reduce(|a, b| (a.0, a.1.strictest(b.1)))?;
        let outside = self.promised_outside_records(device).unwrap_or_default();
        Some(Ledger {
            usage,
            limits,
            allocated: self.shelves_on(device).map(|shelf| shelf.allocated).sum::<Bytes>() + outside,
            credited: self.shelves_on(device).map(|shelf| shelf.credited).sum(),
            measured_foreign: self.measured_foreign.get(&device).copied().unwrap_or_default(),
        })
    }
}
