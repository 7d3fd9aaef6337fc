//! `check-uninstall`. Uninstalling destroys nothing, but some things go on only with Berth.

use berth_controller::{
    api::{Layout, names},
    insight::Phase,
};
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use kube::{ResourceExt, api::ListParams};
use serde_json::json;

use super::{
    checks::{Check, Level, finding, show},
    volumes::VolumeRow,
};
use crate::{Finding, cluster::Cluster, options::Only, output, picture::Picture};

pub async fn run(cluster: &Cluster) -> anyhow::Result<Finding> {
    let picture = Picture::take(cluster, &Only { node: None }).await?;
    let problem = |check, subject: &str, message| Check::new(Level::Problem, check, subject, message);
    let mut checks = Vec::from_iter(picture.silent.iter().map(|(node, why)| problem("Agent", node, why.as_str())));
    for pv in picture.world.pvs.values() {
        let is_doomed = pv.phase != Phase::Bound
            && pv.claim.is_some()
            && pv.reclaim_policy == "Delete"
            && !pv.keep
            && !pv.kept_by_claim;
        checks.push(match pv.layout {
            _ if is_doomed => problem("Wipe", pv.name(), "it is released and would stay unwiped: wait for its wipe"),
            _ if pv.import.is_some() => problem("Import", pv.name(), "its import is unfinished: repeat or undo it"),
            _ if pv.damage.is_some() => {
                problem("Volume", pv.name(), "it cannot be read whole: see kubectl berth status")
            }
            Some(Layout::Image | Layout::Device) if pv.phase == Phase::Bound && pv.other_name.is_none() => problem(
                "Link",
                pv.name(),
                "it cannot be mounted after a reboot without the agent: move its data, or reinstall first",
            ),
            _ => Check::new(
                Level::Note,
                "Volume",
                pv.name(),
                "it stays usable; without Berth it is never wiped, and its finalizer stays",
            ),
        });
    }
    for row in VolumeRow::all(&picture)
        .iter()
        .filter(|row| row.id.parse().is_ok_and(|id| !picture.world.pvs.contains_key(&id)))
    {
        checks.push(match row.is_orphan() || row.state == "Committed" {
            true => Check::new(Level::Note, "Orphan", &row.id, format!("its data stays on node {}", row.node)),
            false => problem("Wipe", &row.id, "Berth is still making or wiping it: wait"),
        });
    }
    let paused = || ListParams::default().labels(names::PAUSE);
    let (deployments, sets) = tokio::try_join!(
        cluster.list_as::<Deployment, _>(paused(), |workload| workload.object),
        cluster.list_as::<StatefulSet, _>(paused(), |workload| workload.object),
    )?;
    for name in deployments.iter().map(ResourceExt::name_any).chain(sets.iter().map(ResourceExt::name_any)) {
        checks.push(problem("Expansion", &name, "it is scaled down to grow a volume, and would stay so: wait"));
    }
    checks.sort_by(|a, b| a.subject.cmp(&b.subject));
    if !output::for_programs(cluster.options.output, &json!({"checks": checks}))? {
        show(cluster.options.output, &checks)?;
        if finding(&checks) == Finding::Fine {
            output::say("Berth can be uninstalled. That destroys no data.")?;
        }
    }
    Ok(finding(&checks))
}
