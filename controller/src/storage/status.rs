//! Working out a LocalStorage's status.

use std::collections::BTreeMap;

use berth_shared::{bytes::Bytes, proto, text};
use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};
use kube::ResourceExt;

use crate::{
    api::{LocalStorage, LocalStorageStatus, LostAction, NodeCounts},
    world::World,
};

const MAX_PROBLEMS: usize = 10;
const MAX_PROBLEM_BYTES: usize = 512;

#[derive(Default)]
struct Totals {
    nodes: NodeCounts,
    capacity: Bytes,
    allocated: Bytes,
    volumes: i64,
    /// Whether a pool that takes volumes leaves their sizes unenforced.
    lax: bool,
    /// The nodes that have each problem, so that one mistake on all nodes takes one line.
    problems: BTreeMap<String, Vec<String>>,
}

fn add_up(storage: &LocalStorage, world: &World) -> Totals {
    let (mut totals, storage_name) = (Totals::default(), storage.name_any());
    for (name, node) in &world.nodes {
        let selected = storage.selects(&node.labels);
        let mut problem = |why: String| totals.problems.entry(why).or_default().push(name.clone());
        let usable = world.unique_hostname(node).and_then(|_| world.agent(name));
        if let Some(why) = usable.as_ref().err().filter(|_| selected) {
            problem(why.to_string());
        }
        if selected && world.exceeds_path_limit(node, storage) {
            problem(format!(
                "some of its paths are not served, since the LocalStorages of a node may have {} between them, the \
                 oldest first: use fewer, or globs",
                proto::MAX_DECLARED_PATHS
            ));
        }
        let mut filesystems = BTreeMap::new();

        for pool in
            world.agents.get(name).into_iter().flat_map(|agent| &agent.pools).filter(|p| p.storage == storage_name)
        {
            totals.allocated += Bytes(pool.allocated_bytes);
            totals.volumes = totals.volumes.saturating_add_unsigned(pool.volume_count);
            if !pool.problem.is_empty() {
                let kind = if pool.layout() == proto::Layout::Device { "device" } else { "pool" };
                problem(format!("{kind} {}: {}", pool.path, pool.problem));
            }
            if world.is_cloned_pool(name, pool) {
                problem(format!(
                    "pool {}: another node has a copy of it with the same ID, as after cloning a disk. Both are served, \
                     but Berth cannot tell when one moves: remove berth-pool.json from each copy while it has no volumes",
                    pool.path
                ));
            }
            if let Some(space) = pool.space().filter(|_| usable.is_ok() && pool.takes_volumes()) {
                filesystems.insert(space.id, space.capacity);
                totals.lax |= !pool.sizes_enforced;
            }
        }
        totals.nodes.selected += i64::from(selected);
        totals.nodes.ready += i64::from(selected && !filesystems.is_empty());
        totals.capacity += filesystems.into_values().sum();
    }
    totals
}

pub fn describe(
    storage: &LocalStorage,
    world: &World,
    class_problem: Option<String>,
    now: Timestamp,
) -> LocalStorageStatus {
    let Totals { nodes, capacity, allocated, volumes, lax, problems } = add_up(storage, world);
    let no_nodes = (nodes.selected == 0).then(|| "no node matches nodeSelector: label a node, or change it".to_owned());
    let on_nodes = problems.into_iter().map(|(why, nodes)| match nodes.as_slice() {
        [node] => format!("node {node}: {why}"),
        _ => format!("{} nodes, such as {}: {why}", nodes.len(), nodes.first().map_or("", String::as_str)),
    });
    let lost: Vec<_> = world.lost_pvs().filter(|pv| Some(&pv.storage) == storage.metadata.name.as_ref()).collect();
    let loss = lost.iter().filter_map(|pv| pv.site()).map(|site| &site.node).min().map(|node| {
        format!(
            "{} volumes are lost, such as on node {node}: see their Events, or run kubectl berth status",
            lost.len()
        )
    });
    let acting =
        Some(&storage.spec.lost_nodes).filter(|settings| loss.is_some() && settings.action == LostAction::Delete);
    let brake = acting.and_then(|settings| world.brake(&world.ledger, settings, now));
    let problems = class_problem.clone().into_iter().chain(brake).chain(loss).chain(no_nodes).chain(on_nodes);
    let problems: Vec<_> = problems.take(MAX_PROBLEMS).map(|line| text::printable(&line, MAX_PROBLEM_BYTES)).collect();

    let first = problems.first().cloned().unwrap_or_default();
    let condition = |type_: &str, holds: bool, reason: &str, message: String| {
        let status = if holds { "True" } else { "False" };
        let mut before = storage.status.iter().flat_map(|status| &status.conditions);
        let since = before.find(|old| old.type_ == type_ && old.status == status).map(|old| &old.last_transition_time);
        Condition {
            type_: type_.into(),
            status: status.into(),
            reason: reason.into(),
            message,
            observed_generation: storage.metadata.generation,
            last_transition_time: since.cloned().unwrap_or(Time(now)),
        }
    };
    let ready = match (&class_problem, nodes.ready) {
        (Some(_), _) => condition("Ready", false, "ClassUnavailable", first.clone()),
        (None, 0) => condition("Ready", false, "NoPools", first.clone()),
        (None, ready) => {
            condition("Ready", true, "Serving", format!("{ready} of {} nodes take volumes", nodes.selected))
        }
    };
    let degraded = !problems.is_empty();
    let degraded = condition("Degraded", degraded, if degraded { "HasProblems" } else { "Healthy" }, first);

    let pools = world.orphans.iter().flat_map(|id| world.orphaned(id));
    let pools = pools.filter_map(|volume| world.agents.get(&volume.site.node)?.pool(&volume.site.pool));
    LocalStorageStatus {
        observed_generation: storage.metadata.generation.unwrap_or_default(),
        conditions: vec![ready, degraded],
        storage_class: storage.class_name(),
        sizes_enforced: nodes.ready > 0 && !lax,
        nodes,
        capacity: capacity.to_string(),
        allocated: allocated.to_string(),
        volumes,
        lost_volumes: lost.len().try_into().unwrap_or(i64::MAX),
        orphans: pools.map(|pool| i64::from(Some(&pool.storage) == storage.metadata.name.as_ref())).sum(),
        problems,
    }
}
