//! Berth's controller: the part that does I/O. Its decisions are in the crate `berth-core`.
//!
//! - `runtime`: the watches that fill the cluster's state, the work queues, the reconciler of a volume, and the election.
//! - `apply`: carrying out the decisions, one file for each feature.
//! - `clients`: the interfaces to Kubernetes and to the agents.
//! - `certificates`: the CA for the connections to the agents.

mod apply;
pub mod certificates;
mod clients;
mod clock;
mod context;
mod daemon;
mod durable_step;
mod options;
mod runtime;

pub use berth_api as api;
pub use daemon::run;
pub use options::Options;

/// What Berth's own tests need. It is no stable interface.
#[doc(hidden)]
pub mod testing {
    pub use crate::{
        clients::connector::{AgentConnector, AgentTransport, ConnectError},
        clock::Clock,
        daemon::run_as_leader,
        durable_step::DurableStep,
    };
}
