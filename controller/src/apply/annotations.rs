//! Keeping a PV's copies of `cleanup` and of its device's identifiers current.

use std::time::{Duration, Instant};

use berth_core::{decide::annotations::RefreshAnnotations, objects::Phase};
use parking_lot::Mutex;
use serde_json::json;

use super::{
    outcome::{Error, Outcome},
    requests::patch_pv,
};
use crate::{context::Context, durable_step::DurableStep};

const BETWEEN_WRITES: Duration = Duration::from_millis(20);

/// One edit of a LocalStorage can concern thousands of bound PVs. This spreads their writes over time.
#[derive(Default)]
pub struct WriteSchedule {
    next_free: Mutex<Option<Instant>>,
}

impl WriteSchedule {
    fn book(&self, now: Instant) -> Instant {
        let mut next_free = self.next_free.lock();
        let due = next_free.map_or(now, |next_free| next_free.max(now));
        *next_free = Some(due + BETWEEN_WRITES);
        due
    }
}

/// `booked` is the time that this volume has booked in the schedule, if it has.
pub async fn apply(
    context: &Context,
    RefreshAnnotations { pv, annotations }: &RefreshAnnotations,
    schedule: &WriteSchedule,
    booked: &mut Option<Instant>,
) -> Result<Outcome, Error> {
    if pv.phase == Phase::Bound {
        let now = context.clock.instant();
        let due = *booked.get_or_insert_with(|| schedule.book(now));
        if due > now {
            return Ok(Outcome::Sleep(Some(due - now)));
        }
    }
    *booked = None;
    patch_pv(context, DurableStep::RefreshAnnotations, pv, json!({"metadata": {"annotations": annotations}})).await?;
    Ok(Outcome::AwaitWatch)
}
