//! Choosing where a claim's volume goes. [`place`] is a pure function of the world and of what was tried before.

mod demand;
mod fit;
mod matching;
mod pack;
mod pod_fit;
mod verdict;

use std::collections::{HashMap, HashSet};

use berth_shared::ids::{PoolId, Uid};
use demand::Demand;
pub use demand::Order;
use fit::Fit;
use pod_fit::PodFit;
pub use verdict::Why;
use verdict::{Unfit, Verdicts};

use crate::{
    model::{Claim, ClaimRef, Connection, Site},
    world::World,
};

/// What was tried lately for the claims of one pod.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// Nodes that the scheduler chose and got back.
    pub handed_back: HashSet<String>,
    /// The versions of claims that Berth has changed since. The world may still show them.
    pub stale_versions: HashSet<(Uid, String)>,
    /// Pools that refused, with their words.
    pub refused: HashMap<Site, String>,
    /// Whether the scheduler has had its time to hand over all of the pod's claims.
    pub impatient: bool,
}

#[derive(Debug)]
pub enum Decision {
    /// Prepare all these volumes, on one node.
    Place(Vec<(Order, Site)>),
    /// Ask the scheduler to choose again.
    HandBack { node: String, claims: Vec<(ClaimRef, String)>, why: String },
    /// Select a node for claims that the scheduler will not, so that Kubernetes hands them over.
    Select { node: String, claims: Vec<(ClaimRef, String)> },
    /// Nothing can be done for now, for this reason.
    Wait(Why),
    /// The pod, or the scheduler's choice for its other claims, is about to show.
    AwaitSiblings,
    /// Another task is preparing one of these volumes.
    Busy,
    /// It is the turn of the scheduler, or of Kubernetes' volume controller.
    Idle,
}

pub fn place(world: &World, claim: &Claim, history: &History) -> Decision {
    let demand = match Demand::gather(world, claim) {
        Ok(demand) => demand,
        Err(why) if world.is_asked_for(claim) => return Decision::Wait(why.into()),
        Err(_) => return Decision::Idle,
    };
    let placer = Placer { world, demand: &demand, history };
    let claims = || demand.wants.iter().map(|want| &want.order.claim);
    let is_stale = |c: &Claim| history.stale_versions.contains(&(c.reference.uid.clone(), c.resource_version.clone()));
    let is_prepared = !world.stored(&claim.volume_id()).is_empty();
    let selected = claims().find_map(|claim| claim.selected_node.as_deref());
    // Kubernetes first looks for an existing volume, and then annotates the claim.
    if claims().any(is_stale) || !claim.handed_over && (demand.immediate || claim.selected_node.is_some()) {
        return Decision::Idle;
    }
    if claims().any(|claim| world.is_reserved(&claim.volume_id())) {
        return Decision::Busy;
    }
    let unselected = || claims().filter(|claim| claim.selected_node.is_none());
    let incomplete = unselected().next().is_some() && !demand.names_node() || claim.scheduled && demand.pod.is_none();
    if selected.is_some() && incomplete && !is_prepared && !history.impatient {
        return Decision::AwaitSiblings;
    }
    let decision = match (demand.pinned, selected) {
        (Some(node), _) if demand.immediate || demand.names_node() || selected.is_some() || is_prepared => {
            placer.at_pinned(node)
        }
        _ if let Some(fit) = placer.earlier(claim) => placer.take(fit),
        (None, _) if demand.immediate => placer.anywhere(),
        (None, Some(node)) => placer.at_selected(node),
        _ => placer.unselected(),
    };
    match decision {
        Decision::Place(plan) if !claim.handed_over => {
            let node = plan.into_iter().next().map(|(_, site)| site.node).unwrap_or_default();
            Decision::Select { node, claims: unselected().map(versioned).collect() }
        }
        decision => decision,
    }
}

/// The pools that would take a claim and those of its pod, or why the node cannot.
pub type Verdict = Result<Vec<PoolId>, String>;

pub fn verdicts(world: &World, claim: &Claim) -> Result<Vec<(String, Verdict)>, String> {
    let (demand, history) = (Demand::gather(world, claim)?, History::default());
    let (placer, pod) = (Placer { world, demand: &demand, history: &history }, PodFit::new(world, &demand, true));
    let judge =
        |name, node| pod.allows(name, node).and_then(|_| pod.has_room(name, node)).and_then(|()| placer.fit(name));
    Ok(world
        .nodes
        .iter()
        .map(|(name, node)| (name.clone(), judge(name, node).map(|fit| fit.pools).map_err(|unfit| unfit.to_string())))
        .collect())
}

fn versioned(claim: &Claim) -> (ClaimRef, String) {
    (claim.reference.clone(), claim.resource_version.clone())
}

struct Placer<'a> {
    world: &'a World,
    demand: &'a Demand<'a>,
    history: &'a History,
}

impl<'a> Placer<'a> {
    fn fit(&self, node: &'a str) -> Result<Fit<'a>, Unfit<'a>> {
        fit::on_node(self.world, self.demand, self.history, node, self.world.nodes.get(node).ok_or(Unfit::NoNode)?)
    }

