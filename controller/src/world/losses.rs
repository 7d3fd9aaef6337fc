//! Which volumes are lost, and what holds Berth back from acting on that.

use std::collections::BTreeSet;

use berth_shared::proto::{Pool, PoolState};
use k8s_openapi::jiff::Timestamp;

use super::World;
use crate::{
    api::{
        LostNodesSpec,
        names::ledger::{self, HOLD, LOST},
    },
    model::{Claim, Ledger, LedgerChanges, Node, Pv, Site},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    /// No Node has the volume's node name or hostname label.
    Node,
    /// Its node's agent is up, and no agent has its pool or device.
    Disk,
}

fn is_missing(pool: &Pool) -> bool {
    pool.state() == PoolState::Missing
}

impl World {
    pub fn loss(&self, pv: &Pv) -> Option<Loss> {
        let site = pv.site().filter(|_| !pv.is_finished() && pv.import.is_none())?;
        if !self.nodes.contains_key(&site.node) {
            return self.nodes_by_hostname.get(&pv.hostname).next().is_none().then_some(Loss::Node);
        }
        self.agent(&site.node).ok()?.pool(&site.pool).filter(|pool| is_missing(pool))?;
        self.moved_to(site).is_none().then_some(Loss::Disk)
    }

    /// Another node that has the site's pool or device.
    pub fn moved_to(&self, site: &Site) -> Option<&String> {
        self.nodes_by_pool.get(site.pool.as_str()).find(|node| **node != site.node)
    }

    /// It reads only the volumes of the nodes that are gone or miss a pool.
    pub fn lost_pvs(&self) -> impl Iterator<Item = &Pv> {
        let is_suspect = |node: &String| {
            !self.nodes.contains_key(node) || self.agents.get(node).is_some_and(|a| a.pools.iter().any(is_missing))
        };
        let suspects = self.pvs_by_node.0.iter().filter(move |(node, _)| is_suspect(node)).flat_map(|(_, ids)| ids);
        suspects.filter_map(|id| self.pvs.get(id)).filter(|pv| self.loss(pv).is_some())
    }

    /// The claim that names this PersistentVolume, and that it names by UID.
    pub fn bound_claim(&self, pv: &Pv) -> Option<&Claim> {
        self.claims.get(&pv.claim.as_ref()?.uid).filter(|claim| claim.is_bound_to(&pv.id))
    }

    /// Why nothing is deleted under these settings, if the brake is on.
    pub fn brake(&self, ledger: &Ledger, settings: &LostNodesSpec, now: Timestamp) -> Option<String> {
        let claimed = self.lost_pvs().filter(|pv| self.bound_claim(pv).is_some());
        let lost = claimed.filter_map(Pv::site).map(|site| site.node.as_str());
        let nodes: BTreeSet<_> = lost.chain(ledger.recent(LOST, settings.window(), now)).collect();
        (nodes.len() > settings.max_nodes as usize).then(|| {
            format!(
                "Berth deletes nothing, since {} nodes ({}) are lost or were within {}, and lostNodes.maxNodes is {}: \
                 bring them back, forget their volumes, or raise it",
                nodes.len(),
                Vec::from_iter(nodes.iter().copied().take(5)).join(", "),
                settings.window,
                settings.max_nodes
            )
        })
    }

    pub fn is_held(&self, ledger: &Ledger, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| node.hold == Some(true))
            || self.departed_holds.contains_key(node)
            || ledger.hold(node).is_some()
    }

    pub fn set_ledger(&mut self, _: (), new: Option<Ledger>) {
        self.ledger = new.unwrap_or_default();
        self.departed_holds.retain(|node, _| self.ledger.hold(node).is_none());
        self.wakes.holds = true;
        self.wakes.lost = true;
    }

    pub(super) fn note_hold(&mut self, name: &str, old: Option<&Node>, new: Option<&Node>) {
        let departed = old.filter(|old| old.hold == Some(true) && new.is_none_or(|new| new.uid != old.uid));
        if let Some(old) = departed.filter(|_| self.ledger.hold(name).is_none()) {
            self.departed_holds.insert(name.into(), old.uid.clone());
        }
        self.wakes.holds |= old.into_iter().chain(new).any(|node| node.hold.is_some());
    }

    /// What the ledger lacks. A Node that was registered again must say `false` to end its forerunner's hold.
    pub fn hold_changes(&self) -> LedgerChanges {
        let live = self.nodes.iter().filter_map(|(name, node)| match (node.hold, self.ledger.hold(name)) {
            (Some(true), recorded) if recorded != Some(&node.uid) => Some((name, Some(&node.uid))),
            (Some(false), Some(_)) => Some((name, None)),
            (None, Some(uid)) if uid == node.uid => Some((name, None)),
            _ => None,
        });
        let departed = self.departed_holds.iter().map(|(name, uid)| (name, Some(uid)));
        departed.chain(live).map(|(name, uid)| (ledger::key(HOLD, name), uid.cloned())).collect()
    }

    /// The fate of each lost volume depends on the others.
    pub fn wake_lost(&mut self) {
        let lost: Vec<_> = self.lost_pvs().map(|pv| pv.id.clone()).collect();
        self.wakes.storages |= !lost.is_empty();
        self.wakes.volumes.extend(lost);
    }
}
