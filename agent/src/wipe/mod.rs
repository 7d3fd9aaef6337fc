//! Destroying data. The agent and a Job do it the same way, holding the file lock on the volume's folder.

mod context;
pub mod device;
pub mod files;
pub mod job;
mod method;
pub mod priority;
pub mod progress;
pub mod script;

pub use context::WipeContext;
