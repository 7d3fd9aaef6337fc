//! A volume whose node or disk is gone.

use berth_shared::ids::VolumeId;

use super::Action;
use crate::{
    api::{
        LostAction,
        names::{self, ledger::GROUP},
    },
    events::{Notice, Reason},
    life::clock::Now,
    model::{Claim, Ledger, Phase, Pv},
    world::{Loss, World},
};

/// Returns nothing for a volume that is not lost. `ledger` is the world's, or a newer one.
pub fn decide(world: &World, ledger: &Ledger, pv: &Pv, now: Now) -> Option<Action> {
    let (loss, (site, path)) = world.loss(pv).zip(pv.site.as_ref())?;
    let (reason, what) = match loss {
        Loss::Node => (Reason::ReferencedNodeDeleted, format!("its node {} does not exist", site.node)),
        Loss::Disk => {
            (Reason::VolumeLost, format!("node {} lacks the disk of {path}: mount its disk there", site.node))
        }
    };
    let claim = world.bound_claim(pv);
    let about = claim.map_or_else(|| pv.to_reference(), |claim| claim.reference.to_reference());
    let notice =
        |rest: &str| Notice { about, reason, message: format!("volume {} is lost, since {what}. {rest}", pv.name()) };
    let by_hand =
        |why: &str| format!("{why}. To give it up, annotate its PersistentVolume with {}={}", names::ABANDONED, pv.uid);
    let settings = world.storages.get(&pv.storage).map(|storage| &storage.spec.lost_nodes);
    let Some(settings) = settings.filter(|settings| settings.action == LostAction::Delete) else {
        return Some(Action::Wait(notice(&by_hand("Berth waits for its return"))));
    };
    let has_shrunk = |group: String| ledger.recent(GROUP, settings.window(), now.time).any(|shrunk| shrunk == group);
    let obstacle = if pv.keep || claim.map_or(pv.kept_by_claim, |claim| claim.keep) {
        Some(format!("Berth leaves it, since it is annotated with {}", names::KEEP))
    } else if world.is_held(ledger, &site.node) {
        Some(format!(
            "Berth leaves it, since the node is under a maintenance hold: kubectl berth hold --release {} ends that",
            site.node
        ))
    } else if claim.is_none() && !matches!(pv.phase, Phase::Released | Phase::Failed) {
        Some(by_hand("It is neither bound nor released, so Berth leaves it"))
    } else if claim.is_some_and(|claim| is_last_member(world, claim, has_shrunk)) {
        Some(by_hand("Berth leaves it, since no other member of its group has a volume left"))
    } else {
        world.brake(ledger, settings, now.time)
    };
    Some(match (obstacle, settings.delay().checked_sub(now.lost_for).filter(|left| !left.is_zero())) {
        (Some(why), _) => Action::Wait(notice(&why)),
        (None, Some(left)) => {
            Action::Delay(notice(&format!("Unless it returns within {}, Berth gives it up", settings.delay)), left)
        }
        (None, None) => Action::Abandon(pv.clone()),
    })
}

/// Whether the claim's group has several members, or had until Berth deleted one, and no other has data.
fn is_last_member(world: &World, claim: &Claim, has_shrunk: impl Fn(String) -> bool) -> bool {
    let Some(group) = world.group_of(claim) else { return false };
    let others = || world.members(group).filter(|other| other.reference.uid != claim.reference.uid);
    let is_whole = |id: VolumeId| world.pvs.get(&id).is_some_and(|pv| !pv.abandoned && world.loss(pv).is_none());
    let survives = |other: &Claim| !other.deleting && other.volume_name.is_some() && is_whole(other.volume());
    (others().next().is_some() || has_shrunk(group.to_string())) && !others().any(survives)
}
