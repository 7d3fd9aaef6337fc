//! Where a volume is.

use berth_shared::ids::PoolId;

/// A pool on a node. A block device counts as a pool of one volume.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PoolLocation {
    pub node: String,
    pub pool: PoolId,
}
