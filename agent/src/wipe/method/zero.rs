//! Auto: the device reads as zeroes afterwards.

use std::io;

use super::{ALIGNMENT, Buffer, Target};
use crate::device::sysfs::attribute;

const SAMPLES: usize = 128;
const SAMPLE: u64 = ALIGNMENT as u64;

/// Zeroes the device as the last pass, after `earlier` others.
pub fn wipe(target: &mut Target, earlier: u32) -> io::Result<()> {
    // A partition's queue is its disk's.
    let limit = ["queue/write_zeroes_max_bytes", "../queue/write_zeroes_max_bytes"]
        .iter()
        .find_map(|file| attribute(target.name, file).ok());
    let mut zeroes = Buffer::new();
    for mut offload in [limit.is_some_and(|limit| limit != "0"), false] {
        target.pass(earlier, earlier + 1, |block, range| {
            offload = offload && block.zero_out(range.clone()).is_ok();
            if offload { Ok(()) } else { zeroes.write(block, range, |_| ()) }
        })?;
        if reads_as_zeroes(target)? {
            return Ok(());
        }
        target.checkpoint.wiped_bytes = target.size.saturating_mul(earlier.into());
        target.checkpoint.save(target.folder)?;
    }
    Err(io::Error::other("the device does not read as zeroes after they were written: replace it"))
}

/// Samples the start, the middle, the end and places at random, past the page cache.
fn reads_as_zeroes(target: &Target) -> io::Result<bool> {
    let (mut buffer, last) = (Buffer::new(), target.size.saturating_sub(SAMPLE));
    let random = std::iter::repeat_with(|| fastrand::u64(..=last)).take(SAMPLES);
    for offset in random.chain([0, last / 2]).map(|offset| offset / SAMPLE * SAMPLE).chain([last]) {
        let sample = buffer.first(SAMPLE.min(target.size));
        target.block.read_at(sample, offset)?;
        if sample.iter().fold(0, |any, byte| any | byte) != 0 {
            return Ok(false);
        }
    }
    Ok(true)
}
