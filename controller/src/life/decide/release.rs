//! A volume whose claim has given it up.

use std::time::Duration;

use berth_shared::proto::VolumeState;

use super::{Action, damaged_annotations, obstacle, serve, unreachable, wait};
use crate::{
    events::{Notice, Reason},
    life::clock::Now,
    model::{Pv, Stored, age},
    world::World,
};

pub fn decide(world: &World, pv: &Pv, stored: Option<&Stored>, now: Now) -> Action {
    let past_return = stored.is_some_and(|volume| volume.state == VolumeState::Wiping);
    let policy = if pv.keep || pv.kept_by_claim { "Retain" } else { pv.reclaim_policy.as_str() };
    let unsupported = |reason| {
        wait(pv, reason, format!("the data is kept, since Berth has no reclaim policy {policy}: set Delete or Retain"))
    };
    match policy {
        "Delete" => {}
        _ if past_return => {}
        _ if pv.deleting => return Action::LetGo(pv.clone()),
        "Retain" => return serve(world, pv, stored),
        "Recycle" => return unsupported(Reason::VolumeUnsupportedReclaimPolicy),
        _ => return unsupported(Reason::VolumeUnknownReclaimPolicy),
    }
    let blocked = |why| wait(pv, Reason::VolumeFailedDelete, format!("the volume is not wiped yet: {why}"));
    let Some(site) = pv.site() else { return blocked(damaged_annotations()) };
    if let Some(why) = world.reach(site).err().map(|why| unreachable(world, pv, why)).or_else(|| obstacle(pv, stored?))
    {
        return blocked(why);
    }
    // A volume that looks uncommitted or absent may hold data: the agent's last word can be older than the release.
    let delay = match world.cleanup_of(pv) {
        _ if past_return => Duration::ZERO,
        Ok(cleanup) => cleanup.delay(),
        Err(why) => return blocked(why),
    };
    // Kubernetes rounds the time down to a second.
    let released_for = pv.phase_since.map(|since| age(since, now.time).saturating_sub(Duration::from_secs(1)));
    match delay.saturating_sub(released_for.unwrap_or(now.released_for)) {
        Duration::ZERO => Action::Reclaim(pv.clone(), site.clone()),
        left => {
            let delay = humantime::format_duration(delay);
            let message = format!(
                "the volume is wiped {delay} after its release: to keep it, run kubectl berth undelete {}",
                pv.name()
            );
            Action::Delay(Notice { about: pv.to_reference(), reason: Reason::VolumeDeleteDelayed, message }, left)
        }
    }
}
