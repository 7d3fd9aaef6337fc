//! The rules of Kubernetes that the decisions rest on: versions, UIDs, finalizers and binding.

use std::{collections::BTreeMap, rc::Rc};

use berth_shared::ids::{Uid, VolumeId};

use crate::model::{Claim, Ledger, Node, Phase, Pv, Resize};

#[derive(Clone, Default, PartialEq)]
pub struct Objects {
    pub claims: BTreeMap<Uid, Claim>,
    pub pvs: BTreeMap<VolumeId, Pv>,
    pub nodes: BTreeMap<String, Node>,
    pub ledger: Ledger,
}

#[derive(Default)]
pub struct Store {
    pub now: Objects,
    /// Every state so far. A cache is somewhere along it, at another place for each kind.
    pub history: Vec<Rc<Objects>>,
    counter: u64,
}

impl Store {
    pub fn fresh(&mut self) -> String {
        self.counter += 1;
        self.counter.to_string()
    }

    /// Ends a write: what has changed gets a new version.
    pub fn commit(&mut self) {
        let (last, version) = (self.history.last().cloned().unwrap_or_default(), self.fresh());
        self.now.pvs.retain(|_, pv| !pv.is_finished() || pv.phase == Phase::Bound);
        for pv in self.now.pvs.values_mut().filter(|pv| last.pvs.get(&pv.id) != Some(pv)) {
            pv.resource_version.clone_from(&version);
        }
        for claim in self.now.claims.values_mut().filter(|claim| last.claims.get(&claim.reference.uid) != Some(claim)) {
            claim.resource_version.clone_from(&version);
        }
        if self.now != *last {
            self.history.push(self.now.clone().into());
        }
    }

    /// Fails if there is one of its name.
    pub fn create(&mut self, pv: Pv) -> bool {
        let (uid, is_new) = (format!("pv{}", self.fresh()).parse().unwrap(), !self.now.pvs.contains_key(&pv.id));
        self.now.pvs.entry(pv.id.clone()).or_insert(Pv { uid, phase: Phase::Other, abandoned: false, ..pv });
        is_new
    }

    /// The PersistentVolume, if it is still as it was seen.
    pub fn unchanged(&mut self, seen: &Pv) -> Option<&mut Pv> {
        self.now
            .pvs
            .get_mut(&seen.id)
            .filter(|pv| (&pv.uid, &pv.resource_version) == (&seen.uid, &seen.resource_version))
    }

    pub fn claim_of(&self, pv: &Pv) -> Option<&Claim> {
        self.now.claims.get(&pv.claim.as_ref()?.uid).filter(|claim| claim.may_use(&pv.id))
    }

    /// One pass of the volume controller.
    pub fn bind(&mut self) {
        for pv in self.now.pvs.values_mut() {
            let is_named = |claim: &&mut Claim| match (&pv.claim, &pv.reserved_for) {
                (Some(named), _) => *named == claim.reference,
                (None, reserved) => reserved.as_ref().is_some_and(|(_, name)| *name == claim.reference.name),
            };
            match self.now.claims.values_mut().filter(|claim| claim.may_use(&pv.id)).find(is_named) {
                Some(claim) if pv.deleting && claim.volume_name.is_none() => {}
                Some(claim) => {
                    (pv.phase, pv.claim, pv.reserved_for) = (Phase::Bound, Some(claim.reference.clone()), None);
                    claim.volume_name = Some(pv.id.to_string());
                    claim.resize.get_or_insert(Resize {
                        requested: pv.size,
                        capacity: pv.size,
                        conditions: Vec::new(),
                    });
                }
                None if pv.claim.is_some() => pv.phase = Phase::Released,
                None => {}
            }
        }
    }
}
