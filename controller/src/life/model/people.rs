//! What users and admins do, and what befalls the cluster.

use berth_shared::{ids::VolumeId, proto::VolumeState};
use serde_json::{from_value, json};

use super::{DELAY, Model};
use crate::{
    api::names::k8s,
    model::{Claim, ClaimRef, Node, Pv, Wish},
};

impl Model {
    pub(super) fn register(&mut self, name: &str) {
        let node = json!({
            "metadata": {"uid": self.store.fresh(), "labels": {k8s::HOSTNAME: name}},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        self.store.now.nodes.insert(name.into(), Node::from_object(from_value(node).unwrap()));
    }

    /// Returns what was done.
    pub(super) fn act(&mut self) -> Option<String> {
        let (name, node) = (format!("c{}", self.random.u8(..5)), self.random.usize(..self.hosts.len()));
        let claim = self.random.choice(self.store.now.claims.keys().cloned());
        let pv = self.random.choice(self.store.now.pvs.keys().cloned());
        let (uid, objects) = (format!("u{}", self.store.fresh()).parse().unwrap(), &mut self.store.now);
        let (choice, host) = (self.random.u8(..40), self.hosts[node].name.clone());
        let is_spared = |deed: u8| self.spared >> deed & 1 == 1;
        let what = match choice {
            12..18 if is_spared(0) => return None,
            18..36 if is_spared(choice) => return None,
            30..34 if is_spared(1) && !objects.nodes.contains_key(&host) => return None,
            0..12 if objects.claims.values().all(|claim| claim.reference.name != name) => {
                let mut claim = Claim::example(ClaimRef { namespace: "db".into(), name: name.clone(), uid });
                (claim.request.as_mut().unwrap().size, claim.keep) = (self.unit, self.random.u8(..8) == 0);
                objects.claims.insert(claim.reference.uid.clone(), claim);
                "create a claim"
            }
            0..12 if is_spared(0) => return None,
            0..18 => objects.claims.remove(claim.as_ref()?).map(|_| "delete a claim")?,
            18..21 => {
                objects.claims.get_mut(claim.as_ref()?)?.resize.as_mut()?.requested += self.unit;
                "grow a claim"
            }
            21..23 => {
                let pv = objects.pvs.get_mut(pv.as_ref()?)?;
                pv.reclaim_policy = if pv.reclaim_policy == "Delete" { "Retain" } else { "Delete" }.into();
                "change a policy"
            }
            23 => objects.pvs.get_mut(pv.as_ref()?).map(|pv| pv.deleting = true).map(|()| "delete a PV")?,
            24 => {
                let backup = self.random.choice(&self.store.history)?.pvs.values().next()?.clone();
                self.excused.insert(backup.id.clone());
                self.store.create(Pv { deleting: false, has_finalizer: true, ..backup }).then_some("restore a PV")?
            }
            25 if self.random.u8(..4) == 0 => {
                let snapshot = (**self.random.choice(&self.store.history)?).clone();
                self.excused
                    .extend(self.store.history.iter().flat_map(|past| past.claims.keys()).map(VolumeId::for_claim));
                self.store.now = snapshot;
                self.store.commit();
                (self.late_calls, self.gone_since, self.acted_on) = Default::default();
                (0..2).for_each(|leader| self.start_leader(leader));
                "restore etcd"
            }
            25..30 => {
                let volumes = self.hosts[node].info().volumes;
                let volume = self.random.choice(volumes).filter(|volume| volume.state() == VolumeState::Committed)?;
                let (id, token) = (volume.id.parse::<VolumeId>().unwrap(), volume.pv_uid.clone());
                let wish = match choice {
                    25 | 26 if !objects.pvs.contains_key(&id) => {
                        self.given_up.insert(token.clone());
                        Wish::Purge { token }
                    }
                    _ => Wish::Adopt { namespace: "db".into(), claim: name.clone(), token },
                };
                self.excused.insert(id.clone());
                objects.nodes.get_mut(&host)?.wishes = vec![(id, wish)];
                "wish"
            }
            30 | 31 if objects.nodes.remove(&host).is_some() => {
                self.gone_since.entry(host.clone()).or_insert(self.elapsed);
                "delete a Node"
            }
            30..34 if !objects.nodes.contains_key(&host) => {
                self.register(&host);
                "register a Node"
            }
            32..35 if choice == 34 || !self.hosts[node].is_mounted => {
                self.hosts[node].remount();
                "unmount or mount a disk"
            }
            35 => {
                self.hosts[node].restart();
                "restart an agent"
            }
            _ => {
                self.pass_time(DELAY * 2 / 3);
                "let time pass"
            }
        };
        Some(format!("{what}: {name} {host} {claim:?} {pv:?}"))
    }
}
