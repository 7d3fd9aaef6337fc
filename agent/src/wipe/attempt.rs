//! One attempt at a wipe: its checks, the work, and recording that it is complete. All of it blocks.

use std::{io, time::Duration};

use super::{
    Wipes,
    progress::{Checkpoint, Meter},
    wiper::gently,
};
use crate::{
    device::{
        Device,
        probe::{Content, occupied_relative},
        topology::Topology,
    },
    error::{Error, Step},
    fs::Dir,
    host::mounts::DeviceNumber,
    inventory::Backing,
    pool::identity::VOLUMES,
    volume::{VolumeKey, record::Record, slot::Slot},
};

/// What stands between a wipe and its end.
pub enum Next {
    Nothing,
    Wait(String),
    /// A Job must do it.
    Job(Record, Checkpoint),
    /// A Job has done it, in this time.
    JobDone(Record, Duration),
    Work(Work),
}

/// A volume that nothing uses, with its lock held.
pub struct Work {
    pub record: Record,
    /// The filesystem or device that the wipe works on.
    pub on: DeviceNumber,
    folder: Dir,
    folder_path: String,
    pub device: Option<Device>,
    /// The top and the path of a mounted disk that is itself the volume.
    disk: Option<(Dir, String)>,
}

fn in_use(user: &str) -> Next {
    Next::Wait(format!("the volume is still in use by {user}: stop what uses it"))
}

impl Wipes {
    /// Withdraws the volume's path, and checks all that must hold before its data is touched.
    pub(super) fn check(&self, key: &VolumeKey) -> Result<Next, Error> {
        self.volumes.with_slot(key, |slot| {
            let (folder, mut record) = match slot.read()? {
                Some((folder, record)) if record.wiping => (folder, record),
                Some(_) => return Ok(self.end(key)),
                None => return self.volumes.forget(slot).map(|()| self.end(key)),
            };
            if let Some(cleanup) = self.unrecorded.lock().get(key) {
                record.cleanup = cleanup.clone();
            }
            if let Some(attached) = slot.withdraw(&folder, &record).step("withdraw the volume's path")? {
                match self.wiper.user_of(&attached, true).step("find what uses the image")? {
                    Some(user) => return Ok(in_use(&user)),
                    None => slot.loops.detach(&attached.name, slot.id, || Ok(())).step("detach the image")?,
                }
            }
            let mut disk = None;
            let device = match &slot.pool.backing {
                Backing::Folder(place) if slot.pool.id.is_import() => {
                    let user = self.wiper.host.user_of_disk(slot.pool.path.as_ref(), place);
                    if let Some(user) = user.step("read the host's mounts")? {
                        return Ok(in_use(&user));
                    }
                    disk = Some(slot.top().step("open the disk")?);
                    None
                }
                Backing::Folder(place) => {
                    let place = place.join(VOLUMES).join(slot.id.as_str());
                    let user =
                        self.wiper.host.user_of(slot.folder_path().as_ref(), &place).step("read the host's mounts")?;
                    if let Some(user) = user {
                        return Ok(in_use(&user));
                    }
                    None
                }
                Backing::Device(_) if !record.may_hold_data() => {
                    return self.complete(key, slot, &folder, &record).map(|()| Next::Nothing);
                }
                Backing::Device(device) => match self.check_device(key, slot, &folder, &record, device)? {
                    Some(next) => return Ok(next),
                    None => Some(device.clone()),
                },
            };
            Ok(match folder.try_lock().step("lock the volume")? {
                true => Next::Work(Work {
                    record,
                    on: slot.pool.disk(),
                    folder,
                    folder_path: slot.folder_path(),
                    device,
                    disk: disk.map(|top| (top, slot.pool.path.clone())),
                }),
                false => in_use("a process that holds its lock"),
            })
        })
    }

    fn check_device(
        &self,
        key: &VolumeKey,
        slot: &Slot,
        folder: &Dir,
        record: &Record,
        device: &Device,
    ) -> Result<Option<Next>, Error> {
        if !self.volumes.inventory.lock().is_configured() {
            return Ok(Some(Next::Wait("the controller has not yet said which devices are in use".into())));
        }
        if let Some(other) = device.named_for.iter().find(|named| *named != slot.id) {
            return Ok(Some(Next::Wait(format!(
                "PersistentVolume {other} names the device too: delete it if it is stale"
            ))));
        }
        if device.named_elsewhere {
            return Ok(Some(Next::Wait(
                "a PersistentVolume of another node names the device: see to that one first".into(),
            )));
        }
        if record.enrolment {
            let dev = &self.wiper.host.dev;
            let relative = Topology::read(dev)
                .and_then(|topology| occupied_relative(dev, device, &topology, &self.volumes.records));
            if let Some(volume) = relative.step("find what uses the device")? {
                return Ok(Some(in_use(&volume)));
            }
        }
        let checkpoint = Checkpoint::load(folder, &record.cleanup.method, device.size.0);
        if let Some(seconds) = checkpoint.done_in_seconds
            && folder.try_lock().step("lock the volume")?
        {
            self.complete(key, slot, folder, record)?;
            return Ok(Some(Next::JobDone(record.clone(), Duration::try_from_secs_f64(seconds).unwrap_or_default())));
        }
        // An exclusive open would get in the way of a Job's own.
        Ok(match self.wiper.user_of(device, !record.cleanup.by_job).step("find what uses the device")? {
            Some(user) => Some(in_use(&user)),
            None => record.cleanup.by_job.then(|| Next::Job(record.clone(), checkpoint)),
        })
    }

    /// The volume's turn is free meanwhile: its record says "wiping", so every other call refuses or joins.
    pub(super) fn work(
        &self,
        key: &VolumeKey,
        Work { record, on, folder, folder_path, device, disk }: Work,
        meter: &Meter,
    ) -> Result<(), Error> {
        let wipe = || -> io::Result<Dir> {
            match (&device, &disk) {
                (Some(device), _) => self.wiper.device(folder, device, &record, meter),
                (_, Some((top, path))) => self.wiper.disk(folder, top, path.as_ref(), &record, meter),
                _ => self.wiper.directory(folder, folder_path.as_ref(), &record, meter),
            }
        };
        let folder = gently(wipe).step("wipe the volume")?;
        let complete = || self.volumes.with_slot(key, |slot| self.complete(key, slot, &folder, &record));
        self.volumes.watchdog.watch(on).run(complete)
    }

    fn complete(&self, key: &VolumeKey, slot: &Slot, folder: &Dir, record: &Record) -> Result<(), Error> {
        if let Backing::Device(device) = &slot.pool.backing
            && record.may_hold_data()
        {
            // With no fingerprint, what is left counts as someone's data once the LocalStorage promises zeroes.
            let fingerprint = || Content::read(&self.wiper.host.dev.node(&device.name)).map(|left| left.fingerprint);
            let residue =
                (!record.cleanup.method.zeroes()).then(|| fingerprint().map_or(String::new(), |n| n.to_string()));
            self.volumes.records.set_residue(&slot.pool.id, residue.as_deref()).step("record the wipe's method")?;
        }
        Record::remove(folder).step("remove the record")?;
        self.volumes.forget(slot)?;
        self.end(key);
        Ok(())
    }

    fn end(&self, key: &VolumeKey) -> Next {
        self.tasks.lock().remove(key);
        self.unrecorded.lock().remove(key);
        Next::Nothing
    }
}
