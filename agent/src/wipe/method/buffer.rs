//! Memory for direct I/O.

use std::{io, ops::Range};

use crate::sys::block::BlockFile;

/// How much is written at once.
const CAPACITY: usize = 4 << 20;
/// Direct I/O needs memory that is aligned to the sector size, which is at most this.
pub const ALIGNMENT: usize = 64 << 10;

pub struct AlignedBuffer(Vec<u8>);

impl AlignedBuffer {
    pub fn zeroed() -> Self {
        Self(vec![0; CAPACITY + ALIGNMENT])
    }

    /// The first `length` bytes, or as many as the buffer has.
    pub fn first(&mut self, length: u64) -> &mut [u8] {
        let start = self.0.as_ptr().align_offset(ALIGNMENT);
        let length = usize::try_from(length).unwrap_or(CAPACITY).min(CAPACITY);
        self.0.get_mut(start..start + length).unwrap_or_default()
    }

    /// Overwrites a range of the device, letting `fill` renew the content before each write.
    pub fn overwrite(
        &mut self,
        block: &BlockFile,
        range: Range<u64>,
        mut fill: impl FnMut(&mut [u8]),
    ) -> io::Result<()> {
        for offset in range.clone().step_by(CAPACITY) {
            let bytes = self.first(range.end - offset);
            fill(bytes);
            block.write_at(bytes, offset)?;
        }
        Ok(())
    }
}
