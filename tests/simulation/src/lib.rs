//! A seeded simulation of a cluster with Berth in it.
//!
//! The controller and the agents are the code that ships. The API server and Kubernetes' own controllers are models.
//! Users, admins and faults act at random, and Berth's promises are checked after every step. Start reading at `run`.

mod actions;
mod api;
mod cluster;
mod controllers;
mod counts;
mod kubernetes;
mod manifests;
mod network;
mod node;
mod objects;
mod promises;
mod run;
mod seeds;

pub use api::script as api_script;
pub use counts::Counts;
pub use run::Failure;
pub use seeds::{never_happened, run_seeds, seeds_from_env};
