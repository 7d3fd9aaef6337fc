//! Where a volume is.

use berth_shared::ids::PoolId;

/// A pool on a node. A block device counts as a pool of one volume.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PoolLocation {
    pub node: String,
    pub pool: PoolId,
}

impl PoolLocation {
    pub fn is(&self, other: &berth_api::CopyLocation) -> bool {
        self.node == other.node && self.pool == other.pool_id
    }
}
