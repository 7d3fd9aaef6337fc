//! What a volume needs next: a pure function of its claim, its PersistentVolume and what the agents have.

pub mod lost;
mod orphan;
mod release;

use std::time::Duration;

use berth_shared::{
    identifiers::Identifiers,
    ids::{Uid, VolumeId},
    proto::{self, VolumeState},
};

pub use orphan::Adoption;

use super::{clock::Now, expand::Growth};
use crate::{
    api::{CleanupSpec, names},
    events::{Notice, Reason},
    model::{Claim, ClaimRef, Damage, Import, Phase, Pv, Resize, Site, Stored, Workload},
    world::World,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Nothing,
    /// Nothing can be done until something changes.
    Wait(Notice),
    /// Likewise, or until so much time has passed.
    Delay(Notice, Duration),
    Provision(Claim),
    Commit(Pv, Site),
    /// Record on the PersistentVolume that this claim wants the data kept, or that none does.
    RecordKeep(Pv, Option<Uid>),
    /// Bring its copies up to date, so that they outlive the LocalStorage and the node's records.
    Refresh(Pv, Refresh),
    /// Remove an uncommitted volume, if live reads confirm that nothing wants it.
    RollBack(Site, ClaimRef),
    /// Delete the PersistentVolume, wipe its volume, and drop its finalizer.
    Reclaim(Pv, Site),
    /// Drop the finalizer and keep the data.
    LetGo(Pv),
    /// Grow the volume and its PersistentVolume.
    Grow(Box<Growth>),
    /// See to the filesystem and the claim's status, with the workload that is scaled down for it.
    FinishGrowth(Box<Growth>, Option<Workload>),
    /// Restore a workload's replica count.
    Resume(Workload),
    /// Mark a lost volume as given up, if live reads confirm the loss.
    Abandon(Pv),
    /// Delete what belongs to a volume that was given up.
    Retire(Pv),
    Retain(Pv),
    Adopt(Adoption),
    /// Wipe the orphan whose record has this UID.
    Purge(Site, Uid),
    /// Record that the purge which this node asks for is never carried out.
    LapsePurge {
        node: String,
        token: String,
        why: &'static str,
    },
    /// Have the agent record another provisioner's volume at this path, or else drop that record.
    Import(Pv, Site, Option<String>),
}

/// What a PersistentVolume's annotations lack.
#[derive(Clone, Debug, PartialEq)]
pub struct Refresh {
    pub cleanup: Option<CleanupSpec>,
    pub identifiers: Option<Identifiers>,
}

pub fn decide(world: &World, id: &VolumeId, now: Now) -> Action {
    // This comes first, so that the PersistentVolume that a purge was refused for cannot go before it.
    if let Some(lapse) = orphan::lapse_purge(world, id) {
        return lapse;
    }
    match decide_for_volume(world, id, now) {
        waiting @ (Action::Nothing | Action::Wait(_) | Action::Delay(..)) => refresh(world, id).unwrap_or(waiting),
        action => action,
    }
}

fn refresh(world: &World, id: &VolumeId) -> Option<Action> {
    let is_settled = |pv: &&Pv| !pv.is_finished() && pv.import.is_none() && pv.damage.is_none();
    let pv = world.pvs.get(id).filter(is_settled)?;
    // An agent shows a volume on a ready device only if the device agrees with its record.
    let site = pv.site().filter(|site| pv.is_device() && world.is_stored_at(id, site));
    let shown = site.and_then(|site| world.reach(site).ok()?.device.as_ref()).map(|device| &device.identifiers);
    let identifiers = shown.filter(|shown| !shown.is_empty() && Some(*shown) != pv.identifiers.as_deref()).cloned();
    let cleanup = world.stale_cleanup(pv);
    (cleanup.is_some() || identifiers.is_some()).then(|| Action::Refresh(pv.clone(), Refresh { cleanup, identifiers }))
}

