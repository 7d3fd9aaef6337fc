//! One controller: its stale world, the real decisions, and each action as the requests that it is made of.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use berth_shared::{
    bytes::Bytes,
    ids::VolumeId,
    proto::{self, clean_request::Condition},
};
use k8s_openapi::api::core::v1::PersistentVolume;

use super::{
    Model,
    host::Call,
    store::{Objects, Store},
};
use crate::{
    life::{
        clock::Clock,
        decide::{Action, Adoption, lost},
        provision::Target,
        reclaim::clean_request,
    },
    model::{Phase, Pv, Site},
    placement::{Decision, History, place},
    world::World,
};

/// One request. It returns whether its action goes on.
pub type Step = Box<dyn Fn(&mut Model) -> bool>;

#[derive(Default)]
pub struct Leader {
    pub world: World,
    pub clocks: BTreeMap<VolumeId, Clock>,
    pub tasks: BTreeMap<VolumeId, VecDeque<Step>>,
    /// How far each of four watches has come in the store's history.
    seen: [Option<usize>; 4],
}

fn differences<K: Ord + Clone, V: Clone + PartialEq>(
    old: &BTreeMap<K, V>,
    new: &BTreeMap<K, V>,
) -> Vec<(K, Option<V>)> {
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).filter(|key| old.get(key) != new.get(key)).collect();
    keys.into_iter().map(|key| (key.clone(), new.get(key).cloned())).collect()
}

impl Leader {
    /// Lists a kind, or shows it at most so many more states.
    pub fn watch(&mut self, store: &Store, kind: usize, count: usize) {
        let (world, last) = (&mut self.world, store.history.len() - 1);
        for at in self.seen[kind].map_or(last..=last, |seen| seen + 1..=last.min(seen.saturating_add(count))) {
            let (none, new) = (Objects::default(), &store.history[at]);
            let old = self.seen[kind].replace(at).map_or(&none, |seen| &store.history[seen]);
            match kind {
                0 => differences(&old.claims, &new.claims).into_iter().for_each(|(k, v)| world.set_claim(k, v)),
                1 => differences(&old.pvs, &new.pvs).into_iter().for_each(|(k, v)| world.set_pv(k, v)),
                2 => differences(&old.nodes, &new.nodes).into_iter().for_each(|(k, v)| world.set_node(k, v)),
                _ => world.set_ledger((), Some(new.ledger.clone())),
            }
        }
        world.wakes = Default::default();
    }
}

fn call(site: &Site, call: Call) -> Step {
    let node = site.node.clone();
    Box::new(move |model| model.call(&node, &call).is_some())
}

fn clean(id: &VolumeId, site: &Site, condition: Condition) -> Step {
    call(site, Call::Clean(clean_request(id, site, condition)))
}

/// A write with the version that was seen as its precondition.
fn change(seen: &Pv, change: impl Fn(&mut Pv) + 'static) -> Step {
    let seen = seen.clone();
    Box::new(move |model| model.store.unchanged(&seen).map(&change).is_some())
}

fn drop_finalizer(seen: &Pv, protection_too: bool) -> Step {
    let seen = seen.clone();
    Box::new(move |model| {
        let Some(pv) = model.store.now.pvs.get_mut(&seen.id).filter(|pv| pv.uid == seen.uid) else { return false };
        (pv.has_finalizer, pv.phase) = (false, if protection_too { Phase::Other } else { pv.phase });
        true
    })
}

fn is_unclaimed(pv: &Pv) -> Step {
    let pv = pv.clone();
    Box::new(move |model| model.store.claim_of(&pv).is_none())
}

fn save(mut manifest: PersistentVolume) -> Step {
    (manifest.metadata.uid, manifest.metadata.resource_version) = (Some("new".into()), Some("0".into()));
    let pv = Pv::from_object(manifest).unwrap();
    Box::new(move |model| model.store.create(pv.clone()))
}

