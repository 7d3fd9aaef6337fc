//! Devices that have the same identity on every machine, as a golden file needs: partitions with a given PARTUUID.

use std::fs::File;

use crate::loop_device::LoopDevice;

/// Until the result is dropped, no other test on this machine makes such devices, whose identities would be the same.
pub fn lock() -> File {
    let file = File::open("/dev/loop-control").unwrap();
    file.lock().unwrap();
    file
}

pub fn uuid(number: usize) -> String {
    format!("be270000-0000-4000-8000-{number:012}")
}

/// Makes or enlarges the one partition of a loop device, and returns its node. The table takes 2 MiB more.
pub fn partition(disk: &LoopDevice, number: usize, mib: u64) -> String {
    let table = format!("label: gpt\\nstart=2048,size={mib}M,uuid={}\\n", uuid(number));
    disk.sh(&format!("printf '{table}' | sfdisk --quiet --no-reread --no-tell-kernel $DEVICE; partx --update $DEVICE"));
    format!("{}p1", disk.node)
}
