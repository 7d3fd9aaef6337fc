//! The `berth.v1` protocol, generated from `proto/`.

#[allow(clippy::all, clippy::indexing_slicing, clippy::unwrap_used, rustdoc::invalid_html_tags)]
mod generated {
    tonic::include_proto!("berth.v1");
}

pub use generated::*;

use crate::bytes::Bytes;

/// The encoded descriptor set, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The port on which agents take mutual TLS.
pub const AGENT_PORT: u16 = 8929;

/// The largest message that a reader of an agent takes.
pub const MAX_INVENTORY_BYTES: usize = 64 << 20;

/// What volumes draw on.
#[derive(Clone, Copy, Debug)]
pub struct Space<'a> {
    /// Equal for the pools of a node that share it.
    pub id: &'a str,
    pub capacity: Bytes,
    pub available: Bytes,
}

impl Layout {
    /// Whether a volume has its whole disk.
    pub fn is_whole(self) -> bool {
        matches!(self, Self::Dedicated | Self::Device)
    }

    /// The size that a volume gets when it asks for `size`, unless it gets a whole disk.
    pub fn round_up(self, size: Bytes) -> Bytes {
        match self {
            Self::Image => Bytes(size.0.div_ceil(1 << 20).saturating_mul(1 << 20)),
            _ => size,
        }
    }
}

impl Pool {
    /// Whether a new volume can be prepared here.
    pub fn takes_volumes(&self) -> bool {
        self.offered && self.state() == PoolState::Ready
    }

    /// Whether it goes whole to one volume.
    pub fn is_whole(&self) -> bool {
        self.layout().is_whole()
    }

    /// Its filesystem's space, or its device's.
    pub fn space(&self) -> Option<Space<'_>> {
        match (&self.filesystem, &self.device) {
            (Some(fs), _) => Some(Space {
                id: &fs.id,
                capacity: Bytes(fs.size_bytes) - Bytes(fs.reserved_bytes),
                available: Bytes(fs.available_bytes),
            }),
            (None, Some(device)) => Some(Space {
                id: &self.id,
                capacity: Bytes(device.size_bytes),
                available: Bytes(device.available_bytes),
            }),
            (None, None) => None,
        }
    }
}
