//! Keeping the ConfigMap `berth-nodes` current: maintenance holds, IDs that are not unique, and lapsed purges.

use berth_api::names::node_records::{HOLD, LAPSED, NODE_LOCAL, key};
use berth_shared::ids::PoolId;

use crate::{
    objects::{AdminRequest, NodeRecordChanges},
    state::{ClusterState, identity},
};

/// What the ConfigMap lacks, and what it no longer needs.
pub fn decide(state: &ClusterState) -> NodeRecordChanges {
    let mut changes = NodeRecordChanges::new();
    record_holds(state, &mut changes);
    record_node_local_ids(state, &mut changes);
    forget_withdrawn_purges(state, &mut changes);
    changes
}

fn record_holds(state: &ClusterState, changes: &mut NodeRecordChanges) {
    for (name, uid) in &state.from_deleted.holds {
        changes.insert(key(HOLD, name), Some(uid.clone()));
    }
    for (name, node) in state.nodes.iter() {
        let recorded = state.node_records.hold(name);
        let is_own = recorded == Some(&node.uid);
        let new = match node.hold {
            Some(true) if !is_own => Some(node.uid.clone()),
            Some(false) if recorded.is_some() => None,
            // A Node that was registered anew must say `false` to end the hold of the old Node of its name.
            None if is_own => None,
            _ => continue,
        };
        changes.insert(key(HOLD, name), new);
    }
}

/// An ID that two nodes show for different disks is recorded, so that this is still known when one of them is gone.
fn record_node_local_ids(state: &ClusterState, changes: &mut NodeRecordChanges) {
    for id in identity::ids_on_several_nodes(state).filter(|id| id.parse::<PoolId>().is_ok()) {
        let pools: Vec<_> = identity::pools_with_id(state, id).map(|(_, pool)| pool).collect();
        // A shared pool looks like two pools until one of its agents has noticed the other.
        if pools.iter().any(|pool| !pool.shared_with.is_empty()) {
            if state.node_records.is_node_local(id) {
                changes.insert(key(NODE_LOCAL, id), None);
            }
        } else if let Some((first, others)) = pools.split_first()
            && !identity::is_node_local(state, first)
            && others.iter().any(|other| identity::are_different_disks(first, other))
        {
            changes.insert(key(NODE_LOCAL, id), Some(first.path.clone()));
        }
    }
}

/// A lapsed purge is forgotten once its Node no longer asks for it. A Node that is gone may be restored with it.
fn forget_withdrawn_purges(state: &ClusterState, changes: &mut NodeRecordChanges) {
    for key in state.node_records.entries.keys() {
        let Some((volume, name)) = key.strip_prefix(LAPSED).and_then(|rest| rest.split_once('.')) else { continue };
        let Some(node) = state.nodes.get(name) else { continue };
        let is_requested = node.admin_requests.iter().any(|(id, request)| match request {
            AdminRequest::Purge { token } => id.as_str() == volume && state.node_records.has_lapsed(name, id, token),
            _ => false,
        });
        if !is_requested {
            changes.insert(key.clone(), None);
        }
    }
}
