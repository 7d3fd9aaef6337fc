//! What Berth's agent and controller both use. Nothing here knows about Kubernetes clients.

pub mod bytes;
pub mod crash;
pub mod identifiers;
pub mod ids;
pub mod metrics;
pub mod process;
pub mod proto;
pub mod quantity;
pub mod retry;
pub mod text;
pub mod tls;
pub mod web;
