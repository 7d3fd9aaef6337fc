//! Signatures: the device is no longer recognised as anything. Its data stays readable.

use std::{io, process::Command};

use super::{Buffer, Target};
use crate::device::{probe::signatures, program::output_of};

const EDGE: u64 = 1 << 20;
/// Removing one signature can reveal another.
const ROUNDS: usize = 8;

pub fn wipe(target: &mut Target) -> io::Result<()> {
    for _ in 0..ROUNDS {
        if signatures(target.node)?.is_empty() {
            // These go last, since wipefs finds a filesystem's spare superblocks through its first.
            let edges = [0..EDGE.min(target.size), target.size.saturating_sub(EDGE)..target.size];
            return edges.into_iter().try_for_each(|edge| Buffer::new().write(target.block, edge, |_| ()));
        }
        // --force lets it write while the agent holds the device.
        output_of(Command::new("wipefs").args(["--all", "--force", "--quiet"]).arg(target.node))?;
    }
    Err(io::Error::other("the device keeps its signatures: set cleanup.method to Auto, or replace it"))
}
