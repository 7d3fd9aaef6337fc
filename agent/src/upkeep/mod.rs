//! What the agent does unasked: keeping the inventory true to the disks.

pub mod devices;
mod health;
mod links;
pub mod measure;
pub mod surveyor;
mod usage;

use std::time::Duration;

/// How often the disks are looked at when nothing announces a change.
const PERIOD: Duration = Duration::from_secs(10);
