//! The controller's Prometheus metrics.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use berth_shared::metrics::{Gauge, Labels, LiveGauges, seconds};
use k8s_openapi::jiff::Timestamp;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge, histogram::Histogram},
    registry::Registry,
};

use crate::{api::LostAction, cache::Cache, model::Connection, world::World};

#[derive(Clone)]
pub struct Metrics {
    pub leader: gauge::Gauge,
    operations: Family<Labels, Histogram>,
    lost_deleted: Family<Labels, Counter>,
    pub lost_failures: Counter,
}

impl Metrics {
    pub fn register(registry: &mut Registry, cache: Arc<Cache>) -> Self {
        let metrics = Self {
            leader: Default::default(),
            operations: Family::new_with_constructor(seconds),
            lost_deleted: Family::default(),
            lost_failures: Counter::default(),
        };
        registry.register("leader", "Whether this replica leads", metrics.leader.clone());
        registry.register("operation_duration_seconds", "Work on volumes, by result", metrics.operations.clone());
        registry.register("lost_deleted", "Objects of lost volumes that were deleted", metrics.lost_deleted.clone());
        registry.register("lost_failures", "Failed tries at giving up a lost volume", metrics.lost_failures.clone());
        registry.register_collector(Box::new(LiveGauges(move || {
            if cache.is_leading() { gauges(&cache.read()) } else { Vec::new() }
        })));
        metrics
    }

    pub fn lost_deleted(&self, kind: &str) {
        self.lost_deleted.get_or_create(&vec![("kind", kind.to_owned())]).inc();
    }

    pub fn operation(&self, operation: &str, succeeded: bool, started: Instant) {
        let result = if succeeded { "success" } else { "failure" };
        let labels = vec![("operation", operation.to_owned()), ("result", result.to_owned())];
        self.operations.get_or_create(&labels).observe(started.elapsed().as_secs_f64());
    }
}

fn gauges(world: &World) -> Vec<Gauge> {
    let count = |name, help, count: usize| Gauge { name, help, values: vec![(Vec::new(), count as u64)] };
    let agents = world.agents.iter();
    let mut lost = BTreeMap::<Labels, u64>::new();
    for (pv, site) in world.lost_pvs().filter_map(|pv| Some((pv, pv.site()?))) {
        *lost.entry(vec![("node", site.node.clone()), ("storage", pv.storage.clone())]).or_default() += 1;
    }
    let deleting = world.storages.iter().filter(|(_, storage)| storage.spec.lost_nodes.action == LostAction::Delete);
    let braked = deleting.map(|(name, storage)| {
        let brake = world.brake(&world.ledger, &storage.spec.lost_nodes, Timestamp::now());
        (vec![("storage", name.clone())], brake.is_some().into())
    });
    let asked_for = world.pending.iter().filter_map(|id| world.claims.get(&id.claim_uid()));
    let waiting = asked_for.filter(|claim| world.is_asked_for(claim));
    vec![
        count("waiting_claims", "Pending claims that a pod or Kubernetes is waiting for", waiting.count()),
        Gauge {
            name: "lost_volumes",
            help: "PersistentVolumes whose node or disk is gone",
            values: lost.into_iter().collect(),
        },
        Gauge {
            name: "lost_brake",
            help: "Whether too many nodes are lost for Berth to delete anything",
            values: braked.collect(),
        },
        count(
            "pending_claims",
            "Claims of Berth's classes that have no volume, with or without a pod",
            world.pending.len(),
        ),
        count("persistent_volumes", "PersistentVolumes that Berth provisioned", world.pvs.len()),
        count("orphans", "Volumes that hold data and have no PersistentVolume", world.orphans.len()),
        count("unreadable_objects", "Kubernetes objects that Berth cannot decode", world.all_unreadable().count()),
        Gauge {
            name: "agent_up",
            help: "Whether the node's agent is connected",
            values: agents
                .map(|(node, a)| (vec![("node", node.clone())], (a.connection == Connection::Up).into()))
                .collect(),
        },
    ]
}
