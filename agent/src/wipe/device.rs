//! Wiping a block device.

use std::io;

use super::{
    context::WipeContext,
    method::{self, DeviceWipe},
    progress::Checkpoint,
};
use crate::{
    device::{attached::AttachedDevice, sysfs::sectors_changed, topology::Topology},
    fs::Dir,
    host::DevDir,
    sys::block::Access,
};

/// The variable that tells a cleanup script which device to wipe.
const SCRIPT_VARIABLE: &str = "LOCAL_PV_BLKDEVICE";

/// Wipes a device that nothing uses. It takes and returns the volume's locked folder.
pub fn wipe_device(folder: Dir, dev: &DevDir, device: &AttachedDevice, wipe: &WipeContext) -> io::Result<Dir> {
    let node = dev.node(&device.name);
    // A script may need the device to itself, so this open is not exclusive. It keeps the name from passing to another.
    let _kept_open = device.open(dev, Access::Read)?;
    let activity = || sectors_changed(&device.name).map_or(0, |sectors| sectors.iter().sum());
    let folder = wipe.run_script(folder, SCRIPT_VARIABLE, &node, &activity)?;

    let block = device.open(dev, Access::Write)?;
    for (_, partition) in Topology::read(dev)?.partitions(device.number) {
        let Some(number) = partition.partition_number else { continue };
        block
            .drop_partition(number)
            .map_err(|error| io::Error::other(format!("cannot drop the partition {}: {error}", partition.name)))?;
    }
    let size = block.size()?;
    let method = &wipe.record.cleanup.method;
    let checkpoint = Checkpoint::load(&folder, method, size);
    tracing::info!(
        device = device.name,
        identity = device.identity(),
        method = method.name(),
        from_byte = checkpoint.wiped_bytes,
        "wiping"
    );
    let progress = wipe.progress;
    let mut device_wipe =
        DeviceWipe { block: &block, name: &device.name, node: &node, size, folder: &folder, checkpoint, progress };
    method::wipe(method, &mut device_wipe)?;
    Ok(folder)
}
