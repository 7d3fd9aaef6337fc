//! A volume's life. One task for each volume gathers, decides and applies until nothing is left to do.

mod abandon;
mod adopt;
mod attempts;
mod clock;
mod decide;
mod expand;
mod import;
mod job;
mod manifest;
#[cfg(test)]
mod model;
mod offline;
mod provision;
mod reclaim;
mod refresh;
mod requests;
mod save;
mod voice;

use std::{
    mem::{Discriminant, discriminant},
    sync::Arc,
    time::{Duration, Instant},
};

pub use attempts::AllAttempts;
use berth_shared::{
    ids::{Uid, VolumeId},
    retry::Backoff,
    text,
};
use clock::{Clock, Now};
use decide::{Action, Adoption, decide, decide_for_volume};
use k8s_openapi::jiff::Timestamp;
use voice::Voice;

use crate::{
    agents::AgentError,
    context::Context,
    events::{Notice, Reason},
    kubernetes::ApiError,
    model::{Node, Pv, Site},
    placement::{Decision, History, Why, place},
    workers::Bell,
    world::World,
};

/// How long a write may take to show in the watches before it is tried again.
const WATCH_LAG: Duration = Duration::from_secs(10);

/// How often a volume that waits is looked at unasked. Only the agent knows why a wipe is held up.
const RECHECK: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot {0}")]
    Api(&'static str, #[source] ApiError),
    #[error(transparent)]
    Agent(#[from] AgentError),
    #[error("{0}")]
    Other(String),
}

/// How an action ended, if it did not fail.
enum Outcome {
    /// The world shows the result.
    Done,
    /// A watch is about to show the result, or what made the action needless.
    Written,
    /// It came to nothing, and there is another way to try at once.
    Again,
    /// It must wait, for this reason, until something changes or this time has passed.
    Blocked(Notice, Option<Duration>),
    /// Likewise for a claim that fits nowhere, with the part of the reason whose change is worth another Event.
    Unplaced(Notice, String, Option<Duration>),
    /// It must wait likewise, and nothing is wrong.
    Idle(Option<Duration>),
}

struct Task {
    context: Arc<Context>,
    id: VolumeId,
    voice: Voice,
    clock: Clock,
    all_attempts: Arc<AllAttempts>,
    /// Held so that they last for as long as one of the pod's claims waits.
    attempts: Option<attempts::SharedAttempts>,
    saves: save::Saves,
    just_saved: Option<Uid>,
    announced: bool,
    /// This task's turn to bring its PersistentVolume's annotations up to date.
    refresh_due: Option<Instant>,
    /// Whether this task has wiped the volume and dropped its finalizer.
    reclaimed: bool,
}

/// Why a volume waits, as far as that follows from the world alone.
pub fn obstacle(world: &World, id: &VolumeId) -> Option<Notice> {
    match decide_for_volume(world, id, Now { time: Timestamp::now(), ..Now::default() }) {
        Action::Wait(notice) | Action::Delay(notice, _) => Some(notice),
        Action::Provision(claim) => match place(world, &claim, &History { impatient: true, ..History::default() }) {
            Decision::Wait(Why { message, .. }) | Decision::HandBack { why: message, .. } => {
                Some(Notice { about: claim.reference.to_reference(), reason: Reason::ProvisioningFailed, message })
            }
            _ => None,
        },
        _ => None,
    }
}

pub async fn run(context: Arc<Context>, all_attempts: Arc<AllAttempts>, mut bell: Bell<VolumeId>) {
    let mut task = Task {
        context,
        id: bell.key.clone(),
        voice: Voice::default(),
        clock: Clock::default(),
        all_attempts,
        attempts: None,
        saves: Default::default(),
        just_saved: None,
        announced: false,
        refresh_due: None,
        reclaimed: false,
    };
    let mut backoff = Backoff::up_to(Duration::from_secs(30));
    // The kind of action that failed, and when it may be tried again.
    let mut pause: Option<(Discriminant<Action>, Instant)> = None;
    loop {
        let action = task.decide();
        let kind = discriminant(&action);
        if action == Action::Nothing {
            if bell.finish() {
                return;
            }
            continue;
        }
        if let Some((_, until)) = pause.filter(|(paused, until)| *paused == kind && *until > Instant::now()) {
            bell.wait_at_most(until.saturating_duration_since(Instant::now()).min(task.speak())).await;
            continue;
        }
        match Box::pin(task.apply(&action)).await {
            Ok(Outcome::Done) => task.voice = Voice::default(),
            Ok(Outcome::Written) => {
                task.voice = Voice::default();
                task.await_news(&mut bell, &action).await;
            }
            Ok(Outcome::Again) => {}
            Ok(Outcome::Blocked(notice, at_most)) => {
                task.voice.intend(notice, Instant::now());
                bell.wait_at_most(task.speak().min(at_most.unwrap_or(RECHECK))).await;
            }
            Ok(Outcome::Unplaced(notice, cause, at_most)) => {
                task.voice.intend_because(notice, &cause, Instant::now());
                bell.wait_at_most(task.speak().min(at_most.unwrap_or(RECHECK))).await;
            }
            Ok(Outcome::Idle(at_most)) => bell.wait_at_most(at_most.unwrap_or(RECHECK)).await,
            Err(error) => {
                task.voice.intend(failure(&action, &error), Instant::now());
                pause = Some((kind, Instant::now() + backoff.next_delay()));
            }
        }
    }
}

impl Task {
    fn now(&mut self) -> Now {
        self.clock.read(&self.context.cache.read(), &self.id, Instant::now(), Timestamp::now())
    }

    fn decide(&mut self) -> Action {
        let world = self.context.cache.read();
        decide(&world, &self.id, self.clock.read(&world, &self.id, Instant::now(), Timestamp::now()))
    }

    async fn apply(&mut self, action: &Action) -> Result<Outcome, Error> {
        let started = Instant::now();
        let (operation, result) = match action {
            Action::Nothing => return Ok(Outcome::Done),
            Action::Wait(notice) => return Ok(Outcome::Blocked(notice.clone(), None)),
            Action::Delay(notice, left) => return Ok(Outcome::Blocked(notice.clone(), Some(RECHECK.min(*left)))),
            Action::Provision(claim) => ("provision", self.provision(claim).await),
            Action::Commit(pv, site) => ("commit", self.commit(pv, site).await),
            Action::RecordKeep(pv, claim) => ("keep", self.record_keep(pv, claim.as_ref()).await),
            Action::Refresh(pv, refresh) => ("keep", self.refresh(pv, refresh).await),
            Action::RollBack(site, claim) => ("rollback", self.roll_back(site, claim).await),
            Action::Reclaim(pv, site) => ("reclaim", self.reclaim(pv, site).await),
            Action::LetGo(pv) => ("retain", self.let_go(pv).await),
            Action::Grow(growth) => ("expand", self.grow(growth).await),
            Action::FinishGrowth(growth, paused) => ("expand", self.finish_growth(growth, paused.as_ref()).await),
            Action::Resume(workload) => ("resume", self.resume(workload).await),
            Action::Abandon(pv) => ("abandon", self.abandon(pv).await),
            Action::Retire(pv) => ("abandon", self.retire(pv).await),
            Action::Retain(pv) => ("retain", self.retain(pv).await),
            Action::Adopt(step) => ("adopt", self.adopt(step).await),
            Action::Import(pv, site, path) => ("import", self.import(pv, site, path.as_deref()).await),
            Action::Purge(site, owner) => ("purge", self.purge(site, owner).await),
            Action::LapsePurge { node, token, why } => ("purge", self.lapse_purge(node, token, why).await),
        };
        if operation == "abandon" && result.is_err() {
            self.context.metrics.lost_failures.inc();
        }
        if !matches!(result, Ok(Outcome::Blocked(..) | Outcome::Unplaced(..) | Outcome::Idle(_))) {
            self.context.metrics.operation(operation, matches!(result, Ok(Outcome::Done | Outcome::Written)), started);
        }
        result
    }

    /// A volume that is committed to a PersistentVolume which is gone would be an orphan for ever. One that this task
    /// has just saved is there.
    async fn commit(&mut self, pv: &Pv, site: &Site) -> Result<Outcome, Error> {
        if self.just_saved.take().is_none_or(|saved| saved != pv.uid)
            && self.live_pv().await?.is_none_or(|live| live.uid != pv.uid)
        {
            return Ok(Outcome::Written);
        }
        self.context.links.get(&site.node)?.commit(pv.commit_request(site)).await?;
        Ok(Outcome::Done)
    }

    /// Waits until the world no longer calls for `action`, so that a stale view does not repeat it.
    async fn await_news(&mut self, bell: &mut Bell<VolumeId>, action: &Action) {
        let deadline = Instant::now() + WATCH_LAG;
        loop {
            let next = self.decide();
            let same = match (&next, action) {
                (Action::Reclaim(next, _), Action::Reclaim(pv, _)) if self.reclaimed => next.uid == pv.uid,
                _ => next == *action,
            };
            let Some(left) = deadline.checked_duration_since(Instant::now()).filter(|_| same) else { return };
            bell.wait_at_most(left).await;
        }
    }

    /// Sends the Event that is due, if one is, and returns how long until the next.
    fn speak(&mut self) -> Duration {
        let (due, next) = self.voice.due(Instant::now());
        due.into_iter().for_each(|notice| self.context.events.send(notice));
        next
    }
}

fn failure(action: &Action, error: &Error) -> Notice {
    let (about, reason) = match action {
        Action::Provision(claim) => (claim.reference.to_reference(), Reason::ProvisioningFailed),
        Action::RollBack(_, claim) => (claim.to_reference(), Reason::ProvisioningCleanupFailed),
        Action::Commit(pv, _) | Action::RecordKeep(pv, _) | Action::Refresh(pv, _) | Action::Retain(pv) => {
            (pv.to_reference(), Reason::VolumeConditionAbnormal)
        }
        Action::Reclaim(pv, _) | Action::LetGo(pv) => (pv.to_reference(), Reason::VolumeFailedDelete),
        Action::Grow(growth) | Action::FinishGrowth(growth, _) => {
            (growth.claim.reference.to_reference(), Reason::VolumeResizeFailed)
        }
        Action::Resume(workload) => (workload.to_reference(), Reason::VolumeResizeFailed),
        Action::Abandon(pv) | Action::Retire(pv) => (pv.to_reference(), Reason::VolumeFailedAbandon),
        Action::Adopt(Adoption::Drop(pv, _) | Adoption::Swap(pv, ..)) => (pv.to_reference(), Reason::VolumeFailedAdopt),
        Action::Adopt(Adoption::Create(site, _)) => (Node::reference(&site.node), Reason::VolumeFailedAdopt),
        Action::Import(pv, ..) => (pv.to_reference(), Reason::VolumeFailedImport),
        Action::Purge(Site { node, .. }, _) | Action::LapsePurge { node, .. } => {
            (Node::reference(node), Reason::VolumeFailedDelete)
        }
        Action::Nothing | Action::Wait(_) | Action::Delay(..) => (Default::default(), Reason::VolumeConditionAbnormal),
    };
    Notice { about, reason, message: format!("{} (Berth will try again)", text::chain(error)) }
}
