//! One attempt at a wipe: its checks, the work, and recording that it is complete. All of it blocks.

use std::time::Duration;

use super::wipes::Wipes;
use crate::{
    backend::{self, WipeCheck},
    error::{Context, Error},
    fs::Dir,
    ops::common::{remove_remains, span, with_volume},
    pool::ready::ReadyPool,
    volume::{handle::VolumeHandle, node_storage::VolumeKey, record::Record},
    wipe::{
        WipeContext,
        priority::at_low_io_priority,
        progress::{Checkpoint, Progress},
    },
};

/// What a wipe's task must do next.
pub enum NextStep {
    /// The volume is gone, or is not to be wiped.
    End,
    Wait(String),
    WaitForJob(Record, Checkpoint),
    /// A Job has done the wipe, in this time, and the volume is gone.
    EndAfterJob(Record, Duration),
    Wipe(Box<CheckedVolume>),
}

/// A withdrawn volume that nothing uses.
pub struct CheckedVolume {
    pub record: Record,
    pub pool: ReadyPool,
    volumes_dir: Dir,
    /// Its file lock is held.
    folder: Dir,
}

/// Withdraws the volume's path, and checks all that must hold before its data is touched.
pub fn check(wipes: &Wipes, key: &VolumeKey) -> Result<NextStep, Error> {
    with_volume(&wipes.storage, key, |volume| {
        let Some((folder, mut record)) = volume.read()? else {
            remove_remains(volume)?;
            wipes.remove_task(key);
            return Ok(NextStep::End);
        };
        if !record.wiping {
            wipes.remove_task(key);
            return Ok(NextStep::End);
        }
        if let Some(cleanup) = wipes.unrecorded_cleanup(key) {
            record.cleanup = cleanup;
        }
        let backend = backend::of(&record);
        backend.withdraw(volume, &folder, &record).context("withdraw the volume's path")?;
        let mut check = backend.check_before_wipe(volume, &folder, &record)?;
        if matches!(check, WipeCheck::Ready) && !folder.try_lock().context("lock the volume")? {
            check = WipeCheck::in_use_by("a process that holds its lock");
        }
        match check {
            WipeCheck::Wait(reason) => Ok(NextStep::Wait(reason)),
            WipeCheck::LeftToJob(checkpoint) => Ok(NextStep::WaitForJob(record, checkpoint)),
            WipeCheck::NothingToWipe => {
                complete(wipes, key, volume, &folder, &record)?;
                Ok(NextStep::End)
            }
            WipeCheck::DoneByJob(duration) => {
                complete(wipes, key, volume, &folder, &record)?;
                Ok(NextStep::EndAfterJob(record, duration))
            }
            WipeCheck::Ready => {
                let volumes_dir = volume.volumes_dir.try_clone().context("open the volume")?;
                Ok(NextStep::Wipe(Box::new(CheckedVolume { record, pool: volume.pool.clone(), volumes_dir, folder })))
            }
        }
    })
}

/// Destroys the volume's data, and then its record.
///
/// The volume's lock in `VolumeLocks` is free meanwhile. Its record says "wiping", so every other call refuses or joins.
pub fn wipe(wipes: &Wipes, key: &VolumeKey, checked: CheckedVolume, progress: &Progress) -> Result<(), Error> {
    let storage = &*wipes.storage;
    let CheckedVolume { record, pool, volumes_dir, folder } = checked;
    let volume = VolumeHandle { storage, pool: &pool, volumes_dir: &volumes_dir, id: &record.id };
    let context = WipeContext { record: &record, scripts: &wipes.scripts, progress };
    let destroy_data = || span(key).in_scope(|| backend::of(&record).wipe(&volume, folder, &context));
    let folder = at_low_io_priority(destroy_data).context("wipe the volume")?;

    let remove_record = || with_volume(storage, key, |volume| complete(wipes, key, volume, &folder, &record));
    storage.watchdog.register(pool.disk()).run(remove_record)
}

fn complete(wipes: &Wipes, key: &VolumeKey, volume: &VolumeHandle, folder: &Dir, record: &Record) -> Result<(), Error> {
    backend::of(record).after_wipe(volume, record).context("record the wipe's method")?;
    Record::remove_after_wipe(folder).context("remove the record")?;
    remove_remains(volume)?;
    wipes.remove_task(key);
    Ok(())
}
