//! What the leader's tasks share.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;

use crate::{Options, agents::Links, cache::Cache, events::Events, kubernetes::Kubernetes, metrics::Metrics};

pub struct Context {
    pub options: Options,
    pub kubernetes: Kubernetes,
    pub cache: Arc<Cache>,
    pub links: Links,
    pub events: Events,
    pub metrics: Metrics,
    /// When the next write may go that only keeps a bound PersistentVolume's annotations current.
    pub next_refresh: Mutex<Instant>,
}
