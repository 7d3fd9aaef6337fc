//! `drain`: cordon a node's storage or one disk, move its volumes away, and say whether it can be removed.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    path::Path,
};

use anyhow::{anyhow, ensure};
use berth_api::{
    ClaimName, CutoverMode, Direction, LocalVolumeMove, LocalVolumeMoveSpec, MoveWaitReason, MovedVolume, names,
};
use berth_core::{
    decide::{
        discard,
        migrate::{plan, status::Obstacle},
    },
    objects::{LivePod, Move},
    placement::relocate,
    state::update,
};
use berth_shared::{
    ids::VolumeId,
    proto::{Change, Pool},
};
use serde::Serialize;
use serde_json::json;

use super::move_volume;

use crate::{
    clients::{agent::pools_and_devices, kubernetes::Cluster, node_annotations},
    confirm,
    moves::{follow, request},
    options::{DrainOptions, NodeFilter},
    outcome::Outcome,
    output::{self, Cell, Row},
    rows::volume::{VolumeRow, VolumeState},
    view::ClusterView,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
enum Action {
    Move,
    /// A move has it already.
    Moving,
    /// It is being wiped, or is a copy that Berth wipes by itself. It needs no disk of its own elsewhere.
    Wipe,
    /// It cannot move.
    Stay,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PlanRow {
    namespace: String,
    claim: String,
    volume: String,
    size_bytes: u64,
    action: Action,
    /// Where it goes, or why it stays and the remedy.
    detail: String,
}

impl Row for PlanRow {
    fn cells(&self) -> Vec<(&'static str, Cell)> {
        vec![
            ("NAMESPACE", Cell::text(&self.namespace)),
            ("CLAIM", Cell::text(&self.claim)),
            ("+VOLUME", Cell::text(&self.volume)),
            ("SIZE", Cell::size(self.size_bytes)),
            ("ACTION", Cell::text(format!("{:?}", self.action)).red_if(self.action == Action::Stay)),
            ("DETAIL", Cell::text(&self.detail)),
        ]
    }
}

#[derive(Default)]
struct DrainPlan {
    rows: Vec<PlanRow>,
    to_create: Vec<LocalVolumeMoveSpec>,
    under_way: Vec<Move>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report<'a> {
    can_be_removed: bool,
    /// What is on the node or disk now.
    items: &'a [PlanRow],
}

pub async fn run(cluster: &Cluster, options: &DrainOptions) -> anyhow::Result<Outcome> {
    let format = cluster.options.output;
    let mut view = ClusterView::load_with_pods(cluster, &NodeFilter::ALL).await?;
    let pools = find_pools(&view, options)?;
    let DrainPlan { rows, to_create, mut under_way } = plan_drain(cluster, &mut view, &pools, options).await?;
    if options.cancel {
        // A queued move would take the place of one that is cancelled before it.
        under_way.sort_by_key(Move::is_active);
        for found in under_way.iter().filter(|found| found.decision() != Some(Direction::Forward)) {
            move_volume::cancel(cluster, found, options.change, &options.settings).await?;
        }
        return Ok(Outcome::Success);
    }
    if !output::is_json_or_yaml(format) {
        output::print_table(format, &rows)?;
    }
    let paths = Vec::from_iter(pools.iter().map(|pool| pool.path.as_str())).join(", ");
    if !pools.is_empty() {
        output::print_note(format, format!("New volumes are kept away from {paths} on node {}.", options.node))?;
    }
    let is_confirmed = if to_create.is_empty() {
        confirm::unless_dry_run(options.change)
    } else {
        confirm::ask(options.change, "Move these volumes? Their pods are evicted, each when its copy has caught up.")?
    };
    if !is_confirmed {
        output::print_if_json_or_yaml(format, &Report { can_be_removed: is_empty(&rows), items: &rows })?;
        return Ok(Outcome::success_if(rows.iter().all(|row| row.action != Action::Stay)));
    }

    cordon(cluster, &view, &options.node, &pools).await?;
    for held in under_way.iter_mut().filter(|found| options.cutover && found.spec.cutover == CutoverMode::Manual) {
        held.spec.cutover = CutoverMode::Auto;
        let change = json!({"metadata": {"uid": held.uid}, "spec": {"cutover": CutoverMode::Auto}});
        cluster.patch::<LocalVolumeMove>(&held.name, change).await?;
    }
    for spec in to_create {
        under_way.push(request::create(cluster, spec).await?);
    }
    if !options.settings.no_wait {
        follow::follow(cluster, under_way).await?;
    }
    let mut view = ClusterView::load_with_pods(cluster, &NodeFilter::ALL).await?;
    let pools = find_pools(&view, options)?;
    let left = plan_drain(cluster, &mut view, &pools, options).await?.rows;
    report(cluster, options, &left)?;
    let is_as_asked = |row: &PlanRow| {
        row.action == Action::Wipe
            || row.action == Action::Moving && (options.settings.no_wait || options.settings.hold)
    };
    Ok(Outcome::success_if(left.iter().all(is_as_asked)))
}

fn is_empty(rows: &[PlanRow]) -> bool {
    rows.iter().all(|row| row.action == Action::Wipe)
}

fn report(cluster: &Cluster, options: &DrainOptions, left: &[PlanRow]) -> anyhow::Result<()> {
    let format = cluster.options.output;
    if output::print_if_json_or_yaml(format, &Report { can_be_removed: is_empty(left), items: left })? {
        return Ok(());
    }
    output::print_line("")?;
    output::print_table(format, left)?;
    let what = match &options.disk {
        Some(disk) => format!("The disk {disk} of node {}", options.node),
        None => format!("Node {}", options.node),
    };
    output::print_line(if left.is_empty() {
        format!("{what} has no volumes, and can be removed.")
    } else if is_empty(left) {
        format!(
            "{what} can be removed: no claim needs it. The copies above still hold their data, so let Berth wipe them first."
        )
    } else {
        format!("{what} cannot be removed yet. See to the volumes above, and run this command again.")
    })
}

/// The node's pools and devices, or all on the disk that is named: by a pool's path or ID, or by its mount point.
fn find_pools(view: &ClusterView, DrainOptions { node, disk, .. }: &DrainOptions) -> anyhow::Result<Vec<Pool>> {
    let state = &view.state;
    ensure!(state.nodes.contains_key(node) || state.pvs.on_node(node).next().is_some(), "there is no node {node}");
    state
        .agents
        .connected(node)
        .map_err(|why| anyhow!("node {node}: {why}. If it is dead for good, see kubectl berth forget"))?;
    let is_unmatched_glob = |pool: &Pool| pool.id.is_empty() && pool.path.contains(['*', '?', '[']);
    let mut pools: Vec<_> =
        state.agents.pools_of(node).iter().filter(|pool| !is_unmatched_glob(pool)).cloned().collect();
    if let Some(disk) = disk {
        let is_named = |pool: &Pool| pool.id == *disk || Path::new(&pool.path).starts_with(disk) && !disk.is_empty();
        let disk_id = |pool: &Pool| pool.space().map_or(pool.path.clone(), |space| space.id.to_owned());
        let disks = BTreeSet::from_iter(pools.iter().filter(|pool| is_named(pool)).map(disk_id));
        ensure!(disks.len() < 2, "{disk} has pools on several disks: name one of those pools");
        pools.retain(|pool| disks.contains(&disk_id(pool)));
        ensure!(!pools.is_empty(), "node {node} has no {disk}: see kubectl berth pools, and devices");
    }
    Ok(pools)
}

fn cordon_entry(pool: &Pool) -> &String {
    if pool.id.is_empty() { &pool.path } else { &pool.id }
}

async fn cordon(cluster: &Cluster, view: &ClusterView, node: &str, pools: &[Pool]) -> anyhow::Result<()> {
    let new: Vec<_> = pools.iter().filter(|pool| !pool.cordoned).collect();
    if new.is_empty() {
        return Ok(());
    }
    let add = |list: &mut Vec<String>| list.extend(new.iter().map(|pool| cordon_entry(pool).clone()));
    node_annotations::edit_list(cluster, node, names::CORDON, add).await?;
    let has_followed = async || {
        let inventory = view.fetch_inventory(cluster, node).await?;
        Ok(pools_and_devices(&inventory)
            .all(|pool| !pool.offered || new.iter().all(|cordoned| cordoned.path != pool.path)))
    };
    cluster.wait_until("the agent has followed", has_followed).await
}

/// Each move that is planned reserves its space in `view`, so that the next cannot count on it.
async fn plan_drain(
    cluster: &Cluster,
    view: &mut ClusterView,
    pools: &[Pool],
    options: &DrainOptions,
) -> anyhow::Result<DrainPlan> {
    let node = &options.node;
    if let Some(mut cordoned) = view.state.nodes.get(node).cloned() {
        cordoned.cordoned_pools.extend(pools.iter().map(cordon_entry).cloned());
        update::node(&mut view.state, node.clone(), Some(cordoned));
    }
    // A dry run must not count on the drained pools either.
    let reported = view.state.agents.pools_of(node);
    let is_drained = |pool: &Pool| pools.iter().any(|drained| drained.path == pool.path);
    let as_cordoned = (0..)
        .zip(reported)
        .filter(|(_, pool)| is_drained(pool))
        .map(|(index, pool)| (index, Pool { cordoned: true, offered: false, ..pool.clone() }));
    let change = Change { pools: as_cordoned.collect(), pool_count: reported.len().try_into()?, ..Default::default() };
    update::inventory_change(&mut view.state, node, change);
    let mut volumes = VolumeRow::all(view);
    volumes
        .retain(|row| row.node == *node && (options.disk.is_none() || pools.iter().any(|pool| pool.id == row.pool_id)));

    let mut drain = DrainPlan::default();
    let mut pods = BTreeMap::<String, Vec<LivePod>>::new();
    let mut planned = BTreeMap::<VolumeId, String>::new();
    for volume in volumes {
        let id: VolumeId = volume.id.parse()?;
        let claim = ClaimName { namespace: volume.namespace.clone(), name: volume.claim.clone() };
        let is_in_use = volume.state == VolumeState::Bound
            || view.state.moves.of_volume(&id).is_some_and(|(_, moving)| {
                moving.source.node == *node && moving.source.pool_id.as_str() == volume.pool_id
            });
        let (action, detail) = if !is_in_use {
            without_claim(view, &volume, &id)
        } else if let Some(found) = request::unfinished(view, &claim) {
            if drain.under_way.iter().all(|known| known.uid != found.uid) {
                drain.under_way.push(found.clone());
            }
            (Action::Moving, format!("the move {}: {}", found.name, found.status.message))
        } else if let Some(detail) = planned.get(&id) {
            (Action::Move, detail.clone())
        } else {
            let pods = match pods.entry(claim.namespace.clone()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(request::live_pods(cluster, &claim.namespace).await?),
            };
            match plan_move(view, claim, pods, options) {
                Ok((spec, plan)) => {
                    plan::reserve(&mut view.state, &plan);
                    for moved in &plan.volumes {
                        planned.insert(
                            moved.id.clone(),
                            format!("to {} on node {}", moved.destination.pool, moved.destination.node),
                        );
                    }
                    let is_from_other_disk =
                        |moved: &&MovedVolume| pools.iter().all(|pool| pool.id != moved.source.pool_id.as_str());
                    let others = Vec::from_iter(
                        plan.volumes.iter().filter(is_from_other_disk).map(|moved| moved.claim.as_str()),
                    );
                    if !others.is_empty() {
                        *planned.entry(id.clone()).or_default() +=
                            &format!(", with its pod's other claims: {}", others.join(", "));
                    }
                    drain.to_create.push(spec);
                    (Action::Move, planned.get(&id).cloned().unwrap_or_default())
                }
                Err(Obstacle::Wait(MoveWaitReason::Queued, why)) => (Action::Moving, why),
                Err(Obstacle::Wait(_, why) | Obstacle::Fail(why) | Obstacle::Needless(why)) => (Action::Stay, why),
            }
        };
        let VolumeRow { namespace, claim, name, size_bytes, .. } = volume;
        drain.rows.push(PlanRow { namespace, claim, volume: name, size_bytes, action, detail });
    }
    for claim in relocate::foreign_claims_on(&view.state, node).filter(|_| options.disk.is_none()) {
        drain.rows.push(PlanRow {
            namespace: claim.reference.namespace.clone(),
            claim: claim.reference.name.clone(),
            volume: claim.volume_name.clone().unwrap_or_default(),
            size_bytes: claim.resize.as_ref().map_or(0, |resize| resize.capacity.0),
            action: Action::Stay,
            detail: "its volume is not Berth's: import it and run this command again, or move its data yourself".into(),
        });
    }
    // The volumes of a pool that cannot be read are in no inventory.
    for pool in pools.iter().filter(|pool| pool.space().is_none() && !pool.id.is_empty()) {
        let detail = format!("{} cannot be read, and may have volumes: {}", pool.path, pool.problem);
        drain.rows.push(PlanRow {
            namespace: String::new(),
            claim: String::new(),
            volume: String::new(),
            size_bytes: 0,
            action: Action::Stay,
            detail,
        });
    }
    Ok(drain)
}

/// A volume of a drained disk goes to another disk of its node if it can.
fn plan_move(
    view: &ClusterView,
    claim: ClaimName,
    pods: &[LivePod],
    options: &DrainOptions,
) -> Result<(LocalVolumeMoveSpec, plan::Plan), Obstacle> {
    let elsewhere = request::spec(claim, &options.settings);
    let same_node = LocalVolumeMoveSpec { node: Some(options.node.clone()), ..elsewhere.clone() };
    match options.disk.as_ref().map(|_| request::plan(view, &same_node, pods)) {
        Some(Ok(plan)) => Ok((same_node, plan)),
        _ => request::plan(view, &elsewhere, pods).map(|plan| (elsewhere, plan)),
    }
}

/// What becomes of a volume that no claim uses where it is.
fn without_claim(view: &ClusterView, volume: &VolumeRow, id: &VolumeId) -> (Action, String) {
    let VolumeRow { name, node, problem, .. } = volume;
    let state = &view.state;
    let leftover = state
        .leftover_copies(id)
        .find(|copy| copy.location.node == *node && copy.location.pool.as_str() == volume.pool_id);
    if let Some(until) = leftover.and_then(|copy| discard::kept_until(state, id, copy)) {
        return (
            Action::Wipe,
            format!("an old copy, which is wiped at {until:.0}, or now by kubectl berth purge {name} --node {node}"),
        );
    }
    let stays = |why: &str| (Action::Stay, why.to_owned());
    match volume.state {
        VolumeState::Wiping => (Action::Wipe, "it is being wiped".into()),
        VolumeState::Prepared => (Action::Moving, "it is being made: run this command again".into()),
        VolumeState::Filling if leftover.is_some() => (Action::Wipe, "an unfinished copy".into()),
        VolumeState::Filling => {
            (Action::Moving, "a move is copying to here, and will choose another place or end".into())
        }
        VolumeState::Sealed if problem.is_empty() => {
            stays("an old copy, whose newer one cannot be reached: see kubectl berth status")
        }
        VolumeState::Orphan if !problem.is_empty() => stays(problem),
        VolumeState::Orphan => {
            stays(&format!("{name} has no PersistentVolume: adopt it and run this command again, or purge it"))
        }
        VolumeState::Released | VolumeState::Available | VolumeState::Failed if problem.is_empty() => {
            stays(&format!("{name} has no claim: adopt it and run this command again, or have it wiped"))
        }
        _ if problem.is_empty() => stays("see kubectl berth status"),
        _ => stays(problem),
    }
}
