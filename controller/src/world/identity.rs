//! What it means when two nodes show one pool or device ID: one disk that has moved or is shared, or two disks.

use berth_shared::{
    identifiers,
    ids::PoolId,
    proto::{self, PoolState},
};

use super::World;
use crate::{
    api::names::ledger::{self, NODE_LOCAL},
    model::{LedgerChanges, Pv, Site},
};

/// Whether a PersistentVolume of another node means a device that this node shows under the same ID.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SameDisk {
    Yes,
    /// The other node cannot be asked. The device is neither offered nor wiped, and its record is kept.
    Perhaps,
    No,
}

/// Whether two connected nodes show different disks under one ID.
fn are_different(a: &proto::Pool, b: &proto::Pool) -> bool {
    match (&a.device, &b.device) {
        (Some(a), Some(b)) => {
            !identifiers::is_worldwide(&a.identity) || identifiers::conflict(&a.identifiers, &b.identifiers)
        }
        (None, None) => [a, b].iter().all(|pool| pool.filesystem.is_some() && pool.shared_with.is_empty()),
        _ => false,
    }
}

impl World {
    /// The connected nodes that show this ID, with what they show.
    fn showing<'a>(&'a self, id: &'a str) -> impl Iterator<Item = (&'a String, &'a proto::Pool)> {
        let shown =
            move |node| self.agent(node).ok()?.pools.iter().find(|pool| pool.id == id && pool.space().is_some());
        self.nodes_by_pool.get(id).filter_map(move |node| Some((node, shown(node.as_str())?)))
    }

    /// Whether the ID that a node shows says nothing about any other node.
    pub fn is_node_local(&self, pool: &proto::Pool) -> bool {
        self.ledger.is_node_local(&pool.id)
            || pool.device.as_ref().is_some_and(|device| identifiers::is_constant(&device.identity))
    }

    /// Whether another node has a pool of its own with this one's ID.
    pub fn is_cloned_pool(&self, node: &str, pool: &proto::Pool) -> bool {
        pool.filesystem.is_some()
            && self.showing(&pool.id).any(|(other, twin)| other != node && are_different(pool, twin))
    }

    /// Whether two sites could be one directory or disk.
    pub fn may_be_one_pool(&self, a: &Site, b: &Site) -> bool {
        match (self.reach(a), self.reach(b)) {
            _ if a.pool != b.pool => false,
            (Ok(first), Ok(second)) if a.node != b.node => !are_different(first, second),
            _ => true,
        }
    }

    fn is_same_disk(&self, pool: &proto::Pool, pv: &Pv, site: &Site) -> SameDisk {
        let Some(device) = &pool.device else { return SameDisk::No };
        let is_recorded_as_other =
            pv.identifiers.as_ref().is_some_and(|recorded| identifiers::conflict(recorded, &device.identifiers));
        let at_home = self.agent(&site.node).ok().and_then(|agent| agent.pool(&site.pool));
        if self.is_node_local(pool) || is_recorded_as_other || at_home.is_some_and(|twin| are_different(pool, twin)) {
            SameDisk::No
        } else if identifiers::is_worldwide(&device.identity)
            || at_home.is_some_and(|pool| pool.state() == PoolState::Missing)
            || !self.nodes.contains_key(&site.node) && at_home.is_none()
        {
            SameDisk::Yes
        } else {
            SameDisk::Perhaps
        }
    }

    /// The PersistentVolumes of other nodes that may mean this very device: its disk has moved, its node has a new
    /// name, or two nodes share it.
    pub fn named_elsewhere<'a>(
        &'a self,
        node: &'a str,
        pool: &'a proto::Pool,
    ) -> impl Iterator<Item = (&'a Pv, SameDisk)> {
        let is_shareable = pool.device.is_some() && !self.is_node_local(pool);
        let ids = self.device_pvs_by_id.get(&pool.id).take_while(move |_| is_shareable);
        ids.filter_map(|id| self.pvs.get(id)).filter_map(move |pv| {
            let site = pv.site().filter(|site| site.node != node)?;
            Some((pv, self.is_same_disk(pool, pv, site))).filter(|(_, same)| *same != SameDisk::No)
        })
    }

    /// The PersistentVolumes that may mean the device that a node shows.
    pub fn pvs_on_device<'a>(&'a self, node: &'a str, pool: &'a proto::Pool) -> impl Iterator<Item = &'a Pv> {
        let all = self.device_pvs_by_id.get(&pool.id).filter_map(|id| self.pvs.get(id));
        let own = all.filter(move |pv| pv.site().is_some_and(|site| site.node == node));
        own.chain(self.named_elsewhere(node, pool).map(|(pv, _)| pv))
    }

    /// Whether another node has, or is about to get, a volume on this very device.
    pub(super) fn is_taken_elsewhere(&self, node: &str, pool: &proto::Pool) -> bool {
        let is_worldwide = pool.device.as_ref().is_some_and(|device| identifiers::is_worldwide(&device.identity));
        let uses = |other: &String| {
            let mut reserved = self.reservations_by_node.get(other).filter_map(|id| self.reservations.get(id));
            let mut pools = self.agents.get(other).into_iter().flat_map(|agent| &agent.pools);
            reserved.any(|(site, _)| site.pool.as_str() == pool.id)
                || pools.any(|twin| twin.id == pool.id && twin.volume_count > 0)
        };
        self.named_elsewhere(node, pool).next().is_some()
            || is_worldwide
                && !self.is_node_local(pool)
                && self.nodes_by_pool.get(&pool.id).filter(|other| *other != node).any(uses)
    }

    /// Another node that may have the very disk of this PersistentVolume.
    pub fn moved_to(&self, pv: &Pv) -> Option<&String> {
        let site = pv.site()?;
        let may_have_it = |node: &String| {
            let Some(pool) = self.agents.get(node).and_then(|agent| agent.pool(&site.pool)) else { return false };
            let there = Site { node: node.clone(), pool: site.pool.clone() };
            match (&pool.device, &pool.filesystem) {
                _ if self.is_node_local(pool) => false,
                (Some(_), _) => self.is_same_disk(pool, pv, site) != SameDisk::No,
                (None, Some(_)) => self.is_stored_at(&pv.id, &there),
                // It cannot be read there.
                (None, None) => true,
            }
        };
        self.nodes_by_pool.get(site.pool.as_str()).find(|node| **node != site.node && may_have_it(node))
    }

    /// What the ledger lacks of the IDs that are not unique. It keeps them for when one of the nodes is gone.
    pub(super) fn node_local_changes(&self) -> LedgerChanges {
        let change = |id: &String| {
            let mut shown = self.showing(id).map(|(_, pool)| pool);
            let key = ledger::key(NODE_LOCAL, id.parse::<PoolId>().ok()?.as_str());
            // A shared pool looks like two until one of its agents has noticed the other.
            if self.showing(id).any(|(_, pool)| !pool.shared_with.is_empty()) {
                return self.ledger.is_node_local(id).then_some((key, None));
            }
            let first = shown.next().filter(|first| !self.is_node_local(first))?;
            shown.any(|other| are_different(first, other)).then(|| (key, Some(first.path.clone())))
        };
        self.nodes_by_pool.0.iter().filter(|(_, nodes)| nodes.len() > 1).filter_map(|(id, _)| change(id)).collect()
    }
}

#[cfg(test)]
mod tests;
