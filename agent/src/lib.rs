//! Berth's node agent: it keeps the node's pools, devices and volumes, and serves them over gRPC.
//!
//! Imports run one way: `server`, `upkeep`, `wipe`, `volume`, `inventory`, `pool`, `device`, `place`, `host`,
//! `fs`, `sys`.

mod daemon;
mod device;
mod error;
mod fs;
#[cfg(test)]
mod fuzz;
mod host;
mod inventory;
mod metrics;
mod options;
mod place;
mod pool;
mod server;
mod sys;
mod upkeep;
mod volume;
mod wipe;

pub use daemon::{Embedded, embedded, run};
pub use options::Options;