/// The requests of an action, in the order and under the conditions that `Task` makes them.
pub fn steps(world: &mut World, leader: usize, id: &VolumeId, action: Action) -> Vec<Step> {
    let id = id.clone();
    match action {
        Action::Nothing | Action::Wait(_) | Action::Delay(..) | Action::Resume(_) | Action::Import(..) => Vec::new(),
        Action::Provision(claim) => {
            let Decision::Place(mut plan) = place(world, &claim, &History::default()) else { return Vec::new() };
            let (order, site) = plan.remove(0);
            let target = Target::reserve(world, order, site);
            world.release(&id);
            let path = format!("{}/volumes/{id}/data", target.pool_path);
            let volume = proto::Volume {
                id: id.to_string(),
                layout: proto::Layout::Directory.into(),
                path,
                size_bytes: target.request().size_bytes,
                ..Default::default()
            };
            vec![call(&target.site, Call::Prepare(target.request())), save(target.manifest(&volume))]
        }
        Action::Commit(pv, site) => {
            let commit = call(&site, Call::Commit(pv.commit_request(&site)));
            vec![Box::new(move |model| model.store.now.pvs.get(&id).is_some_and(|live| live.uid == pv.uid)), commit]
        }
        Action::RecordKeep(pv, claim) => vec![change(&pv, move |pv| pv.kept_by_claim = claim.is_some())],
        Action::Refresh(pv, refresh) => vec![change(&pv, move |pv| pv.cleanup = refresh.cleanup.clone().map(Box::new))],
        Action::LapsePurge { node, token, .. } => vec![Box::new(move |model| {
            model.store.now.ledger.entries.extend([crate::model::Ledger::lapsed_purge(&node, &id, &token)]);
            true
        })],
        Action::RollBack(site, claim) => {
            let clean = clean(&id, &site, Condition::OnlyIfUncommitted(true));
            let is_unwanted = move |model: &mut Model| {
                let claimed = model.store.now.claims.get(&claim.uid).is_some_and(|claim| claim.may_use(&id));
                !model.store.now.pvs.get(&id).map_or(claimed, |pv| pv.site() == Some(&site))
            };
            vec![Box::new(is_unwanted), clean]
        }
        Action::Reclaim(pv, site) => {
            let (seen, delete) = (pv.clone(), change(&pv, |pv| pv.deleting = true));
            let point_of_no_return = move |model: &mut Model| {
                model.note_if_given_up(&seen);
                delete(model)
            };
            let wipe = clean(&id, &site, Condition::PvUid(pv.uid.to_string()));
            vec![is_unclaimed(&pv), Box::new(point_of_no_return), wipe, drop_finalizer(&pv, false)]
        }
        Action::LetGo(pv) => vec![change(&pv, |pv| pv.has_finalizer = false)],
        Action::Grow(growth) => vec![Box::new(move |model| {
            let grown = model.call(&growth.site.node, &Call::Expand(growth.request(growth.resize.requested, false)));
            grown.is_some_and(|volume| change(&growth.pv, move |pv| pv.size = Bytes(volume.size_bytes))(model))
        })],
        Action::FinishGrowth(growth, _) => vec![Box::new(move |model| {
            let claim = model.store.now.claims.get_mut(&growth.claim.reference.uid);
            claim.and_then(|claim| claim.resize.as_mut()).map(|resize| resize.capacity = growth.pv.size).is_some()
        })],
        Action::Abandon(pv) => {
            let mark = change(&pv, |pv| (pv.abandoned, pv.reclaim_policy) = (true, "Retain".into()));
            let confirm = move |model: &mut Model| {
                let (now, node) = (model.now(leader, &id), &pv.site().unwrap().node);
                let (world, live) = (&model.leaders[leader].world, &model.store.now);
                let claim = world.bound_claim(&pv);
                if claim != model.store.claim_of(&pv)
                    || live.nodes.contains_key(node)
                    || lost::decide(world, &live.ledger, &pv, now) != Some(Action::Abandon(pv.clone()))
                {
                    return false;
                }
                let changes = live.ledger.note(claim.map(|_| node.as_str()), None, super::WINDOW, now.time);
                model.check_abandonment(&pv);
                model.store.now.ledger.entries.extend(changes.into_iter().filter_map(|(key, at)| Some((key, at?))));
                true
            };
            vec![Box::new(confirm), mark]
        }
        Action::Retire(pv) => vec![Box::new(move |model| match model.store.claim_of(&pv).cloned() {
            Some(claim) if claim.is_bound_to(&id) => {
                !claim.keep && model.store.now.claims.remove(&claim.reference.uid).is_some()
            }
            _ => change(&pv, |pv| (pv.has_finalizer, pv.deleting) = (!pv.deleting, true))(model),
        })],
        Action::Retain(pv) => vec![change(&pv, |pv| pv.reclaim_policy = "Retain".into())],
        Action::Adopt(Adoption::Drop(pv, under_claim)) => {
            let check = (!under_claim).then(|| is_unclaimed(&pv));
            check.into_iter().chain([change(&pv, |pv| pv.deleting = true), drop_finalizer(&pv, true)]).collect()
        }
        Action::Adopt(Adoption::Create(_, manifest)) => vec![save(*manifest)],
        Action::Adopt(Adoption::Swap(pv, site, previous, claim)) => {
            let (previous_pv_uid, claim) = (previous.to_string(), Some(claim.to_proto()));
            vec![call(&site, Call::Commit(proto::CommitRequest { previous_pv_uid, claim, ..pv.commit_request(&site) }))]
        }
        Action::Purge(site, owner) => {
            let wipe = clean(&id, &site, Condition::PvUid(owner.to_string()));
            vec![Box::new(move |model| model.store.now.pvs.get(&id).is_none_or(|pv| pv.site() != Some(&site))), wipe]
        }
    }
}