/// What the volume itself needs, apart from what Berth only has to write down.
pub fn decide_for_volume(world: &World, id: &VolumeId, now: Now) -> Action {
    let pv = world.pvs.get(id);
    let own_claim = world.claims.get(&id.claim_uid());
    let unwanted = |volume: &&Stored| match pv {
        Some(pv) => pv.site().is_some_and(|site| !world.may_be_one_pool(site, &volume.site)),
        None => own_claim.is_none_or(|claim| !claim.may_use(id)),
    };
    let stray = world.stored(id).iter().filter(|volume| volume.state == VolumeState::Prepared).filter(unwanted);
    let roll_back = stray
        .filter(|volume| world.reach(&volume.site).is_ok())
        .find_map(|volume| Some(Action::RollBack(volume.site.clone(), volume.claim.clone()?)));

    let action = match (pv, own_claim) {
        (Some(pv), _) => tend(world, pv, now),
        (None, Some(claim)) if world.pending.contains(id) && world.is_asked_for(claim) => {
            Action::Provision(claim.clone())
        }
        (None, _) => Action::Nothing,
    };
    let action = match (action, orphan::adopt(world, id)) {
        (action @ (Action::Retain(_) | Action::Retire(_)), _) | (action, None) => action,
        // An adoption that waits holds up only what would end the volume.
        (
            action @ (Action::Commit(..) | Action::RecordKeep(..) | Action::LetGo(_) | Action::Provision(_)),
            Some(Action::Wait(_)),
        )
        | (action @ (Action::Grow(_) | Action::FinishGrowth(..)), Some(Action::Wait(_))) => action,
        (_, Some(adoption)) => adoption,
    };
    let action = match action {
        Action::Nothing => orphan::tend(world, id).unwrap_or(action),
        action => action,
    };
    let in_hand = match &action {
        Action::FinishGrowth(_, workload) => workload.as_ref(),
        _ => None,
    };
    if let Some(workload) = world.paused_for(id).find(|workload| Some(*workload) != in_hand) {
        return Action::Resume(workload.clone());
    }
    match (action, roll_back) {
        (Action::Nothing | Action::Wait(_) | Action::Delay(..), Some(roll_back)) => roll_back,
        (action, _) => action,
    }
}

fn wait(pv: &Pv, reason: Reason, message: String) -> Action {
    Action::Wait(Notice { about: pv.to_reference(), reason, message })
}

fn tend(world: &World, pv: &Pv, now: Now) -> Action {
    if pv.is_finished() {
        return Action::Nothing;
    }
    let leave_alone =
        |damage| wait(pv, Reason::VolumeConditionAbnormal, format!("Berth leaves the volume alone: {damage}"));
    if let Some(damage) = pv.damage.as_ref().filter(|damage| matches!(damage, Damage::Object(_)) || pv.import.is_some())
    {
        return leave_alone(damage);
    }
    match (&pv.import, pv.site()) {
        (None, _) => {}
        _ if pv.abandoned => {}
        _ if pv.deleting && pv.phase != Phase::Bound => return Action::LetGo(pv.clone()),
        (Some(Import::Wanted(path)), Some(site)) => {
            return Action::Import(pv.clone(), site.clone(), Some(path.clone()));
        }
        (Some(Import::Unwanted), Some(site)) => return Action::Import(pv.clone(), site.clone(), None),
        _ => {
            return wait(
                pv,
                Reason::VolumeFailedImport,
                "Berth leaves it alone: finish with kubectl berth import --undo".into(),
            );
        }
    }
    if pv.abandoned {
        return if pv.reclaim_policy == "Retain" { Action::Retire(pv.clone()) } else { Action::Retain(pv.clone()) };
    }
    let claim = pv.claim.as_ref().and_then(|claim| world.claims.get(&claim.uid)).filter(|claim| claim.may_use(&pv.id));
    let claim_uid = pv.claim.as_ref().map(|claim| &claim.uid);
    let departed_keep = claim_uid.is_some() && world.departed_keeps.get(&pv.id) == claim_uid;
    let keep = claim.map_or(pv.kept_by_claim || departed_keep, |claim| claim.keep);
    if keep != pv.kept_by_claim {
        return Action::RecordKeep(pv.clone(), claim_uid.filter(|_| keep).cloned());
    }
    if let Some(damage) = &pv.damage {
        return leave_alone(damage);
    }
    let stored = world.stored(&pv.id).iter().find(|volume| Some(&volume.site) == pv.site());
    let action = match (&pv.claim, claim, pv.phase) {
        (Some(_), None, Phase::Released | Phase::Failed) => release::decide(world, pv, stored, now),
        // No claim gave this one up, so it only becomes an orphan.
        (None, _, _) if pv.deleting => Action::LetGo(pv.clone()),
        (_, Some(claim), _) if pv.deleting && claim.volume_name.is_none() => Action::Wait(Notice {
            about: claim.reference.to_reference(),
            reason: Reason::ProvisioningFailed,
            message: format!("PersistentVolume {} was deleted before it was bound: create the claim anew", pv.id),
        }),
        (_, Some(claim), _) => match serve(world, pv, stored) {
            Action::Nothing => keep_up(world, pv, claim, stored),
            action => action,
        },
        _ => serve(world, pv, stored),
    };
    match action {
        Action::LetGo(_) => action,
        action => lost::decide(world, &world.ledger, pv, now).unwrap_or(action),
    }
}

