//! `status`: the gist, and a doctor's checks.

use std::collections::BTreeSet;

use berth_controller::{
    api::{
        LocalStorageStatus,
        names::{self, ledger},
    },
    insight::{Reason, Wish, obstacle},
};
use berth_shared::proto::{CleanPhase, Layout, VolumeState};
use k8s_openapi::{api::coordination::v1::Lease, jiff::Timestamp};
use kube::ResourceExt;
use serde::Serialize;

use super::{
    checks::{Check, Level, finding, show},
    volumes::VolumeRow,
};
use crate::{
    Finding,
    cluster::Cluster,
    options::Only,
    output::{self, Cell, Row, cell},
    picture::{Picture, is_part},
};

/// A leader renews its Lease far more often. This also allows for a clock that is off.
const STALE_SECONDS: i64 = 60;

#[derive(Serialize)]
struct Storage {
    name: String,
    #[serde(flatten)]
    status: LocalStorageStatus,
}

impl Row for Storage {
    fn cells(&self) -> Vec<(&'static str, Cell)> {
        let LocalStorageStatus { storage_class, nodes, capacity, allocated, volumes, orphans, lost_volumes, .. } =
            &self.status;
        vec![
            ("STORAGE", cell(&self.name)),
            ("CLASS", cell(storage_class)),
            ("NODES", cell(format!("{}/{}", nodes.ready, nodes.selected)).red_if(nodes.ready == 0)),
            ("CAPACITY", cell(capacity)),
            ("ALLOCATED", cell(allocated)),
            ("VOLUMES", cell(volumes)),
            ("ORPHANS", cell(orphans)),
            ("LOST", cell(lost_volumes).red_if(*lost_volumes > 0)),
        ]
    }
}

#[derive(Serialize)]
struct Status {
    leader: Option<String>,
    agents: usize,
    storages: Vec<Storage>,
    checks: Vec<Check>,
}

async fn leader(cluster: &Cluster, picture: &Picture) -> anyhow::Result<Option<String>> {
    let lease = cluster.within::<Lease>(&picture.namespace).get_opt("berth-controller").await?;
    let is_fresh = |renewed: &Timestamp| Timestamp::now().duration_since(*renewed).as_secs() < STALE_SECONDS;
    let spec = lease
        .and_then(|lease| lease.object.spec)
        .filter(|spec| spec.renew_time.as_ref().is_some_and(|time| is_fresh(&time.0)));
    Ok(spec.and_then(|spec| spec.holder_identity).filter(|holder| !holder.is_empty()))
}

fn check_berth(picture: &Picture, has_leader: bool) -> Vec<Check> {
    let namespace = &picture.namespace;
    let mut checks = Vec::new();
    if !has_leader {
        let remedy = format!(
            "no controller leads, so no claim is served: check kubectl -n {namespace} get pods, or give --berth-namespace"
        );
        checks.push(Check::new(Level::Problem, "Leader", "controller", remedy));
    }
    for pod in picture.pods.iter().filter(|pod| is_part(pod, "controller") || is_part(pod, "agent")) {
        let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        if !conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True") {
            let remedy = format!("it is not ready: run kubectl -n {namespace} describe pod {}", pod.name_any());
            checks.push(Check::new(Level::Problem, "Pod", format!("pod/{}", pod.name_any()), remedy));
        }
    }
    checks.extend(
        picture.silent.iter().map(|(node, why)| Check::new(Level::Problem, "Agent", format!("node/{node}"), why)),
    );
    let versions: BTreeSet<_> = picture.inventories.values().map(|info| info.version.as_str()).collect();
    if versions.len() > 1 {
        checks.push(Check::new(Level::Note, "Version", "agents", format!("they run {versions:?}: finish the upgrade")));
    }
    if picture.world.storages.is_empty() {
        checks.push(Check::new(
            Level::Note,
            "Storage",
            "cluster",
            "there is no LocalStorage: create one to get a class",
        ));
    }
    for node in picture.world.ledger.entries.keys().filter_map(|key| key.strip_prefix(ledger::HOLD)) {
        let remedy = format!("it is under a maintenance hold: kubectl berth hold --release {node} ends that");
        checks.push(Check::new(Level::Note, "Hold", format!("node/{node}"), remedy));
    }
    checks
}

/// The objects that cannot be read. Only those that Berth's volumes depend on are a problem of its own.
fn check_objects(picture: &Picture) -> Vec<Check> {
    let check = |unreadable: &berth_controller::insight::Unreadable| {
        let level = if ["LocalStorage", "Node"].contains(&&*unreadable.kind) { Level::Problem } else { Level::Note };
        Check::new(level, "Unreadable", format!("{}/{}", unreadable.kind.to_lowercase(), unreadable.name), unreadable)
    };
    picture.world.all_unreadable().map(check).collect()
}

