//! What all of the controller's tasks share.

use std::sync::Arc;

use berth_core::settings::Settings;

use crate::{
    clients::{agent::AgentClients, kubernetes::Kubernetes},
    clock::Clock,
    options::Options,
    runtime::{event_recorder::EventRecorder, metrics::Metrics, shared_state::SharedState},
};

pub struct Context {
    pub options: Options,
    /// The part of `options` that decisions depend on.
    pub settings: Settings,
    pub state: Arc<SharedState>,
    pub kubernetes: Kubernetes,
    pub agents: AgentClients,
    pub clock: Arc<dyn Clock>,
    pub events: EventRecorder,
    pub metrics: Metrics,
}
