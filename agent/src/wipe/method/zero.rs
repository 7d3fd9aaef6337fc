//! Auto: the device reads as zeroes afterwards.

use std::io;

use super::{
    buffer::{ALIGNMENT, AlignedBuffer},
    pass::DeviceWipe,
};
use crate::device::sysfs::attribute;

const RANDOM_SAMPLES: usize = 128;
const SAMPLE_BYTES: u64 = ALIGNMENT as u64;

/// Zeroes the device as the last pass of its wipe.
pub fn wipe(device: &mut DeviceWipe, earlier_passes: u32) -> io::Result<()> {
    let mut zeroes = AlignedBuffer::zeroed();
    // If the first attempt leaves data, the second writes every byte itself.
    for mut offload in [can_offload(device.name), false] {
        device.run_pass(earlier_passes, earlier_passes + 1, |block, range| {
            offload = offload && block.zero_out(range.clone()).is_ok();
            if offload { Ok(()) } else { zeroes.overwrite(block, range, |_| ()) }
        })?;
        if reads_as_zeroes(device)? {
            return Ok(());
        }
        device.checkpoint.wiped_bytes = device.size.saturating_mul(earlier_passes.into());
        device.checkpoint.save(device.folder)?;
    }
    Err(io::Error::other("the device does not read as zeroes after they were written: replace it"))
}

/// Whether the device has a command for writing zeroes.
fn can_offload(name: &str) -> bool {
    // A partition's queue is its disk's.
    let files = ["queue/write_zeroes_max_bytes", "../queue/write_zeroes_max_bytes"];
    files.iter().find_map(|file| attribute(name, file).ok()).is_some_and(|limit| limit != "0")
}

/// Samples the start, the middle, the end and places at random, past the page cache.
fn reads_as_zeroes(device: &DeviceWipe) -> io::Result<bool> {
    let mut buffer = AlignedBuffer::zeroed();
    let last = device.size.saturating_sub(SAMPLE_BYTES);
    let random = std::iter::repeat_with(|| fastrand::u64(..=last)).take(RANDOM_SAMPLES);
    let aligned = random.chain([0, last / 2]).map(|offset| offset / SAMPLE_BYTES * SAMPLE_BYTES);
    for offset in aligned.chain([last]) {
        let sample = buffer.first(SAMPLE_BYTES.min(device.size));
        device.block.read_at(sample, offset)?;
        // Unlike `any`, this is compiled to vector instructions.
        if sample.iter().fold(0, |set_bits, byte| set_bits | byte) != 0 {
            return Ok(false);
        }
    }
    Ok(true)
}
