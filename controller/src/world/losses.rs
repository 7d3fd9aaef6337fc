//! Which volumes are lost, and what holds Berth back from acting on that.

use std::collections::BTreeSet;

use berth_shared::proto::{Pool, PoolState};
use k8s_openapi::jiff::Timestamp;

use super::World;
use crate::{
    api::{
        LostNodesSpec,
        names::ledger::{self, HOLD, LAPSED, LOST},
    },
    model::{Claim, Ledger, LedgerChanges, Node, Pv, Wish},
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
        let site = pv.site().filter(|_| !pv.is_finished() && pv.import.is_none() && pv.damage.is_none())?;
        if !self.nodes.contains_key(&site.node) {
            return self.nodes_by_hostname.get(&pv.hostname).next().is_none().then_some(Loss::Node);
        }
        self.agent(&site.node).ok()?.pool(&site.pool).filter(|pool| is_missing(pool))?;
        // If another pool has the volume, the PersistentVolume's annotation is wrong.
        let is_in_other_pool = self.stored(&pv.id).iter().any(|volume| {
            volume.site.pool != site.pool && volume.pv_uid.as_ref() == Some(&pv.uid) && self.reach(&volume.site).is_ok()
        });
        (self.moved_to(pv).is_none() && !is_in_other_pool).then_some(Loss::Disk)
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
        let old = std::mem::replace(&mut self.ledger, new.unwrap_or_default());
        let is_news = |id: &String| old.is_node_local(id) != self.ledger.is_node_local(id);
        let concerned = self.nodes_by_pool.0.iter().filter(|(id, _)| is_news(id)).flat_map(|(_, nodes)| nodes);
        self.wakes.links.extend(concerned.cloned());
        self.wakes.volumes.extend(self.nodes_by_wish.0.keys().cloned());
        self.departed_holds.retain(|node, _| self.ledger.hold(node).is_none());
        self.wakes.ledger = true;
        self.wakes.lost = true;
    }

    pub(super) fn note_hold(&mut self, name: &str, old: Option<&Node>, new: Option<&Node>) {
        let departed = old.filter(|old| old.hold == Some(true) && new.is_none_or(|new| new.uid != old.uid));
        if let Some(old) = departed.filter(|_| self.ledger.hold(name).is_none()) {
            self.departed_holds.insert(name.into(), old.uid.clone());
        }
        self.wakes.ledger |= old.into_iter().chain(new).any(|node| node.hold.is_some());
    }

    /// What the ledger lacks, and what it no longer needs.
    pub fn ledger_changes(&self) -> LedgerChanges {
        let mut changes = self.hold_changes();
        changes.extend(self.node_local_changes());
        changes.extend(self.withdrawn_purges().map(|key| (key.clone(), None)));
        changes
    }

    /// The keys of the lapsed purges that their Nodes no longer ask for. A Node that is gone may be restored.
    fn withdrawn_purges(&self) -> impl Iterator<Item = &String> {
        self.ledger.entries.keys().filter(|key| {
            let Some((id, name)) = key.strip_prefix(LAPSED).and_then(|rest| rest.split_once('.')) else { return false };
            let is_asked_for = |(of, wish): &(berth_shared::ids::VolumeId, Wish)| {
                matches!(wish, Wish::Purge { token } if of.as_str() == id && self.ledger.has_lapsed(name, of, token))
            };
            self.nodes.get(name).is_some_and(|node| !node.wishes.iter().any(is_asked_for))
        })
    }

    /// A Node that was registered again must say `false` to end its forerunner's hold.
    fn hold_changes(&self) -> LedgerChanges {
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
