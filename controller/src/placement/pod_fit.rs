//! Whether a pod could run on a node that Berth picks. With no pod, the LocalStorage's tolerations stand in.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
};

use k8s_openapi::api::core::v1::Toleration;

use super::{demand::Demand, matching, verdict::Unfit};
use crate::{
    model::{Node, Pod, Resources},
    world::World,
};

pub struct PodFit<'a> {
    world: &'a World,
    demand: &'a Demand<'a>,
    tolerations: Vec<Toleration>,
    /// The requests of other pods that will follow their volumes, by node.
    inbound: HashMap<&'a str, Resources>,
    /// The topology domains that other pods' anti-affinity closes to this one, as keys and values.
    closed: HashSet<(&'a str, &'a str)>,
}

/// The node that a pod is on or that its volumes will bring it to, or else, if `tentative`, the scheduler's choice.
fn destination<'a>(world: &'a World, pod: &'a Pod, tentative: bool) -> Option<&'a str> {
    pod.node.as_deref().or_else(|| {
        let needs = pod.needs.as_ref()?;
        let claims = || needs.claims.iter().filter_map(|name| world.claim_named(&needs.namespace, name));
        let sited = claims().find_map(|claim| world.site_of(&claim.volume())).map(|site| site.node.as_str());
        sited.or_else(|| claims().filter(|_| tentative).find_map(|claim| claim.selected_node.as_deref()))
    })
}

impl<'a> PodFit<'a> {
    /// `tentative` counts in the pods whose claims the scheduler has handed over and Berth has yet to place.
    pub fn new(world: &'a World, demand: &'a Demand<'a>, tentative: bool) -> Self {
        let mut fit = Self { world, demand, tolerations: Vec::new(), inbound: HashMap::new(), closed: HashSet::new() };
        let Some((pod, needs)) = demand.pod else {
            let declared = demand.wants.iter().flat_map(|want| &want.order.storage.spec.tolerations);
            fit.tolerations = declared.map(Toleration::from).collect();
            return fit;
        };
        fit.tolerations = needs.tolerations.clone();
        let placed = |other: &'a Pod| {
            destination(world, other, tentative).filter(|_| !std::ptr::eq(other, pod)).map(|node| (node, other))
        };
        for (node, other) in world.unscheduled_pods().filter_map(placed) {
            fit.inbound.entry(node).or_default().add(&other.requests);
        }
        for (node, other) in world.repelling_pods().filter_map(placed) {
            let keys = other.repels.iter().filter(|term| term.applies_to(needs)).map(|term| term.topology_key.as_str());
            fit.closed.extend(keys.filter_map(|key| Some((key, world.nodes.get(node)?.labels.get(key)?.as_str()))));
        }
        fit
    }

    /// Checks all but the node's compute resources, and ranks the node by the soft rules, lowest first.
    pub fn allows(&self, name: &str, node: &'a Node) -> Result<(usize, Reverse<i64>), Unfit<'a>> {
        let check = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };
        check(!node.unreadable, Unfit::UnreadableNode)?;
        check(node.ready, Unfit::NotReady)?;
        check(!node.cordoned, Unfit::Cordoned)?;
        let mut soft_taints = 0;
        for taint in node.taints.iter().filter(|taint| !self.tolerations.iter().any(|t| matching::tolerates(t, taint)))
        {
            check(taint.effect == "PreferNoSchedule", Unfit::Tainted(&taint.key))?;
            soft_taints += 1;
        }
        let Some((_, needs)) = self.demand.pod else { return Ok((soft_taints, Reverse(0))) };

        let selected = needs.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value));
        check(
            selected && needs.required.iter().all(|terms| matching::selector_matches(terms, name, node)),
            Unfit::PodSelector,
        )?;
        let reached = self.demand.other_volumes.iter().all(|terms| matching::selector_matches(terms, name, node));
        check(reached && self.demand.pinned.is_none_or(|pinned| pinned == name), Unfit::OtherVolume)?;
        check(!self.is_closed(node), Unfit::Repelled)?;
        let liked = needs.preferred.iter().filter(|term| matching::term_matches(&term.preference, name, node));
        Ok((soft_taints, Reverse(liked.map(|term| i64::from(term.weight)).sum())))
    }

    fn is_closed(&self, node: &Node) -> bool {
        !self.closed.is_empty()
            && node.labels.iter().any(|(key, value)| self.closed.contains(&(key.as_str(), value.as_str())))
    }

    /// Checks the scheduler's own choice against the pods that Berth has sent there, which the scheduler cannot see.
    pub fn has_room_beside_inbound(&self, name: &str) -> Result<(), Unfit<'a>> {
        match self.world.nodes.get(name) {
            Some(node) if self.is_closed(node) => Err(Unfit::Repelled),
            Some(node) if self.inbound.contains_key(name) => self.has_room(name, node),
            _ => Ok(()),
        }
    }

    pub fn has_room(&self, name: &str, node: &Node) -> Result<(), Unfit<'a>> {
        let Some((pod, _)) = self.demand.pod else { return Ok(()) };
        let others = [self.world.requested(name), self.inbound.get(name)];
        let taken =
            |resource| others.iter().flatten().fold(0, |sum: u64, others| sum.saturating_add(others.get(resource)));
        let short = pod
            .requests
            .iter()
            .find(|&(resource, amount)| amount > node.allocatable.get(resource).saturating_sub(taken(resource)));
        short.map_or(Ok(()), |(resource, _)| Err(Unfit::Short(resource)))
    }
}
