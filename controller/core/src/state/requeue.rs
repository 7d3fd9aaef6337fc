//! What must be reconciled again after a change.

use berth_shared::ids::{Uid, VolumeId};

/// The controller empties this into its work queues after each update.
#[derive(Debug, Default)]
pub struct Requeue {
    pub volumes: Vec<VolumeId>,
    pub moves: Vec<Uid>,
    /// The nodes whose agents have a new address or need a new configuration.
    pub agents: Vec<String>,
    /// The nodes whose published capacity may be out of date.
    pub capacities: Vec<String>,
    /// Whether the class or status of any LocalStorage may be out of date.
    pub storages: bool,
    /// Whether the ConfigMap `berth-nodes` may be out of date.
    pub node_records: bool,
    /// Whether the set of lost volumes, or what may be done about them, may have changed.
    pub lost_volumes: bool,
}
