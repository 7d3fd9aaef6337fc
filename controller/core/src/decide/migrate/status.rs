//! Changes to a move's status, with the Events that go with them.

use berth_api::{LocalVolumeMoveStatus, MovePhase, MoveWaitReason};
use berth_shared::text;
use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, MicroTime, Time},
    jiff::Timestamp,
};

use crate::{
    events::{Event, Reason},
    objects::Move,
};

const MAX_MESSAGE_BYTES: usize = 1024;

/// Why a move does not go on.
#[derive(Debug, PartialEq)]
pub enum Obstacle {
    Wait(MoveWaitReason, String),
    Fail(String),
    /// The volume is where it was to go.
    Needless(String),
}

/// A new status. It is written only if the move is still as it was seen, and the Events are then reported.
pub struct Update<'a> {
    pub the_move: &'a Move,
    pub status: LocalVolumeMoveStatus,
    pub events: Vec<Event>,
    now: Timestamp,
}

impl<'a> Update<'a> {
    pub fn new(the_move: &'a Move, now: Timestamp) -> Box<Self> {
        let status = LocalVolumeMoveStatus { observed_generation: the_move.generation, ..the_move.status.clone() };
        let mut update = Box::new(Self { the_move, status, events: Vec::new(), now });
        if update.status.conditions.is_empty() {
            update.set_condition("Succeeded", "Unknown", "Unfinished", "");
            update.set_copied(false);
        }
        update
    }

    pub fn is_change(&self) -> bool {
        self.status != self.the_move.status
    }

    /// Whether more has changed than figures.
    pub fn is_significant(&self) -> bool {
        let (old, new) = (&self.the_move.status, &self.status);
        (old.phase, &old.conditions, old.observed_generation) != (new.phase, &new.conditions, new.observed_generation)
    }

    pub(super) fn now(&self) -> MicroTime {
        MicroTime(self.now)
    }

    /// Says what the move does, and that it waits for nothing.
    pub(super) fn proceed(mut self: Box<Self>, phase: MovePhase, message: &str) -> Box<Self> {
        self.status.phase = phase;
        self.status.message = text::printable(message, MAX_MESSAGE_BYTES);
        self.set_condition("Waiting", "False", &phase.to_string(), "");
        self
    }

    pub fn wait(mut self: Box<Self>, reason: MoveWaitReason, message: &str) -> Box<Self> {
        let message = text::printable(message, MAX_MESSAGE_BYTES);
        if self.the_move.status.waits_for() != Some(reason) && !reason.is_intended() {
            self.announce(Reason::VolumeMoveWaiting, &format!("the move waits: {message}"));
        }
        self.set_condition("Waiting", "True", &reason.to_string(), &message);
        self.status.message = message;
        self
    }

    pub(super) fn end(self: Box<Self>, succeeded: bool, message: &str) -> Box<Self> {
        let (phase, condition, reason) = if succeeded {
            (MovePhase::Succeeded, "True", Reason::VolumeMoved)
        } else {
            (MovePhase::Failed, "False", Reason::VolumeMoveFailed)
        };
        let mut ended = self.proceed(phase, message);
        ended.status.completed_at = Some(ended.now());
        ended.status.expected_pause = None;
        ended.status.volumes.iter_mut().for_each(|volume| volume.saved_persistent_volume = None);
        let message = ended.status.message.clone();
        ended.set_condition("Succeeded", condition, &phase.to_string(), &message);
        ended.announce(reason, &message);
        ended
    }

    pub(super) fn stop_for(self: Box<Self>, obstacle: Obstacle) -> Box<Self> {
        match obstacle {
            Obstacle::Wait(reason, message) => self.wait(reason, &message),
            Obstacle::Fail(why) => self.end(false, &format!("nothing was moved: {why}")),
            Obstacle::Needless(why) => self.end(true, &format!("there was nothing to do: {why}")),
        }
    }

    pub(super) fn set_copied(&mut self, has_caught_up: bool) {
        let (status, reason) = if has_caught_up { ("True", "CaughtUp") } else { ("False", "Incomplete") };
        self.set_condition("Copied", status, reason, "");
    }

    /// Adds an Event for the move, and one for each of its claims.
    pub(super) fn announce(&mut self, reason: Reason, message: &str) {
        self.events.push(Event::new(self.the_move.to_reference(), reason, message));
        for volume in &self.status.volumes {
            let message = format!("LocalVolumeMove {}: {message}", self.the_move.name);
            self.events.push(Event::new(self.the_move.claim_of(volume).to_reference(), reason, message));
        }
    }

    fn set_condition(&mut self, type_: &str, status: &str, reason: &str, message: &str) {
        let before = self.the_move.status.conditions.iter().find(|old| old.type_ == type_ && old.status == status);
        let new = Condition {
            type_: type_.into(),
            status: status.into(),
            reason: reason.into(),
            message: message.into(),
            observed_generation: None,
            last_transition_time: before.map_or(Time(self.now), |old| old.last_transition_time.clone()),
        };
        match self.status.conditions.iter_mut().find(|old| old.type_ == type_) {
            Some(old) => *old = new,
            None => self.status.conditions.push(new),
        }
    }
}
