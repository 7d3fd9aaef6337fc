//! Growing a volume.
//!
//! The space is reserved, then the record is written, and then the new size takes effect. Repeating the call after a
//! crash does what is left.

use std::{io, os::unix::process::CommandExt, process::Command};

use berth_shared::{bytes::Bytes, ids::Uid, proto};

use super::{
    VolumeKey, Volumes,
    directory::DATA,
    image,
    record::{Layout, Record},
    slot::Slot,
};
use crate::{
    device::{Device, probe, topology::Topology},
    error::{Error, Step},
    fs::Dir,
    heartbeat,
};

impl Volumes {
    /// Returns the volume and, if its filesystem was to be grown and is in use, what uses it.
    pub fn expand(
        &self,
        key: &VolumeKey,
        pv_uid: &Uid,
        wanted: Bytes,
        grow_filesystem: bool,
    ) -> Result<(proto::Volume, Option<String>), Error> {
        self.with_slot(key, |slot| {
            let (folder, mut record) = slot.read()?.ok_or(Error::NoVolume)?;
            match &record.pv_uid {
                _ if record.wiping => return Err(Error::Wiping),
                None => return Err(Error::Invalid("the volume is not committed")),
                Some(owner) if owner != pv_uid => return Err(Error::OtherOwner(owner.clone())),
                Some(_) => {}
            }
            let wanted = proto::Layout::from(record.layout).round_up(wanted);
            if wanted > record.size_bytes {
                // This first undoes what an earlier try has reserved.
                slot.publish(&folder, &record).step("check the volume's device")?;
                record = self.grow(slot, &folder, record, wanted)?;
            }

            let device = slot.publish(&folder, &record).step("give the volume its size")?;
            let user = match device.filter(|_| !record.block) {
                Some(_) if grow_filesystem && self.stopping.is_cancelled() => {
                    return Err(Error::Busy("the agent is stopping"));
                }
                Some(device) if grow_filesystem => self.grow_filesystem(&device).step("grow the filesystem")?,
                None if grow_filesystem => {
                    return Err(Error::Invalid("only a Filesystem volume on a device has a filesystem to grow"));
                }
                _ => None,
            };
            Ok((self.report(slot, &record), user))
        })
    }

    fn grow(&self, slot: &Slot, folder: &Dir, record: Record, wanted: Bytes) -> Result<Record, Error> {
        let usage = || slot.usage().step("read the free space");
        let before = usage()?;
        self.check_owner(slot).step("grow the volume")?;
        let extra =
            self.inventory.lock().hold_growth(slot.pool, record.layout.into(), record.size_bytes, wanted, before)?;
        let grown = Record { size_bytes: record.size_bytes + extra, ..record };
        let reserve = || match (grown.layout, folder.child(DATA)?) {
            (Layout::Image, Some(data)) => image::reserve(&image::open(&data)?, grown.size_bytes),
            _ => Ok(()),
        };
        let written = reserve().and_then(|()| grown.write(folder));
        // A failure after the record was replaced has still grown the volume.
        let (now, after) = (slot.read().ok().flatten(), usage().unwrap_or(before));
        let mut inventory = self.inventory.lock();
        inventory.let_go(slot.pool, extra, after);
        now.into_iter().for_each(|(_, now)| inventory.put(&slot.pool.id, slot.id, slot.describe(&now)));
        drop(inventory);
        written.step("grow the volume")?;
        tracing::info!(volume = %slot.id, size = %grown.size_bytes, "grown");
        Ok(grown)
    }

    /// Grows an unmounted ext4. Both programs open the device exclusively, so no mount can overlap with them.
    /// Interrupting them can damage the filesystem, so a stop waits for this call, and its signal does not reach them.
    fn grow_filesystem(&self, device: &Device) -> io::Result<Option<String>> {
        let (dev, node) = (&self.host.dev, self.host.dev.node(&device.name));
        if let Some(user) = probe::user_of(dev, device, &Topology::read(dev)?, &self.host.mounts()?)? {
            return Ok(Some(user));
        }
        match probe::signatures(&node)?.as_slice() {
            // The kubelet has yet to format it.
            [] => return Ok(None),
            [only] if only.kind == "ext4" => {}
            _ => return Err(io::Error::other("only ext4 can grow while it is unmounted")),
        }
        // e2fsck's status 1 says that it has made safe repairs.
        for (program, options, worst) in [("e2fsck", &["-f", "-p"][..], 1), ("resize2fs", &[], 0)] {
            let output = heartbeat::pause(|| Command::new(program).args(options).arg(&node).process_group(0).output())?;
            if output.status.code().is_none_or(|code| code > worst) {
                let words = [output.stderr, output.stdout].concat();
                return Err(io::Error::other(format!(
                    "{program} ({}): {}",
                    output.status,
                    String::from_utf8_lossy(&words).trim()
                )));
            }
        }
        Ok(None)
    }
}
