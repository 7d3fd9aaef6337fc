//! The metrics of wipes.

use std::time::Duration;

use berth_shared::metrics::{Labels, seconds};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};

use crate::volume::record::Record;

const SIZES: [(u64, &str); 5] = [(1, "1Gi"), (10, "10Gi"), (100, "100Gi"), (1 << 10, "1Ti"), (10 << 10, "10Ti")];

pub struct WipeMetrics {
    completed: Family<Labels, Counter>,
    failed: Family<Labels, Counter>,
    duration: Family<Labels, Histogram>,
    pub running: Gauge,
    pub bytes: Counter,
}

fn labels(record: &Record) -> Labels {
    let size = SIZES.iter().find(|(gib, _)| record.size_bytes.0 <= gib << 30).map_or("more", |(_, name)| name);
    let mode = if record.block { "Block" } else { "Filesystem" };
    let runner = if record.cleanup.by_job { "job" } else { "process" };
    [("mode", mode), ("runner", runner), ("method", record.cleanup.method.name()), ("size", size)]
        .map(|(name, value)| (name, value.to_owned()))
        .into()
}

impl WipeMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self {
            completed: Family::default(),
            failed: Family::default(),
            duration: Family::new_with_constructor(seconds),
            running: Gauge::default(),
            bytes: Counter::default(),
        };
        registry.register("wipes", "Volumes that were wiped", metrics.completed.clone());
        registry.register("wipe_failures", "Attempts at a wipe that failed", metrics.failed.clone());
        registry.register("wipe_duration_seconds", "The attempts that completed a wipe", metrics.duration.clone());
        registry.register(
            "wipes_running",
            "Wipes that the agent or its scripts are working on",
            metrics.running.clone(),
        );
        registry.register("wiped_bytes", "Bytes of devices that were overwritten or discarded", metrics.bytes.clone());
        metrics
    }

    pub fn completed(&self, record: &Record, took: Duration) {
        if record.may_hold_data() {
            self.completed.get_or_create(&labels(record)).inc();
            self.duration.get_or_create(&labels(record)).observe(took.as_secs_f64());
        }
    }

    pub fn failed(&self, record: &Record) {
        self.failed.get_or_create(&labels(record)).inc();
    }
}
