//! Claims: which wait for Berth, and which belong together.

use berth_shared::ids::{Uid, VolumeId};

use super::World;
use crate::{
    api::names::PROVISIONER,
    model::{Claim, Group},
};

impl World {
    pub fn set_claim(&mut self, uid: Uid, new: Option<Claim>) {
        if self.claims.get(&uid) == new.as_ref() {
            return;
        }
        let (id, old) = (VolumeId::for_claim(&uid), self.claims.remove(&uid));
        self.claims_by_class.refile(&uid, old.as_ref().map(|old| &old.class), new.as_ref().map(|new| &new.class));
        let Some(latest) = new.as_ref().or(old.as_ref()) else { return };
        let name = (latest.reference.namespace.clone(), latest.reference.name.clone());
        // A claim that has become unreadable no longer shows its volume.
        let bound = new.iter().chain(&old).map(Claim::volume).find(|bound| self.pvs.contains_key(bound));
        if let Some(bound) = bound {
            if new.is_none() && latest.keep {
                self.departed_keeps.insert(bound.clone(), uid.clone());
            }
            if new
                .as_ref()
                .and_then(|claim| claim.resize.as_ref())
                .is_some_and(|resize| resize.requested > resize.capacity)
            {
                self.growing.insert(bound.clone());
            } else {
                self.growing.remove(&bound);
            }
            self.wakes.volumes.push(bound);
        }
        // A relist can show a new claim before it drops an old one of the same name.
        if new.is_some() {
            self.claims_by_name.insert(name.clone(), uid.clone());
        } else if self.claims_by_name.get(&name) == Some(&uid) {
            self.claims_by_name.remove(&name);
        }
        let pods: Vec<_> = self.pods_by_claim.get(&name).cloned().collect();
        pods.iter().for_each(|pod| self.wake_claims_of(pod));

        // An adoption may wait for the claim that names its volume.
        let named = new.as_ref().map(Claim::volume);
        self.wakes.volumes.extend(named.filter(|id| self.nodes_by_wish.0.contains_key(id)));
        self.claims.extend(new.map(|new| (uid.clone(), new)));
        self.classify(&uid);
        if self.stored.contains_key(&id) {
            self.wakes.volumes.push(id);
        }
    }

    /// Files a claim as pending or not, and under its group. Both depend on its class and LocalStorage too.
    pub(super) fn classify(&mut self, uid: &Uid) {
        let (id, claim) = (VolumeId::for_claim(uid), self.claims.get(uid));
        let is_berths = |claim: &&Claim| {
            claim.handed_over || self.classes.get(&claim.class).is_some_and(|class| class.provisioner == PROVISIONER)
        };
        let claim = claim.filter(is_berths);
        let group = claim.and_then(|claim| {
            let group_by =
                self.storage_of(&claim.class).map(|(_, storage)| storage.spec.anti_affinity.group_by.as_slice());
            Group::of(&claim.reference.namespace, &claim.labels, group_by.unwrap_or_default())
        });
        if claim.is_some_and(Claim::wants_volume) {
            self.pending.insert(id.clone());
            self.wakes.volumes.push(id);
        } else if self.pending.remove(&id) {
            self.wakes.volumes.push(id);
        }

        let old = self.groups.remove(uid);
        if old != group {
            self.members.refile(uid, old.as_ref(), group.as_ref());
            let others = old.iter().flat_map(|old| self.members.get(old)).map(VolumeId::for_claim);
            self.wakes.volumes.extend(others.filter(|other| self.pending.contains(other)));
        }
        self.groups.extend(group.map(|group| (uid.clone(), group)));
    }

    pub(super) fn classify_claims_of(&mut self, class: &str) {
        self.claims_by_class.get(class).cloned().collect::<Vec<_>>().iter().for_each(|uid| self.classify(uid));
    }

    pub fn claim_named(&self, namespace: &str, name: &str) -> Option<&Claim> {
        self.claims.get(self.claims_by_name.get(&(namespace.into(), name.into()))?)
    }

    pub fn group_of(&self, claim: &Claim) -> Option<&Group> {
        self.groups.get(&claim.reference.uid)
    }

    /// A released volume has no claim, and so is in no group.
    pub fn members(&self, group: &Group) -> impl Iterator<Item = &Claim> + use<'_> {
        self.members.get(group).filter_map(|uid| self.claims.get(uid))
    }
}
