//! What follows from the controller's word on devices: making lost records anew, adopting, and enrolling.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::CString,
    io,
};

use berth_shared::{
    bytes::Bytes,
    ids::{PoolId, VolumeId},
};

use crate::{
    device::records::{record_identifiers, volumes_in},
    fs::{Dir, remove::remove},
    pool::{Pool, devices as survey},
    volume::{
        Volumes,
        cleanup::Cleanup,
        record::{Layout, Record},
    },
};

#[derive(Debug, Default)]
pub struct Orders {
    pub survey: survey::Declaration,
    /// The record that each PersistentVolume of this node stands for.
    pub records: Vec<(PoolId, Record)>,
    /// How each LocalStorage wipes.
    pub cleanups: Vec<(String, Cleanup)>,
    pub enrol_tokens: BTreeSet<String>,
    pub idle_volumes: BTreeSet<VolumeId>,
    pub frozen_sizes: BTreeMap<VolumeId, Bytes>,
}

impl Orders {
    /// The records of the devices that exactly one PersistentVolume of this node names, with what it says.
    fn undisputed(&self) -> impl Iterator<Item = (&PoolId, &Record, &survey::Expected)> {
        self.records.iter().filter_map(|(id, record)| {
            let expected = self.survey.expected.get(id).filter(|expected| expected.volumes.len() == 1)?;
            Some((id, record, expected))
        })
    }
}

/// Records the content that an admin has adopted, such as that of a disk which came from another node.
pub fn adopt(volumes: &Volumes, orders: &Orders, pools: &[Pool]) {
    let devices = || pools.iter().filter_map(|pool| pool.device.as_ref()).filter(|device| !device.named_elsewhere);
    for (id, record, expected) in orders.undisputed().filter(|(.., expected)| expected.adopt_token.is_some()) {
        let Some(device) = devices().find(|device| device.id == *id && device.adopt_token == expected.adopt_token)
        else {
            continue;
        };
        let fill = |folder: &Dir| record.write(&folder.ensure_child(record.id.as_str(), 0o700)?);
        let adopted = volumes.records.folder(id).and_then(|folder| match folder {
            Some(folder) => fill(&folder).and_then(|()| folder.sync()),
            None => volumes.records.create_folder(id, &device.identifiers, fill),
        });
        match adopted {
            Ok(()) => volumes.changed.notify_one(),
            Err(error) => tracing::warn!(device = %id, %error, "cannot record the adopted volume"),
        }
    }
}

/// Records the identifiers of the devices that were recorded without them, or that now show more.
pub fn complete_identifiers(volumes: &Volumes, pools: &[Pool]) {
    for device in pools.iter().filter(|pool| pool.problem.is_none()).filter_map(|pool| pool.device.as_ref()) {
        let folder = volumes.records.folder(&device.id);
        let recorded =
            folder.and_then(|folder| folder.map(|folder| record_identifiers(&folder, &device.identifiers)).transpose());
        if let Err(error) = recorded {
            tracing::warn!(device = %device.id, %error, "cannot record the device's identifiers");
        }
    }
}

/// Drops what this node knows of each disk that surely holds only another node's PersistentVolume. It has had a life
/// elsewhere, so an old record must neither wipe it nor hand it on. Its content is then left alone like any other.
pub fn void_records(volumes: &std::sync::Arc<Volumes>, pools: &[Pool]) {
    let devices = pools.iter().filter_map(|pool| pool.device.as_ref());
    for device in devices.filter(|device| device.used_elsewhere && device.named_for.is_empty()) {
        let (device, number) = (device.id.clone(), device.number);
        let void = || -> io::Result<()> {
            let Some(folder) = volumes.records.folder(&device)? else { return Ok(()) };
            volumes.records.set_residue(&device, None)?;
            for id in volumes_in(&folder)? {
                let Some(turn) = volumes.turns.try_take(&device, &id) else { continue };
                if let Some(_locked) = folder.child(id.as_str())?.filter(|own| own.try_lock().unwrap_or(false)) {
                    remove(&folder, &CString::new(id.as_str())?, &Default::default()).and_then(|()| folder.sync())?;
                    tracing::warn!(%device, volume = %id, "dropped the record, since another node has used the device");
                }
                drop(turn);
                let (own, key) = (volumes.clone(), (device.clone(), id));
                volumes.watchdog.run(number, move || own.reread(&key).ok()).ok();
            }
            Ok(())
        };
        void().unwrap_or_else(|error| tracing::warn!(%device, %error, "cannot drop the device's old record"));
    }
}

/// After a reinstall a node has no records. Where exactly one PersistentVolume names a device, it is the truth.
pub fn restore_records(volumes: &Volumes, orders: &Orders) {
    for (id, record, expected) in orders.undisputed().filter(|(.., expected)| expected.bound && !expected.elsewhere) {
        let restore = || -> io::Result<()> {
            if volumes.records.folder(id)?.is_none() {
                volumes.records.create_folder(id, &expected.identifiers, |folder| {
                    record.write(&folder.ensure_child(record.id.as_str(), 0o700)?)
                })?;
                tracing::info!(device = %id, volume = %record.id, "made the record anew from its PersistentVolume");
            }
            Ok(())
        };
        restore().unwrap_or_else(|error| tracing::warn!(device = %id, %error, "cannot make the record anew"));
    }
}

/// Starts the wipe of each device whose token an admin has given, or that needs zeroing after a weaker wipe. Its old
/// content becomes a volume that is being wiped. A token that matches no device lapses, so that it cannot match later.
pub fn enrol(volumes: &Volumes, orders: &Orders, pools: &[Pool]) {
    let mut unmatched: BTreeSet<_> = orders.enrol_tokens.iter().filter(|token| token.len() <= 64).collect();
    for (pool, device) in pools.iter().filter_map(|pool| Some((pool, pool.device.as_ref()?))) {
        let token = device.enrol_token.as_ref().filter(|token| unmatched.remove(token));
        if token.is_none() && !(device.needs_zeroing && pool.offered) {
            continue;
        }
        let Some((_, cleanup)) = orders.cleanups.iter().find(|(storage, _)| *storage == pool.storage) else { continue };
        let record = Record {
            block: true,
            cleanup: Cleanup { by_job: false, ..cleanup.clone() },
            enrolment: true,
            wiping: true,
            ..Record::new(VolumeId::for_enrolment(&device.id), Layout::Device, device.size)
        };
        // The token is spent first. After a crash here the admin gives the next one, and no token works twice.
        let start = || -> io::Result<()> {
            token.map(|token| volumes.records.note_enrolment(device, token)).transpose()?;
            let folder = volumes.records.ensure_folder_of(device)?;
            record.write(&folder.ensure_child(record.id.as_str(), 0o700)?).and_then(|()| folder.sync())
        };
        match start() {
            Ok(()) => {
                tracing::info!(device = device.name, link = pool.path, "enrolled");
                volumes.changed.notify_one();
            }
            Err(error) => tracing::warn!(device = device.name, %error, "cannot enrol the device"),
        }
    }
    if let Err(error) = volumes.records.lapse(unmatched.into_iter()) {
        tracing::warn!(%error, "cannot record the enrolment tokens that match no device");
    }
}
