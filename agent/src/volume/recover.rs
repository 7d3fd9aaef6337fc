//! Reading volumes from their records, and finishing what a crash interrupted.

use berth_shared::{ids::VolumeId, proto, text};

use super::{VolumeKey, Volumes, slot::Slot};
use crate::{
    error::{Error, Step},
    inventory::{Backing, Contents, ReadyPool},
};

/// How much reading a volume may change.
#[derive(Clone, Copy, PartialEq)]
enum Repair {
    Nothing,
    /// What is in the pool. Attaching images takes much longer, so it does not hold up the reading of a pool.
    InPool,
    /// Also its loop device and its link.
    All,
}

impl Volumes {
    /// Reads a volume again, so that a frozen one thaws once it is mended, and one that lacks its link gets it.
    pub fn reread(&self, key: &VolumeKey) -> Result<(), Error> {
        self.with_slot(key, |slot| {
            let stays_unlinked = self.is_idle(slot.id) || self.links.must_stay_away(slot.id);
            match recover(slot, if stays_unlinked { Repair::InPool } else { Repair::All }) {
                Some(volume) => self.inventory.lock().put(&slot.pool.id, slot.id, volume),
                None => self.drop_from_inventory(slot)?,
            }
            Ok(())
        })
    }

    /// Reads all volumes of a pool. If it is `writable`, this also finishes what a crash interrupted there.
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
            // An operation that is under way reports its own result.
            let turn = self.turns.try_take(&pool.id, &id);
            let repair = if writable && turn.is_some() { Repair::InPool } else { Repair::Nothing };
            found.extend(recover(&self.slot(pool, &volumes, &id), repair).map(|volume| (id.clone(), volume)));
        }
        Ok(found)
    }
}

/// A volume that cannot be read or repaired is frozen.
fn recover(slot: &Slot, repair: Repair) -> Option<proto::Volume> {
    try_recover(slot, repair).unwrap_or_else(|error| {
        let problem = if let Error::Frozen(problem) = error { problem } else { text::chain(&error) };
        tracing::debug!(volume = %slot.id, problem, "frozen");
        Some(slot.describe_frozen(problem))
    })
}

fn try_recover(slot: &Slot, repair: Repair) -> Result<Option<proto::Volume>, Error> {
    let Some((folder, record)) = slot.read()? else {
        // In a shared pool, another node's agent may be making it.
        if repair != Repair::Nothing && !slot.pool.is_shared {
            slot.sweep().step("remove an unfinished volume")?;
        }
        return Ok(None);
    };
    // Commit may have died between the record and the path.
    if record.pv_uid.is_some() && !record.wiping {
        match repair {
            Repair::Nothing => Ok(()),
            Repair::InPool => slot.publish_in_pool(&folder, &record),
            Repair::All => slot.publish(&folder, &record).map(drop),
        }
        .step("make the volume's path")?;
    }
    Ok(Some(slot.describe(&record)))
}
