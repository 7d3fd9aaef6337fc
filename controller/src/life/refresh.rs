//! Keeping a PersistentVolume's copies current: of its LocalStorage's `cleanup`, and of its device's identifiers.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Error, Outcome, Task, decide::Refresh};
use crate::{
    api::names,
    model::{Phase, Pv},
};

/// One edit of a LocalStorage can concern thousands of bound volumes. They are written this far apart.
const BETWEEN_WRITES: Duration = Duration::from_millis(20);

impl Task {
    pub(super) async fn refresh(&mut self, pv: &Pv, refresh: &Refresh) -> Result<Outcome, Error> {
        if pv.phase == Phase::Bound {
            let now = Instant::now();
            let due = *self.refresh_due.get_or_insert_with(|| {
                let mut next = self.context.next_refresh.lock();
                let due = now.max(*next);
                *next = due + BETWEEN_WRITES;
                due
            });
            if due > now {
                return Ok(Outcome::Idle(Some(due - now)));
            }
        }
        self.refresh_due = None;
        let cleanup = refresh.cleanup.as_ref().map(|cleanup| (names::CLEANUP, json!(cleanup)));
        let identifiers = refresh.identifiers.as_ref().map(|shown| (names::DEVICE_IDENTIFIERS, json!(shown)));
        let annotations = cleanup.into_iter().chain(identifiers).map(|(key, value)| (key, value.to_string()));
        let change =
            json!({"metadata": {"resourceVersion": pv.resource_version, "annotations": Value::from_iter(annotations)}});
        self.write("record the cleanup settings", self.patch_pv(change)).await.map(|_| Outcome::Written)
    }
}
