use std::{collections::BTreeMap, time::Duration};

use berth_shared::ids::{VolumeId, short_hash};
use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};

use super::{Group, age};
use crate::api::names::ledger::{self, GROUP, HOLD, LAPSED, LOST, NODE_LOCAL};

/// What must outlive Nodes and PersistentVolumes: maintenance holds, what was deleted for a loss and when, the IDs
/// that are not unique, and the purges that have lapsed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledger {
    /// Absent while there is no ConfigMap.
    pub resource_version: Option<String>,
    pub entries: BTreeMap<String, String>,
}

/// Entries to set, or to remove.
pub type LedgerChanges = BTreeMap<String, Option<String>>;

impl Ledger {
    pub fn from_object(object: ConfigMap) -> Self {
        Self { resource_version: object.metadata.resource_version, entries: object.data.unwrap_or_default() }
    }

    /// The UID of the Node that asked for the hold.
    pub fn hold(&self, node: &str) -> Option<&str> {
        self.entries.get(&ledger::key(HOLD, node)).map(String::as_str)
    }

    /// Whether two nodes have shown this pool or device ID for different disks.
    pub fn is_node_local(&self, id: &str) -> bool {
        self.entries.contains_key(&ledger::key(NODE_LOCAL, id))
    }

    /// The key and the value that say that a purge has lapsed.
    pub fn lapsed_purge(node: &str, id: &VolumeId, token: &str) -> (String, String) {
        (ledger::key(LAPSED, &format!("{id}.{node}")), short_hash([token]))
    }

    pub fn has_lapsed(&self, node: &str, id: &VolumeId, token: &str) -> bool {
        let (key, value) = Self::lapsed_purge(node, id, token);
        self.entries.get(&key) == Some(&value)
    }

    /// The names of a kind that were entered within `window`. A time that cannot be read is recent.
    pub fn recent(&self, kind: &'static str, window: Duration, now: Timestamp) -> impl Iterator<Item = &str> {
        let is_recent = move |at: &String| at.parse().ok().is_none_or(|at| age(at, now) < window);
        self.entries.iter().filter(move |(_, at)| is_recent(at)).filter_map(move |(key, _)| key.strip_prefix(kind))
    }

    /// What records a deletion on this node and in this group, and drops what no `window` covers any more.
    pub fn note(&self, node: Option<&str>, group: Option<&Group>, window: Duration, now: Timestamp) -> LedgerChanges {
        /// The claims of one node need one write between them.
        const JUST_NOW: Duration = Duration::from_secs(1);
        let mut changes = LedgerChanges::new();
        for (kind, name) in [(LOST, node.map(String::from)), (GROUP, group.map(Group::to_string))] {
            let recent: Vec<_> = self.recent(kind, window, now).collect();
            let old = self.entries.keys().filter(|key| key.strip_prefix(kind).is_some_and(|n| !recent.contains(&n)));
            changes.extend(old.map(|key| (key.clone(), None)));
            if let Some(name) = name.filter(|name| self.recent(kind, JUST_NOW, now).all(|recent| recent != name)) {
                changes.insert(ledger::key(kind, &name), Some(now.to_string()));
            }
        }
        changes
    }
}
