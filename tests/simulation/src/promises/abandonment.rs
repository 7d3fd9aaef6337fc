//! When Berth may give up a volume whose node or disk is gone, and delete its claim.

use std::collections::{BTreeMap, BTreeSet};

use berth_controller::api::names;
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::verdict::{Promise::UnseenIsNotGone, Verdict, require};
use crate::{
    api::{object::Object, server::ApiServer},
    counts::{Counts, Occurrence},
    manifests::LOST_NODE_DELAY,
    node::Node,
    objects::{bound_claim, claim_key, node_key, node_of, pv_key},
};

#[derive(Default)]
pub struct Losses {
    /// Since when a node's Node or disk has been gone, as far as a controller may believe.
    gone_since: BTreeMap<String, Timestamp>,
    /// The nodes on which Berth has given up a claim's volume.
    acted_on: BTreeSet<String>,
}

impl Losses {
    pub fn observe(&mut self, api: &ApiServer, nodes: &[Node]) {
        for node in nodes.iter().filter(|node| is_gone(api, node)) {
            self.gone_since.entry(node.name.into()).or_insert(api.now);
        }
    }

    /// A hung agent has not reported its disk's return.
    pub fn note_caught_up(&mut self, api: &ApiServer, nodes: &[Node]) {
        for node in nodes.iter().filter(|node| !is_gone(api, node) && !node.is_hung) {
            self.gone_since.remove(node.name);
        }
    }

    /// A PV with no data may be from a backup, and name a pool that no longer exists.
    pub fn check_abandonment(
        &mut self,
        api: &ApiServer,
        pv: &Value,
        is_kept: bool,
        has_data: bool,
        counts: &mut Counts,
    ) -> Verdict {
        let (name, node) = (pv.name(), node_of(pv));
        let is_due = self.gone_since.get(node).is_some_and(|since| *since + LOST_NODE_DELAY <= api.now);
        require!(UnseenIsNotGone, is_due || !has_data, "{name} is given up before its node or disk was gone for long");
        require!(UnseenIsNotGone, !is_kept, "{name} is given up although it is to be kept");
        if bound_claim(api, pv).is_some() {
            self.acted_on.insert(node.into());
            require!(UnseenIsNotGone, self.acted_on.len() <= 1, "claims are given up on more nodes than maxNodes");
        }
        let has_node = api.get(&node_key(node)).is_ok();
        counts.add(if has_node { Occurrence::AbandonedWithDisk } else { Occurrence::AbandonedWithNode });
        Ok(())
    }
}

/// A disk whose pool ID is damaged is not gone.
fn is_gone(api: &ApiServer, node: &Node) -> bool {
    api.get(&node_key(node.name)).is_err() || !node.disk.is_mounted
}

/// A pod has the name of its claim.
pub fn check_pod_deletion(api: &ApiServer, pod: &Value) -> Verdict {
    let has_claim = api.get(&claim_key(pod.name())).is_ok_and(|claim| !claim.is_deleting());
    require!(UnseenIsNotGone, !has_claim, "pod {} is deleted, and its claim is not", pod.name());
    Ok(())
}

pub fn check_claim_deletion(api: &ApiServer, claim: &Value) -> Verdict {
    let pv = api.get(&pv_key(claim.text("/spec/volumeName")));
    let is_abandoned = pv.is_ok_and(|pv| pv.annotation(names::ABANDONED) == Some(pv.uid()));
    require!(UnseenIsNotGone, is_abandoned, "claim {} is deleted, and its volume is not given up", claim.name());
    require!(UnseenIsNotGone, claim.annotation(names::KEEP).is_none(), "the kept claim {} is deleted", claim.name());
    Ok(())
}
