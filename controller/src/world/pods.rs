//! Pods: the room that they take, and the claims that they wait for.

use super::World;
use crate::model::{Claim, Needs, Pod, Resources};

impl World {
    pub fn set_pod(&mut self, uid: String, new: Option<Pod>) {
        if self.pods.get(&uid) == new.as_ref() {
            return;
        }
        self.wake_claims_of(&uid);
        if let Some(old) = self.pods.remove(&uid) {
            self.file_pod(&uid, &old, false);
            if old.node.is_some() && new.is_none() {
                self.wake_pending();
            }
        }
        if let Some(new) = new {
            self.file_pod(&uid, &new, true);
            self.pods.insert(uid.clone(), new);
            self.wake_claims_of(&uid);
        }
    }

    fn file_pod(&mut self, uid: &String, pod: &Pod, present: bool) {
        let mark = |set: &mut std::collections::HashSet<String>| {
            if present { set.insert(uid.clone()) } else { set.remove(uid) }
        };
        if let Some(node) = &pod.node {
            let is_cordoned = |node: &crate::model::Node| node.cordoned || !node.cordoned_pools.is_empty();
            if !pod.claims.is_empty() && self.nodes.get(node).is_some_and(is_cordoned) {
                self.wakes.links.push(node.clone());
            }
            let requested = self.requested.entry(node.clone()).or_default();
            if present {
                requested.add(&pod.requests)
            } else {
                requested.take_away(&pod.requests)
            }
            if requested.get("pods") == 0 {
                self.requested.remove(node);
            }
        } else {
            mark(&mut self.unscheduled);
        }
        if !pod.repels.is_empty() {
            mark(&mut self.repelling);
        }
        for (needs, claim) in pod.needs.iter().flat_map(|needs| needs.claims.iter().map(move |claim| (needs, claim))) {
            let name = (needs.namespace.clone(), claim.clone());
            self.pods_by_claim.refile(uid, Some(&name).filter(|_| !present), Some(&name).filter(|_| present));
        }
    }

    pub(super) fn wake_claims_of(&mut self, pod: &str) {
        let Some(needs) = self.pods.get(pod).and_then(|pod| pod.needs.as_ref()) else { return };
        let claims = needs.claims.iter().filter_map(|name| self.claim_named(&needs.namespace, name));
        let pending: Vec<_> = claims.map(Claim::volume_id).filter(|id| self.pending.contains(id)).collect();
        self.wakes.volumes.extend(pending);
    }

    /// The pods that wait for a claim, with their UIDs. One that names its node comes first.
    pub fn pods_of(&self, claim: &Claim) -> Vec<(&str, &Pod, &Needs)> {
        let uids = self.pods_by_claim.get(&(claim.reference.namespace.clone(), claim.reference.name.clone()));
        let with_needs = |uid: &String| {
            let (uid, pod) = self.pods.get_key_value(uid)?;
            Some((uid.as_str(), pod, pod.needs.as_deref()?))
        };
        let mut pods: Vec<_> = uids.filter_map(with_needs).collect();
        pods.sort_by_key(|(_, pod, _)| pod.node.is_none());
        pods
    }

    /// A claim that no pod uses yet is nobody's concern.
    pub fn is_asked_for(&self, claim: &Claim) -> bool {
        claim.handed_over || !self.pods_of(claim).is_empty()
    }

    /// What the pods on a node ask for, together.
    pub fn requested(&self, node: &str) -> Option<&Resources> {
        self.requested.get(node)
    }

    /// The pods with claims that have no node yet.
    pub fn unscheduled_pods(&self) -> impl Iterator<Item = &Pod> {
        self.unscheduled.iter().filter_map(|uid| self.pods.get(uid))
    }

    /// The pods with required anti-affinity.
    pub fn repelling_pods(&self) -> impl Iterator<Item = &Pod> {
        self.repelling.iter().filter_map(|uid| self.pods.get(uid))
    }
}