    fn take(&self, fit: Fit) -> Decision {
        let sites = fit.pools.into_iter().map(|pool| Site { node: fit.node.into(), pool });
        Decision::Place(self.demand.wants.iter().map(|want| want.order.clone()).zip(sites).collect())
    }

    /// The best node that the pod allows, or the verdict on each. With `needs_room`, its resources count too.
    fn best(&self, pod: &PodFit<'a>, needs_room: bool) -> Result<Fit<'a>, Verdicts<'a>> {
        let (mut best, mut verdicts) = (None, Verdicts::default());
        for (name, node) in &self.world.nodes {
            let has_room = || if needs_room { pod.has_room(name, node) } else { Ok(()) };
            let better = pod.allows(name, node).and_then(|soft| {
                let fit = fit::on_node(self.world, self.demand, self.history, name, node)
                    .map_err(|unfit| has_room().err().unwrap_or(unfit))?;
                let rank = (fit.crowd, fit.new_volumes, soft, fit.takes, std::cmp::Reverse(fit.room));
                // Few nodes get this far, which saves most lookups.
                best.as_ref().is_none_or(|(best, _)| rank < *best).then(|| has_room().map(|()| (rank, fit))).transpose()
            });
            match better {
                Ok(better) => best = better.or(best),
                Err(unfit) => verdicts.push(name, unfit),
            }
        }
        best.map(|(_, fit)| fit).ok_or(verdicts)
    }

    /// Berth's own choice, among the nodes that the pod can follow to.
    fn choose(&self) -> Result<Fit<'a>, Verdicts<'a>> {
        self.best(&PodFit::new(self.world, self.demand, true), true)
    }

    fn at_pinned(&self, node: &'a str) -> Decision {
        match self.fit(node) {
            Ok(fit) => self.take(fit),
            Err(unfit) => {
                let message = format!("it must be on node {node}, with its pod or the pod's volumes, but {unfit}");
                Decision::Wait(Why { message, cause: unfit.cause() })
            }
        }
    }

    fn anywhere(&self) -> Decision {
        self.choose().map_or_else(|verdicts| Decision::Wait(verdicts.into()), |fit| self.take(fit))
    }

    fn at_selected(&self, node: &'a str) -> Decision {
        let Demand { pod, unevaluated, .. } = self.demand;
        let may_choose = pod.is_some() && unevaluated.is_none();
        let beside_inbound =
            |fit| PodFit::new(self.world, self.demand, false).has_room_beside_inbound(node).map(|()| fit);
        let unfit = match self.fit(node).and_then(beside_inbound) {
            Ok(fit) if fit.crowd > 0 && may_choose => {
                return self.take(self.choose().ok().filter(|other| other.crowd < fit.crowd).unwrap_or(fit));
            }
            Ok(fit) => return self.take(fit),
            Err(unfit) => unfit,
        };
        let why = format!("node {node} cannot serve: {unfit}");
        let untried = self.world.agents.get(node).is_some_and(|agent| agent.connection == Connection::Untried);
        // With no pod nobody would choose again, so the claim stays unless the node is out of the question.
        let worth_asking = if pod.is_some() { unfit.is_published() || !may_choose } else { unfit.is_final() };
        let wait = |message| Decision::Wait(Why { message, cause: unfit.cause() });
        if untried {
            wait(why)
        } else if worth_asking && !self.history.handed_back.contains(node) {
            let claims =
                self.demand.wants.iter().map(|want| &want.order.claim).filter(|claim| claim.selected_node.is_some());
            Decision::HandBack { node: node.into(), claims: claims.map(versioned).collect(), why }
        } else if may_choose {
            self.anywhere()
        } else if let Some(constraint) = unevaluated {
            wait(format!("{why}. Berth picks no other node, since it cannot evaluate the pod, which has {constraint}"))
        } else {
            wait(why)
        }
    }

    /// The node of an earlier try, if the pod can still follow there. A PersistentVolume may be about to name it, and
    /// its volume takes room that the scheduler would miss.
    fn earlier(&self, claim: &Claim) -> Option<Fit<'a>> {
        let fit = self.world.stored(&claim.volume_id()).iter().find_map(|volume| self.fit(&volume.site.node).ok())?;
        let pod = PodFit::new(self.world, self.demand, false);
        let may_choose = self.demand.immediate || self.demand.pod.is_some() && self.demand.unevaluated.is_none();
        let node = self.world.nodes.get(fit.node)?;
        (may_choose && pod.allows(fit.node, node).is_ok() && pod.has_room(fit.node, node).is_ok()).then_some(fit)
    }

    /// A claim that waits for the scheduler, which never says why it finds no room.
    fn unselected(&self) -> Decision {
        let pod = PodFit::new(self.world, self.demand, false);
        match self.demand.pod.map(|_| self.best(&pod, false)) {
            Some(Err(verdicts)) if verdicts.concern_storage() => Decision::Wait(verdicts.into()),
            _ => Decision::Idle,
        }
    }
}

#[cfg(test)]
mod tests;
