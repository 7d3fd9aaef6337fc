//! What the controller keeps of each Kubernetes object and of each agent's inventory: little, checked and comparable.

mod agent;
mod capacity;
mod claim;
mod class;
mod group;
mod job;
mod ledger;
mod node;
mod pod;
mod pv;
mod resize;
mod resources;
mod wish;
mod workload;

pub use agent::{Agent, AgentPod, Connection, Stored};
pub use capacity::Capacity;
pub use claim::{Claim, ClaimRef, Request};
pub use class::Class;
pub use group::Group;
pub use job::WipeJob;
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
pub use ledger::{Ledger, LedgerChanges};
pub use node::Node;
pub use pod::{Needs, Pod, claims_of};
pub use pv::{Damage, Import, Phase, Pv, Reach, Site};
pub use resize::Resize;
pub use resources::Resources;
pub use wish::Wish;
pub use workload::{Pause, Workload, WorkloadKind};

use crate::api::names;

fn annotation<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    meta.annotations.as_ref()?.get(key).map(String::as_str)
}

/// Any value but "false" keeps the data, so that "True" or "yes" cannot cost it.
fn wants_keeping(meta: &ObjectMeta) -> bool {
    annotation(meta, names::KEEP).is_some_and(|value| value != "false")
}

/// Zero for a time that has yet to come.
pub fn age(since: Timestamp, now: Timestamp) -> std::time::Duration {
    now.duration_since(since).try_into().unwrap_or_default()
}
