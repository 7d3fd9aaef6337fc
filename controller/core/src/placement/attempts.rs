//! What was tried lately for the claims of one pod.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use berth_shared::ids::Uid;

use crate::objects::{ClaimRef, PoolLocation};

/// How long the scheduler gets to select a node for a pod's other claims, and the watch gets to show the pod.
const AWAIT_OTHER_CLAIMS: Duration = Duration::from_secs(5);
/// How long until the scheduler's choice of the same node is rejected again.
const RESCHEDULE_AGAIN: Duration = Duration::from_secs(30);
/// A placement holds the lock on the cluster's state. One that finds nothing is followed by a cooldown so many times as
/// long as it took.
const COOLDOWN_FACTOR: u32 = 20;
/// A placement that is quicker than this needs no cooldown.
const QUICK: Duration = Duration::from_millis(2);

/// A claim with the resource version that it was seen at.
#[derive(Clone, Debug)]
pub struct ClaimVersion {
    pub claim: ClaimRef,
    pub resource_version: String,
}

/// The attempts that count at one moment.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// The nodes that the scheduler selected and that Berth has asked it to reconsider.
    pub rescheduled_from: HashSet<String>,
    /// The resource versions of claims that Berth has changed since. The watch may not have shown that yet.
    pub stale_versions: HashSet<(Uid, String)>,
    /// The pools that refused a volume, with their reasons.
    pub refused: HashMap<PoolLocation, String>,
    /// Whether the scheduler has had its time to select a node for all of the pod's claims.
    pub has_awaited_other_claims: bool,
}

/// The attempts, each with the time until which it counts.
#[derive(Default)]
pub struct Attempts {
    rescheduled_from: HashMap<String, Instant>,
    stale_versions: HashMap<Uid, String>,
    refused: HashMap<PoolLocation, (Instant, String)>,
    awaits_other_claims_until: Option<Instant>,
    cooldown_until: Option<Instant>,
}

impl Attempts {
    pub fn history(&mut self, now: Instant) -> History {
        self.rescheduled_from.retain(|_, until| *until > now);
        self.refused.retain(|_, (until, _)| *until > now);
        History {
            rescheduled_from: self.rescheduled_from.keys().cloned().collect(),
            stale_versions: self.stale_versions.clone().into_iter().collect(),
            refused: self.refused.iter().map(|(location, (_, why))| (location.clone(), why.clone())).collect(),
            has_awaited_other_claims: self.awaits_other_claims_until.is_some_and(|until| until <= now),
        }
    }

    /// How long until the history changes by itself.
    pub fn next_change(&self, now: Instant) -> Option<Duration> {
        let refusals = self.refused.values().map(|(until, _)| until);
        let times = self.rescheduled_from.values().chain(refusals).chain(&self.awaits_other_claims_until);
        times.filter_map(|time| time.checked_duration_since(now)).min()
    }

    /// Notes a placement that took so long and found nothing.
    pub fn note_failed_search(&mut self, took: Duration, now: Instant) {
        self.cooldown_until = (took > QUICK).then(|| now + took * COOLDOWN_FACTOR);
    }

    /// How long until the pod's claims may be placed again. `None` means now.
    pub fn cooldown_left(&self, now: Instant) -> Option<Duration> {
        self.cooldown_until?.checked_duration_since(now)
    }

    pub fn start_awaiting_other_claims(&mut self, now: Instant) {
        self.awaits_other_claims_until.get_or_insert(now + AWAIT_OTHER_CLAIMS);
    }

    pub fn note_claim_changed(&mut self, seen: ClaimVersion) {
        self.stale_versions.insert(seen.claim.uid, seen.resource_version);
    }

    pub fn note_rescheduled(&mut self, node: String, now: Instant) {
        self.rescheduled_from.insert(node, now + RESCHEDULE_AGAIN);
        self.awaits_other_claims_until = None;
    }

    pub fn note_refusal(&mut self, location: PoolLocation, until: Instant, why: String) {
        self.refused.insert(location, (until, why));
    }
}