/// A volume that is in order, against what its claim asks for now. Each step follows from the sizes alone.
fn keep_up(world: &World, pv: &Pv, claim: &Claim, stored: Option<&Stored>) -> Action {
    let (Some(site), Some(resize)) = (pv.site(), &claim.resize) else { return Action::Nothing };
    let growth =
        || Box::new(Growth { pv: pv.clone(), site: site.clone(), claim: claim.clone(), resize: resize.clone() });
    if resize.requested > pv.size {
        Action::Grow(growth())
    } else if pv.size > resize.capacity
        && (resize.condition(Resize::FOR_NODE).is_none() || resize.needs_offline() && !pv.is_xfs)
    {
        Action::FinishGrowth(
            growth(),
            world.paused_for(&pv.id).find(|workload| workload.namespace == claim.reference.namespace).cloned(),
        )
    } else if stored.is_some_and(|volume| volume.outgrown) {
        let message = format!(
            "the volume holds more than its {}, which nothing enforces: grow the claim, or delete some data",
            pv.size
        );
        Action::Wait(Notice { about: claim.reference.to_reference(), reason: Reason::VolumeOverSize, message })
    } else {
        Action::Nothing
    }
}

/// A volume that is, or can be, in use.
fn serve(world: &World, pv: &Pv, stored: Option<&Stored>) -> Action {
    let about = || world.bound_claim(pv).map_or_else(|| pv.to_reference(), |claim| claim.reference.to_reference());
    let abnormal = |message| Action::Wait(Notice { about: about(), reason: Reason::VolumeConditionAbnormal, message });
    let Some(site) = pv.site() else { return abnormal(damaged_annotations()) };
    let uncommitted = stored.is_some_and(|volume| volume.state == VolumeState::Prepared);
    match (world.reach(site), stored) {
        (Ok(_), _) if uncommitted => Action::Commit(pv.clone(), site.clone()),
        (Err(why), _) if uncommitted => abnormal(format!("the volume has no path yet: {why}")),
        // A volume that has its path needs no agent.
        (Err(_), _) if world.nodes.contains_key(&site.node) && world.agent(&site.node).is_err() => Action::Nothing,
        (Err(why), _) => abnormal(unreachable(world, pv, why)),
        (Ok(pool), None) => abnormal(format!(
            "the volume is not in pool {} on node {}: restore its folder, or delete the claim",
            pool.path, site.node
        )),
        (Ok(_), Some(volume)) => obstacle(pv, volume).map_or(Action::Nothing, abnormal),
    }
}

fn unreachable(world: &World, pv: &Pv, why: String) -> String {
    match world.moved_to(pv) {
        Some(node) => {
            format!("{why}. Node {node} has the disk: to use it there, run kubectl berth adopt {}", pv.name())
        }
        None => why,
    }
}

/// Why this PersistentVolume has no say over the volume.
fn obstacle(pv: &Pv, volume: &Stored) -> Option<String> {
    match (volume.state, &volume.pv_uid) {
        (VolumeState::Frozen | VolumeState::Unspecified, _) => Some(format!("it is frozen: {}", volume.problem)),
        _ if volume.layout == proto::Layout::Unspecified => Some(UNKNOWN_LAYOUT.into()),
        (_, Some(owner)) if *owner != pv.uid => Some(format!(
            "it was made for a PersistentVolume with UID {owner}, and this one may come from a backup. Berth will \
             not wipe or grow it until it is adopted: run kubectl berth adopt {}",
            pv.id
        )),
        _ => None,
    }
}

const UNKNOWN_LAYOUT: &str = "it has a layout that this controller does not know: upgrade the controller";

fn damaged_annotations() -> String {
    format!("restore its annotations {}, {} and {}", names::NODE, names::POOL_ID, names::POOL_PATH)
}

#[cfg(test)]
mod tests;
