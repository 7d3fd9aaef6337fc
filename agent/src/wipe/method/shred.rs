//! Shred: passes of random bytes, and then zeroes, so that no noise can pass for a signature.

use std::io;

use super::{buffer::AlignedBuffer, pass::DeviceWipe, zero};

pub fn wipe(device: &mut DeviceWipe, passes: u32) -> io::Result<()> {
    // The bytes need not be cryptographically random, only incompressible.
    let mut random = fastrand::Rng::new();
    let mut buffer = AlignedBuffer::zeroed();
    for pass in 0..passes {
        device.run_pass(pass, passes + 1, |block, range| buffer.overwrite(block, range, |bytes| random.fill(bytes)))?;
    }
    zero::wipe(device, passes)
}
