//! Reading volumes from their records, and finishing what a crash interrupted.

use berth_shared::{ids::VolumeId, proto, text};

use super::{VolumeKey, Volumes, slot::Slot};
use crate::{
    error::{Error, Step},
    inventory::{Backing, Contents, ReadyPool},
};

impl Volumes {
    /// Reads a volume again, so that a frozen one thaws once it is mended.
    pub fn reread(&self, key: &VolumeKey) -> Result<(), Error> {
        self.with_slot(key, |slot| {
            let Some(volume) = recover(slot, true)? else { return self.forget(slot) };
            self.inventory.lock().put(&slot.pool.id, slot.id, volume);
            Ok(())
        })
    }

    /// Reads all volumes of a pool. If it is `writable`, this also finishes what a crash interrupted.
    pub fn read_all(&self, pool: &ReadyPool, writable: bool) -> Result<Contents, Error> {
        if matches!(pool.backing, Backing::Device(_))
            && self.records.folder(&pool.id).step("list the volumes")?.is_none()
        {
            return Ok(Vec::new());
        }
        let volumes = self.open(pool)?;
        let mut found = Vec::new();
        for entry in volumes.entries().step("list the volumes")? {
            let (name, _) = entry.step("list the volumes")?;
            let Ok(id) = name.to_string_lossy().parse::<VolumeId>() else { continue };
            let _turn = self.turns.take(&id);
            let slot =
                Slot { pool, volumes: &volumes, id: &id, links: &self.links, dev: &self.host.dev, roots: &self.roots };
            let volume = recover(&slot, writable).unwrap_or_else(|error| {
                let problem = if let Error::Frozen(problem) = error { problem } else { text::chain(&error) };
                tracing::warn!(volume = %id, problem, "frozen");
                Some(slot.describe_frozen(problem))
            });
            found.extend(volume.map(|volume| (id.clone(), volume)));
        }
        Ok(found)
    }
}

fn recover(slot: &Slot, writable: bool) -> Result<Option<proto::Volume>, Error> {
    let Some((folder, record)) = slot.read()? else {
        if writable {
            slot.sweep().step("remove an unfinished volume")?;
        }
        return Ok(None);
    };
    // Commit may have died between the record and the path.
    if writable && record.pv_uid.is_some() && !record.wiping {
        slot.publish(&folder, &record).step("make the volume's path")?;
    }
    Ok(Some(slot.describe(&record)))
}
