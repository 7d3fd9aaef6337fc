//! What follows from the controller's word on devices: making lost records anew, adopting, enrolling, and keeping links true.

use std::{collections::BTreeSet, ffi::CString, io, path::Path};

use berth_shared::{
    ids::{PoolId, VolumeId},
    proto,
};

use crate::{
    device::{Device, records::volumes_in},
    fs::{Dir, remove::remove},
    pool::{Pool, devices as survey},
    volume::{
        Volumes,
        cleanup::Cleanup,
        image,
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
        if !devices().any(|device| device.id() == *id && device.adopt_token == expected.adopt_token) {
            continue;
        }
        let fill = |folder: &Dir| record.write(&folder.ensure_child(record.id.as_str(), 0o700)?);
        let adopted = volumes.records.folder(id).and_then(|folder| match folder {
            Some(folder) => fill(&folder).and_then(|()| folder.sync()),
            None => volumes.records.create_folder(id, fill),
        });
        match adopted {
            Ok(()) => volumes.changed.notify_one(),
            Err(error) => tracing::warn!(device = %id, %error, "cannot record the adopted volume"),
        }
    }
}

/// Drops what this node knows of each device that only another node's PersistentVolume names. The device has had a life
/// elsewhere, so an old record must neither wipe it nor hand it on. Its content is then left alone like any other.
pub fn void_records(volumes: &Volumes, pools: &[Pool]) {
    let devices = pools.iter().filter_map(|pool| pool.device.as_ref());
    for device in devices.filter(|device| device.named_elsewhere && device.named_for.is_empty()).map(Device::id) {
        let void = || -> io::Result<()> {
            let Some(folder) = volumes.records.folder(&device)? else { return Ok(()) };
            volumes.records.set_residue(&device, false)?;
            for id in volumes_in(&folder)? {
                let turn = volumes.turn(&id);
                if let Some(_locked) = folder.child(id.as_str())?.filter(|own| own.try_lock().unwrap_or(false)) {
                    remove(&folder, &CString::new(id.as_str())?, &Default::default()).and_then(|()| folder.sync())?;
                    tracing::warn!(%device, volume = %id, "dropped the record, since another node has used the device");
                }
                drop(turn);
                volumes.reread(&(device.clone(), id)).ok();
            }
            Ok(())
        };
        void().unwrap_or_else(|error| tracing::warn!(%device, %error, "cannot drop the device's old record"));
    }
}

/// After a reinstall a node has no records. Where exactly one PersistentVolume names a device, it is the truth.
pub fn restore_records(volumes: &Volumes, orders: &Orders) {
    for (id, record, _) in orders.undisputed().filter(|(.., expected)| expected.bound && !expected.elsewhere) {
        let restore = || -> io::Result<()> {
            if volumes.records.folder(id)?.is_none() {
                volumes
                    .records
                    .create_folder(id, |folder| record.write(&folder.ensure_child(record.id.as_str(), 0o700)?))?;
                tracing::info!(device = %id, volume = %record.id, "made the record anew from its PersistentVolume");
            }
            Ok(())
        };
        restore().unwrap_or_else(|error| tracing::warn!(device = %id, %error, "cannot make the record anew"));
    }
}

/// Starts the wipe of each device whose token an admin has given. Its old content becomes a volume that is being wiped.
pub fn enrol(volumes: &Volumes, orders: &Orders, pools: &[Pool]) {
    for (pool, device) in pools.iter().filter_map(|pool| Some((pool, pool.device.as_ref()?))) {
        let Some(token) = device.enrol_token.as_ref().filter(|token| orders.enrol_tokens.contains(*token)) else {
            continue;
        };
        let cleanup =
            orders.cleanups.iter().find(|(storage, _)| *storage == pool.storage).map(|(_, cleanup)| cleanup.clone());
        let record = Record {
            block: true,
            cleanup: Cleanup { by_job: false, ..cleanup.unwrap_or_default() },
            enrolment: true,
            wiping: true,
            ..Record::new(VolumeId::for_enrolment(&device.id()), Layout::Device, device.size)
        };
        // The token is spent first. After a crash here the admin gives the next one, and no token works twice.
        let start = || -> io::Result<()> {
            volumes.records.note_enrolment(&device.id(), token)?;
            let folder = volumes.records.ensure_folder(&device.id())?;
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
}

/// Removes each link that no longer leads to its volume's device, and makes those that are missing.
pub fn mend_links(volumes: &Volumes, pools: &[Pool]) -> io::Result<()> {
    let devices = || pools.iter().filter(|pool| pool.problem.is_none()).filter_map(|pool| pool.device.as_ref());
    let is_true = |id: &VolumeId| {
        let target = volumes.links.target(id);
        let leads_home =
            |device: &Device| target == Some(device.host_path()) && volumes.inventory.lock().has(&device.id(), id);
        devices().any(leads_home)
            || target
                .as_deref()
                .and_then(Path::file_name)
                .is_some_and(|name| image::is_behind(&name.to_string_lossy(), id).unwrap_or(false))
    };
    for id in volumes.links.list()?.into_iter().filter(|id| !is_true(id)) {
        // An operation may have been under way.
        let _turn = volumes.turn(&id);
        if volumes.links.target(&id).is_some() && !is_true(&id) {
            tracing::warn!(volume = %id, "its link no longer leads to its device, and is removed");
            volumes.links.withdraw(&id)?;
        }
    }
    for pool in pools.iter().filter(|pool| pool.problem.is_none()).filter_map(|pool| pool.id.as_ref()) {
        let linked = volumes
            .inventory
            .lock()
            .select(pool, |volume| matches!(volume.layout(), proto::Layout::Device | proto::Layout::Image));
        for (id, _) in linked.into_iter().filter(|(id, _)| volumes.links.target(id).is_none()) {
            // If this fails, the device has changed again, and another survey is due.
            volumes.reread(&(pool.clone(), id)).ok();
        }
    }
    Ok(())
}
