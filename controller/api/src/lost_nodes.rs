//! What becomes of the volumes of a node or disk that is gone.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::duration;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "duration(self.delay) >= duration('1s')", "message": "delay must be at least 1s"},
]))]
pub struct LostNodesSpec {
    /// Report raises Events and a metric. Delete also deletes the claim, its pods and its PersistentVolume, so that a
    /// StatefulSet makes the replica anew elsewhere. Neither wipes anything.
    pub action: LostAction,
    /// How long a volume must have been lost before Delete acts, such as 1h30m.
    #[schemars(length(max = 24), regex(pattern = duration::PATTERN))]
    pub delay: String,
    /// Delete stops while more nodes than this have lost volumes, or were acted on within the window. The nodes of
    /// every LocalStorage count.
    #[schemars(with = "i32", range(min = 1, max = 1000))]
    pub max_nodes: u32,
    /// How long a node that was acted on counts towards maxNodes.
    #[schemars(length(max = 24), regex(pattern = duration::PATTERN))]
    pub window: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum LostAction {
    Report,
    Delete,
}

impl Default for LostNodesSpec {
    fn default() -> Self {
        Self { action: LostAction::Report, delay: "10m".into(), max_nodes: 1, window: "24h".into() }
    }
}

impl LostNodesSpec {
    pub fn delay(&self) -> Duration {
        duration::parse(&self.delay)
    }

    pub fn window(&self) -> Duration {
        duration::parse(&self.window)
    }
}
