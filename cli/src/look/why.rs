//! `why`.

use anyhow::{Context, ensure};
use berth_controller::{
    api::names::PROVISIONER,
    insight::{obstacle, verdicts},
};
use serde::Serialize;

use crate::{
    Finding,
    cluster::Cluster,
    output::{self, Cell, Row, cell, yes_or_no},
    picture::Picture,
};

#[derive(Serialize)]
struct Answer {
    summary: String,
    items: Vec<Verdict>,
}

#[derive(Serialize)]
struct Verdict {
    node: String,
    fits: bool,
    /// The paths of the pools that would take the claim and its pod's others.
    pools: Vec<String>,
    reason: String,
}

impl Row for Verdict {
    fn cells(&self) -> Vec<(&'static str, Cell)> {
        let why = if self.fits { format!("in {}", self.pools.join(", ")) } else { self.reason.clone() };
        vec![("NODE", cell(&self.node)), ("FITS", yes_or_no(self.fits).red_if(!self.fits)), ("WHY", cell(why))]
    }
}

pub async fn run(cluster: &Cluster, name: &str) -> anyhow::Result<Finding> {
    let (picture, namespace) =
        (Picture::with_pods(cluster, &crate::options::Only { node: None }).await?, cluster.namespace());
    let (world, name) = (&picture.world, name.trim_start_matches("pvc/"));
    let claim = world
        .claim_named(namespace, name)
        .with_context(|| format!("there is no claim {name} in the namespace {namespace}"))?;
    let (pv, class) = (world.pvs.get(&claim.volume()), world.classes.get(&claim.class));
    ensure!(
        pv.is_some() || claim.handed_over || class.is_some_and(|class| class.provisioner == PROVISIONER),
        "the claim's class {:?} is not Berth's, or does not exist",
        claim.class
    );
    let judged = if claim.wants_volume() { verdicts(world, claim) } else { Ok(Vec::new()) };
    let items = judged.iter().flatten().map(|(node, verdict)| {
        let path = |pool| Some(world.agents.get(node)?.pool(pool)?.path.clone());
        let (pools, reason) =
            (verdict.iter().flatten().filter_map(path).collect(), verdict.clone().err().unwrap_or_default());
        Verdict { node: node.clone(), fits: verdict.is_ok(), pools, reason }
    });
    let items: Vec<_> = items.collect();
    let fitting = items.iter().filter(|verdict| verdict.fits).count();
    let problem = judged.err().or_else(|| obstacle(world, &claim.volume()).map(|notice| notice.message));
    let is_fine = problem.is_none() && (fitting > 0 || pv.is_some());
    let summary = match (pv.and_then(|pv| pv.site.as_ref()), problem) {
        _ if fitting == 0 && !items.is_empty() => "The claim waits, since no node fits.".into(),
        (_, Some(problem)) => format!("The claim has a problem: {problem}."),
        (Some((site, path)), _) => format!("The claim has its volume on node {}, in {path}.", site.node),
        _ if !claim.wants_volume() => {
            "The claim is being deleted, is left to a populator, or names another volume.".into()
        }
        _ if !world.is_asked_for(claim) => "The claim waits for a pod that uses it.".into(),
        _ => format!("{fitting} nodes fit. If the claim goes on waiting, read its Events and its pod's."),
    };
    let answer = Answer { summary, items };
    if !output::for_programs(cluster.options.output, &answer)? {
        output::say(&answer.summary)?;
        output::table(cluster.options.output, &answer.items)?;
    }
    Ok(if is_fine { Finding::Fine } else { Finding::Trouble })
}
