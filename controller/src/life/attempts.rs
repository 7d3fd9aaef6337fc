//! What was tried for the claims of one pod. Their tasks share it, and take turns through its lock.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use berth_shared::ids::Uid;

use crate::{model::Site, placement::History};

/// How long the scheduler gets to hand over a pod's other claims, and the watch to show the pod.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long until the same node is handed back again.
const HAND_BACK_AGAIN: Duration = Duration::from_secs(30);

/// A placement holds the lock on the world. One that finds nothing is followed by a rest so many times as long.
const REST_FACTOR: u32 = 20;
/// A quicker one is not worth a rest.
const QUICK: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Attempts {
    /// Each with the time until which it counts.
    handed_back: HashMap<String, Instant>,
    stale_versions: HashMap<Uid, String>,
    refused: HashMap<Site, (Instant, String)>,
    patient_until: Option<Instant>,
    rests_until: Option<Instant>,
}

impl Attempts {
    pub fn history(&mut self, now: Instant) -> History {
        self.handed_back.retain(|_, until| *until > now);
        self.refused.retain(|_, (until, _)| *until > now);
        History {
            handed_back: self.handed_back.keys().cloned().collect(),
            stale_versions: self.stale_versions.clone().into_iter().collect(),
            refused: self.refused.iter().map(|(site, (_, why))| (site.clone(), why.clone())).collect(),
            impatient: self.patient_until.is_some_and(|until| until <= now),
        }
    }

    /// How long until the history changes by itself.
    pub fn next_change(&self, now: Instant) -> Option<Duration> {
        let refusals = self.refused.values().map(|(until, _)| until);
        let times = self.handed_back.values().chain(refusals).chain(&self.patient_until);
        times.filter_map(|time| time.checked_duration_since(now)).min()
    }

    /// Notes a placement that took so long and found nothing.
    pub fn searched_in_vain(&mut self, took: Duration, now: Instant) {
        self.rests_until = (took > QUICK).then(|| now + took * REST_FACTOR);
    }

    /// How long until the pod's claims may be placed again, if not now.
    pub fn rest_left(&self, now: Instant) -> Option<Duration> {
        self.rests_until?.checked_duration_since(now)
    }

    pub fn await_siblings(&mut self, now: Instant) {
        self.patient_until.get_or_insert(now + PATIENCE);
    }

    pub fn claim_changed(&mut self, claim: Uid, version: String) {
        self.stale_versions.insert(claim, version);
    }

    pub fn node_handed_back(&mut self, node: String, now: Instant) {
        self.handed_back.insert(node, now + HAND_BACK_AGAIN);
        self.patient_until = None;
    }

    pub fn refused(&mut self, site: Site, until: Instant, why: String) {
        self.refused.insert(site, (until, why));
    }
}

pub type SharedAttempts = Arc<tokio::sync::Mutex<Attempts>>;

/// The attempts that some task still holds, by the UID of the pod, or of a claim that has none.
#[derive(Default)]
pub struct AllAttempts(parking_lot::Mutex<HashMap<String, Weak<tokio::sync::Mutex<Attempts>>>>);

impl AllAttempts {
    pub fn of(&self, key: &str) -> SharedAttempts {
        let mut all = self.0.lock();
        if let Some(attempts) = all.get(key).and_then(Weak::upgrade) {
            return attempts;
        }
        if all.len() == all.capacity() {
            all.retain(|_, attempts| attempts.strong_count() > 0);
        }
        let attempts = SharedAttempts::default();
        all.insert(key.into(), Arc::downgrade(&attempts));
        attempts
    }
}
