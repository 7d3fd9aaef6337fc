//! How much a pool can still promise.

use berth_shared::{bytes::Bytes, proto::Pool};

use super::{cluster::ClusterState, identity};

/// What the agent reports as available, less the reservations for volumes that it does not report yet.
pub fn available(state: &ClusterState, node: &str, pool: &Pool) -> Bytes {
    let Some(space) = pool.space() else { return Bytes::ZERO };
    if identity::is_used_by_other_node(state, node, pool) {
        return Bytes::ZERO;
    }
    let mut reserved = Bytes::ZERO;
    for (id, reservation) in state.reservations.on_node(node) {
        let reserved_space = state.agents.last_known_pool(&reservation.location).and_then(Pool::space);
        let is_same_space = reserved_space.is_some_and(|other| other.id == space.id);
        if is_same_space && !state.agents.has_volume_at(id, &reservation.location) {
            reserved += if pool.is_whole() { space.available } else { reservation.size };
        }
    }
    space.available - reserved
}
