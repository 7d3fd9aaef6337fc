//! The `berth.transfer.v1` protocol between two agents, generated from `proto/`.

#[allow(clippy::all, clippy::indexing_slicing, clippy::unwrap_used)]
mod generated {
    tonic::include_proto!("berth.transfer.v1");
}

pub use generated::*;

/// The metadata that carries the token.
pub const TOKEN_HEADER: &str = "authorization";

/// The largest messages that each side takes.
pub const MAX_ITEM_BYTES: usize = 320 << 10;
pub const MAX_REQUEST_BYTES: usize = 64 << 10;
