//! One pass over a device, with progress and checkpoints.

use std::{
    io,
    ops::Range,
    path::Path,
    time::{Duration, Instant},
};

use berth_shared::crash;

use crate::{
    fs::Dir,
    sys::block::BlockFile,
    wipe::progress::{Checkpoint, Progress},
};

/// How much is done between two reports of progress.
const CHUNK_BYTES: u64 = 64 << 20;
const CHECKPOINT_EVERY: Duration = Duration::from_secs(2);

/// A device that is held exclusively, with its wipe's progress.
pub struct DeviceWipe<'a> {
    pub block: &'a BlockFile,
    pub name: &'a str,
    pub node: &'a Path,
    pub size: u64,
    /// The volume's folder, which holds the checkpoint.
    pub folder: &'a Dir,
    pub checkpoint: Checkpoint,
    pub progress: &'a Progress,
}

impl DeviceWipe<'_> {
    /// Does what is left of one of the wipe's passes, a chunk at a time. The first pass has the `index` 0.
    pub fn run_pass(
        &mut self,
        index: u32,
        passes: u32,
        mut wipe_chunk: impl FnMut(&BlockFile, Range<u64>) -> io::Result<()>,
    ) -> io::Result<()> {
        let size = self.size;
        let in_earlier_passes = size.saturating_mul(index.into());
        let total = size.saturating_mul(passes.into());
        self.progress.advance(self.checkpoint.wiped_bytes, total, 0);
        while let Some(offset) = self.checkpoint.wiped_bytes.checked_sub(in_earlier_passes)
            && offset < size
        {
            let end = (offset + CHUNK_BYTES).min(size);
            wipe_chunk(self.block, offset..end)?;
            crash::point("wiped a chunk");
            self.checkpoint.wiped_bytes = in_earlier_passes + end;
            self.progress.advance(self.checkpoint.wiped_bytes, total, end - offset);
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
