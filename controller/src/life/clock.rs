//! The time that a decision is made at.

use std::time::{Duration, Instant};

use berth_shared::ids::VolumeId;
use k8s_openapi::jiff::Timestamp;

use crate::{model::Phase, world::World};

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub time: Timestamp,
    /// For how long this leader has itself seen the volume lost, without a break.
    pub lost_for: Duration,
    /// Likewise released. It stands in where Kubernetes does not say since when.
    pub released_for: Duration,
}

/// What one task has seen of its volume.
#[derive(Default)]
pub struct Clock {
    lost: Option<Instant>,
    released: Option<Instant>,
}

impl Clock {
    pub fn read(&mut self, world: &World, id: &VolumeId, instant: Instant, time: Timestamp) -> Now {
        let pv = world.pvs.get(id);
        let run = |since: &mut Option<Instant>, holds: bool| {
            *since = holds.then(|| since.unwrap_or(instant));
            since.map_or(Duration::ZERO, |since| instant - since)
        };
        Now {
            time,
            lost_for: run(&mut self.lost, pv.is_some_and(|pv| world.loss(pv).is_some())),
            released_for: run(
                &mut self.released,
                pv.is_some_and(|pv| matches!(pv.phase, Phase::Released | Phase::Failed)),
            ),
        }
    }
}
