//! A model of the Kubernetes API server. [`script`] compares it with the real one.

pub mod http;
pub mod object;
mod patch;
pub mod request;
pub mod script;
mod selector;
pub mod server;
pub mod store;
pub mod watch;