/// The destructive requests that stand, and those that have lapsed and were left behind.
fn check_requests(picture: &Picture) -> Vec<Check> {
    let (world, mut checks) = (&picture.world, Vec::new());
    for (name, node) in &world.nodes {
        for (id, wish) in &node.wishes {
            let Wish::Purge { token } = wish else { continue };
            let remove = format!("kubectl annotate node {name} {}{id}-", names::PURGE_PREFIX);
            let has_it = |volume: &berth_shared::proto::Volume| volume.id == id.as_str() && volume.pv_uid == *token;
            let is_void = picture.inventories.get(name).is_some_and(|info| {
                info.pools.iter().chain(&info.devices).all(|pool| pool.problem.is_empty())
                    && !info.volumes.iter().any(has_it)
            });
            let (level, message) = match world.ledger.has_lapsed(name, id, token) || is_void {
                true => {
                    (Level::Note, format!("its purge is over or has lapsed, and does nothing: remove it by {remove}"))
                }
                false => (
                    Level::Problem,
                    format!("its purge is asked for, and wipes it if it is an orphan: to withdraw that, run {remove}"),
                ),
            };
            checks.push(Check::new(level, "Purge", format!("{name}:{id}"), message));
        }
        for token in &node.enrol_tokens {
            let message = format!(
                "the enrolment {token} wipes its device if the agent has yet to see it, and otherwise does nothing: \
                 remove it from the Node's annotation {}",
                names::ENROL
            );
            checks.push(Check::new(Level::Note, "Enrol", format!("node/{name}"), message));
        }
    }
    for pv in world.pvs.values().filter(|pv| pv.abandoned) {
        let message = format!(
            "it is being given up, so its claim and pods are deleted: to stop that, remove its annotation {}",
            names::ABANDONED
        );
        checks.push(Check::new(Level::Problem, "Forget", format!("pv/{}", pv.name()), message));
    }
    checks
}

fn check_storage(picture: &Picture) -> Vec<Check> {
    let mut checks = Vec::new();
    for (name, storage) in &picture.world.storages {
        let problems = storage.status.iter().flat_map(|status| &status.problems);
        checks.extend(
            problems.map(|problem| Check::new(Level::Problem, "Storage", format!("localstorage/{name}"), problem)),
        );
    }
    for (node, pool) in picture.pools() {
        let subject = format!("{node}:{}", pool.path);
        // A LocalStorage's status has at most ten problems, and a pool may have no LocalStorage.
        if pool.state() == berth_shared::proto::PoolState::Hung {
            checks.push(Check::new(Level::Problem, "Hung", &subject, &pool.problem));
        }
        if pool.cordoned {
            let remedy = format!("it is cordoned: kubectl berth uncordon {node} {} ends that", pool.path);
            checks.push(Check::new(Level::Note, "Cordon", &subject, remedy));
        }
        let filesystem = pool.filesystem.as_ref().filter(|_| pool.layout() == Layout::Directory);
        if filesystem.is_some_and(|filesystem| filesystem.used_bytes > filesystem.size_bytes / 10 * 9) {
            checks.push(Check::new(
                Level::Problem,
                "Space",
                &subject,
                "its filesystem is over 90% full: free some space or add a disk",
            ));
        }
    }
    checks
}

fn check_volumes(picture: &Picture) -> Vec<Check> {
    let world = &picture.world;
    let wished = world.nodes.values().flat_map(|node| &node.wishes).map(|(id, _)| id);
    let ids: BTreeSet<_> = world.pvs.keys().chain(&world.pending).chain(wished).collect();
    let notices =
        ids.into_iter().filter_map(|id| obstacle(world, id)).filter(|notice| notice.reason != Reason::VolumeOrphaned);
    let mut checks = Vec::from_iter(notices.map(|notice| {
        let level = if notice.reason == Reason::VolumeDeleteDelayed { Level::Note } else { Level::Problem };
        let subject = [notice.about.namespace, notice.about.name].into_iter().flatten().collect::<Vec<_>>().join("/");
        Check::new(level, &format!("{:?}", notice.reason), subject, notice.message)
    }));
    for (node, volume) in picture.volumes() {
        let held_up = volume.wipe.as_ref().filter(|wipe| wipe.phase() != CleanPhase::Wiping && !wipe.detail.is_empty());
        let problem = match held_up {
            Some(wipe) => Some(("Wipe", format!("its wipe is held up: {}", wipe.detail))),
            None => {
                (volume.state() == VolumeState::Frozen).then(|| ("Frozen", format!("it is frozen: {}", volume.problem)))
            }
        };
        checks.extend(
            problem.map(|(check, message)| Check::new(Level::Problem, check, format!("{node}:{}", volume.id), message)),
        );
    }
    for row in VolumeRow::all(picture).iter().filter(|row| row.is_orphan()) {
        let remedy = "it holds data and has no PersistentVolume: run kubectl berth adopt or purge on it";
        checks.push(Check::new(Level::Note, "Orphan", format!("{}:{}", row.node, row.id), remedy));
    }
    checks
}

pub async fn run(cluster: &Cluster) -> anyhow::Result<Finding> {
    let (picture, format) = (Picture::with_pods(cluster, &Only { node: None }).await?, cluster.options.output);
    let leader = leader(cluster, &picture).await?;
    let storages = picture
        .world
        .storages
        .iter()
        .map(|(name, s)| Storage { name: name.clone(), status: s.status.clone().unwrap_or_default() });
    let checks = [
        check_berth(&picture, leader.is_some()),
        check_objects(&picture),
        check_storage(&picture),
        check_requests(&picture),
        check_volumes(&picture),
    ]
    .concat();
    let status = Status { leader, agents: picture.inventories.len(), storages: storages.collect(), checks };
    if !output::for_programs(format, &status)? {
        let (leader, nodes) = (status.leader.as_deref().unwrap_or("none"), picture.world.nodes.len());
        output::say(format!("Leader: {leader}. Agents: {} answer, of {nodes} nodes.", status.agents))?;
        output::raw("\n").and_then(|()| output::table(format, &status.storages)).and_then(|()| output::raw("\n"))?;
        show(format, &status.checks)?;
        if finding(&status.checks) == Finding::Fine {
            output::say("No problems found.")?;
        }
    }
    Ok(finding(&status.checks))
}
