//! The promises, stated without the code that keeps them.

use std::fs;

use berth_shared::{
    ids::VolumeId,
    proto::{Volume, VolumeState},
};

use super::{DELAY, Model};
use crate::{
    life::decide::Action,
    model::{Phase, Pv},
    placement::{Decision, History, place},
};

impl Model {
    /// Berth is about to delete this PersistentVolume. That counts only if its owner has really given it up.
    pub(super) fn note_if_given_up(&mut self, seen: &Pv) {
        let Some(pv) = self.store.unchanged(seen).cloned() else { return };
        let is_due = self.released_since.get(&pv.uid).is_some_and(|since| self.elapsed - *since >= DELAY);
        let has_data = self.data.keys().any(|(_, id)| id == pv.id.as_str());
        if self.store.claim_of(&pv).is_none()
            && pv.reclaim_policy == "Delete"
            && !pv.kept_by_claim
            && (is_due || !has_data)
        {
            self.given_up.insert(pv.uid.to_string());
        }
    }

    pub(super) fn check_abandonment(&mut self, pv: &Pv) {
        let node = &pv.site().unwrap().node;
        assert!(
            self.gone_since.get(node).is_none_or(|since| self.elapsed - *since >= DELAY),
            "given up before the delay"
        );
        if let Some(claim) = self.store.claim_of(pv) {
            assert!(!claim.keep, "a claim that is to be kept was given up");
            self.acted_on.insert(node.clone());
            assert!(self.acted_on.len() <= 1, "more nodes were acted on than maxNodes");
        }
    }

    /// What must hold after every step. Tenants write here too, as soon as they can.
    pub(super) fn check_safety(&mut self) {
        for pv in self.store.now.pvs.values() {
            if pv.phase == Phase::Released {
                self.released_since.entry(pv.uid.clone()).or_insert(self.elapsed);
            }
            let is_kept = pv.reclaim_policy != "Delete" || pv.kept_by_claim || pv.claim.is_none();
            self.excused.extend(is_kept.then(|| pv.id.clone()));
        }
        for (n, host) in self.hosts.iter().enumerate() {
            let info = host.info();
            let promised: u64 = info.volumes.iter().map(|volume| volume.size_bytes).sum();
            assert!(promised <= self.capacity, "bytes are promised twice on {}", host.name);
            for volume in info.volumes.iter().filter(|volume| volume.state() == VolumeState::Committed) {
                let (key, file) = ((n, volume.id.clone()), host.file(&volume.id));
                let pv = self.store.now.pvs.get(&volume.id.parse().unwrap());
                let is_in_use = pv.is_some_and(|pv| pv.phase == Phase::Bound && pv.site().unwrap().node == host.name);
                if is_in_use && !self.data.contains_key(&key) {
                    assert!(!file.exists(), "a new tenant reads old bytes");
                    fs::write(&file, &volume.id).unwrap();
                }
                if is_in_use || self.data.contains_key(&key) {
                    self.data.insert(key, volume.pv_uid.clone());
                }
            }
        }
        self.data.retain(|(n, id), owner| {
            let is_intact = fs::read_to_string(self.hosts[*n].file(id)).is_ok_and(|content| content == *id);
            assert!(
                is_intact || self.given_up.contains(owner),
                "{id} is destroyed, and its owner {owner} did not give it up"
            );
            self.wiped += usize::from(!is_intact);
            is_intact
        });
    }

    /// What must hold once the faults have ended and one leader has nothing left to do.
    pub(super) fn check_rest(&mut self) {
        let volumes: Vec<(String, Volume)> = self
            .hosts
            .iter()
            .flat_map(|h| h.info().volumes.into_iter().map(|volume| (h.name.clone(), volume)))
            .collect();
        for (node, volume) in &volumes {
            let id: VolumeId = volume.id.parse().unwrap();
            let pv = self.store.now.pvs.get(&id).filter(|pv| pv.site().unwrap().node == *node);
            let is_awaited =
                self.store.now.claims.contains_key(&id.claim_uid()) && volume.state() == VolumeState::Prepared;
            let is_named = pv.is_some_and(|pv| pv.uid.as_str() == volume.pv_uid);
            let is_orphan = self.excused.contains(&id) && volume.state() == VolumeState::Committed;
            assert!(is_named || is_orphan || is_awaited, "{id} has leaked on {node}: {volume:?}");
        }
        for claim in self.store.now.claims.clone().values().filter(|claim| !self.excused.contains(&claim.volume_id())) {
            let copies = volumes.iter().filter(|(_, volume)| claim.is_bound_to(&volume.id.parse().unwrap())).count();
            let waits = matches!(place(&self.leaders[0].world, claim, &History::default()), Decision::Wait(_));
            let is_adopter = !claim.may_use(&claim.volume_id());
            let has_pv = self.store.now.pvs.get(&claim.volume_id()).is_some_and(|pv| pv.deleting);
            assert!(
                copies == 1 || is_adopter || claim.volume_name.is_none() && (waits || has_pv),
                "{claim:?} has {copies} volumes"
            );
        }
        for pv in self.store.now.pvs.clone().values().filter(|pv| pv.phase == Phase::Released) {
            let is_kept = pv.reclaim_policy != "Delete" || pv.kept_by_claim;
            assert!(
                is_kept || matches!(self.decide(0, &pv.id), Action::Wait(_)),
                "{pv:?} is stuck, and does not say why"
            );
        }
    }
}
