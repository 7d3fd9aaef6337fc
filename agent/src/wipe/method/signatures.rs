//! Signatures: the device is no longer recognised as anything. Its data stays readable.

use std::{io, process::Command};

use super::{buffer::AlignedBuffer, pass::DeviceWipe};
use crate::device::{content::signatures, program::output_of};

/// So much is zeroed at each end of the device.
const EDGE: u64 = 1 << 20;
/// Removing one signature can reveal another.
const ROUNDS: usize = 8;

pub fn wipe(device: &mut DeviceWipe) -> io::Result<()> {
    for _ in 0..ROUNDS {
        if signatures(device.node)?.is_empty() {
            // These go last, since wipefs finds a filesystem's spare superblocks through its first.
            let edges = [0..EDGE.min(device.size), device.size.saturating_sub(EDGE)..device.size];
            return edges
                .into_iter()
                .try_for_each(|edge| AlignedBuffer::zeroed().overwrite(device.block, edge, |_| ()));
        }
        // --force lets it write while the agent holds the device.
        output_of(Command::new("wipefs").args(["--all", "--force", "--quiet"]).arg(device.node))?;
    }
    Err(io::Error::other("the device keeps its signatures: set cleanup.method to Auto, or replace it"))
}
