//! Berth's node agent: it keeps the node's pools, devices and volumes, and serves them over gRPC.
//!
//! Imports run one way: `server`, `upkeep`, `wipe`, `volume`, `inventory`, `pool`, `device`, `place`, `watchdog`,
//! `host`, `fs`, `sys`, `heartbeat`.

mod daemon;
mod device;
mod error;
mod fs;
#[cfg(test)]
mod fuzz;
mod heartbeat;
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
mod watchdog;
mod wipe;

pub use daemon::{Embedded, embedded, run};
pub use options::Options;
