//! Berth's controller, and the types of the `LocalStorage` resource.
//!
//! Watches fill one in-memory `world` with trimmed objects from `model`, and wake a task for each volume, node or
//! LocalStorage that a change concerns. Each task gathers from the world, decides with a pure function, and applies.

mod agents;
pub mod api;
mod cache;
mod capacity;
pub mod certificates;
mod context;
mod daemon;
mod decode;
mod election;
mod events;
mod kubernetes;
mod ledger;
mod life;
mod metrics;
mod model;
mod options;
mod placement;
mod session;
mod storage;
mod watches;
mod workers;
mod world;

pub use daemon::run;
pub use options::Options;

/// What `kubectl-berth` and the benchmarks need to reach the controller's own conclusions. It is no stable interface.
#[doc(hidden)]
pub mod insight {
    pub use crate::{
        decode::{Decoded, Object, Unreadable, list_page},
        events::{Notice, Reason},
        life::obstacle,
        model::{Agent, AgentPod, Claim, Class, Import, Ledger, Node, Phase, Pod, Pv, Reach, Site, Wish},
        placement::{Decision, History, place, verdicts},
        world::World,
    };
}
