//! Discard: the device is told that no block is needed. It may still return the old data afterwards.

use std::io;

use super::{pass::DeviceWipe, signatures};

pub fn wipe(device: &mut DeviceWipe) -> io::Result<()> {
    device.run_pass(0, 1, |block, range| {
        block.discard(range).map_err(|error| match error.raw_os_error() {
            Some(libc::EOPNOTSUPP) => io::Error::other("the device cannot discard: set cleanup.method to Auto"),
            _ => error,
        })
    })?;
    signatures::wipe(device)
}
