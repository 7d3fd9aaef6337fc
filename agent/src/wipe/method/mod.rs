//! The ways to wipe a device.

mod discard;
mod shred;
mod signatures;
mod zero;

use std::{
    io,
    ops::Range,
    path::Path,
    time::{Duration, Instant},
};

use berth_shared::crash;

use super::progress::{Checkpoint, Meter};
use crate::{fs::Dir, sys::block::Block, volume::cleanup::Method};

/// How much is done between two reports of progress.
const STRIDE: u64 = 64 << 20;
/// How much is written at once.
const WRITE: usize = 4 << 20;
/// Direct I/O needs memory that is aligned to the sector size, which is at most this.
const ALIGNMENT: usize = 64 << 10;
const CHECKPOINT_EVERY: Duration = Duration::from_secs(2);

/// A device that is held exclusively, with its wipe's progress.
pub struct Target<'a> {
    pub block: &'a Block,
    pub name: &'a str,
    pub node: &'a Path,
    pub size: u64,
    /// The volume's folder, which holds the checkpoint.
    pub folder: &'a Dir,
    pub checkpoint: Checkpoint,
    pub meter: &'a Meter,
}

/// Wipes from the checkpoint on, and flushes. For a script, this is what follows it.
pub fn wipe(method: &Method, target: &mut Target) -> io::Result<()> {
    match method {
        Method::Auto => zero::wipe(target, 0),
        Method::Shred { passes } => shred::wipe(target, *passes),
        Method::Discard => discard::wipe(target),
        Method::Signatures | Method::Script { .. } => signatures::wipe(target),
    }?;
    target.block.flush().map(|()| crash::point("wiped a device"))
}

impl Target<'_> {
    /// Does what is left of the pass `number` of `passes`, a stride at a time.
    fn pass(
        &mut self,
        number: u32,
        passes: u32,
        mut stride: impl FnMut(&Block, Range<u64>) -> io::Result<()>,
    ) -> io::Result<()> {
        let size = self.size;
        let (begin, total) = (size.saturating_mul(number.into()), size.saturating_mul(passes.into()));
        self.meter.advance(self.checkpoint.wiped_bytes, total, 0);
        while let Some(offset) = self.checkpoint.wiped_bytes.checked_sub(begin).filter(|offset| *offset < size) {
            let end = (offset + STRIDE).min(size);
            stride(self.block, offset..end)?;
            crash::point("wiped a stride");
            self.checkpoint.wiped_bytes = begin + end;
            self.meter.advance(begin + end, total, end - offset);
            if self.checkpoint.unsaved_since.get_or_insert_with(Instant::now).elapsed() >= CHECKPOINT_EVERY {
                // A checkpoint never claims more than would survive a power cut. Without one, work is only repeated.
                self.block.flush()?;
                self.checkpoint.save(self.folder).ok();
                self.checkpoint.unsaved_since = None;
            }
        }
        self.block.flush()
    }
}

/// Memory for direct I/O.
struct Buffer(Vec<u8>);

impl Buffer {
    fn new() -> Self {
        Self(vec![0; WRITE + ALIGNMENT])
    }

    /// At most [`WRITE`] bytes.
    fn first(&mut self, length: u64) -> &mut [u8] {
        let start = self.0.as_ptr().align_offset(ALIGNMENT);
        self.0.get_mut(start..start + usize::try_from(length).unwrap_or(WRITE).min(WRITE)).unwrap_or_default()
    }

    /// Writes a range, letting `fill` renew the content before each write.
    fn write(&mut self, block: &Block, range: Range<u64>, mut fill: impl FnMut(&mut [u8])) -> io::Result<()> {
        range.clone().step_by(WRITE).try_for_each(|offset| {
            let bytes = self.first(range.end - offset);
            fill(bytes);
            block.write_at(bytes, offset)
        })
    }
}
