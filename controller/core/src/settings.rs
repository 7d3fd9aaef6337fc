//! The controller's flags that decisions depend on.

use std::{num::NonZeroU32, time::Duration};

use k8s_openapi::api::core::v1::PodSpec;

#[derive(Debug, Default)]
pub struct Settings {
    /// Berth's own namespace.
    pub namespace: String,
    /// How often the API server may refuse a new PV before its volume is rolled back. `None` is no limit.
    pub save_attempts: Option<NonZeroU32>,
    pub publish_capacity: bool,
    /// The pod of the Jobs that wipe devices. With `None`, the agents wipe them.
    pub wipe_job_pod: Option<PodSpec>,
    /// How long a workload may stay scaled down to grow a filesystem. With `None`, no workload is scaled down.
    pub offline_expansion_timeout: Option<Duration>,
    /// How many moves may copy from or to one node at once. With 0, moves are not watched.
    pub max_moves_per_node: usize,
}
