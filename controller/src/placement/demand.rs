//! What must be placed together: a claim, and the other new claims of its pod.

use std::{cell::Cell, collections::HashMap, sync::Arc};

use berth_shared::{bytes::Bytes, proto};
use k8s_openapi::api::core::v1::NodeSelector;
use kube::ResourceExt;

use crate::{
    api::{AntiAffinityMode, Layout, LocalStorage},
    model::{Claim, Class, Group, Needs, Pod, Reach, Request, Site, Stored},
    world::World,
};

/// The most claims of one pod that are placed together.
const MAX_CLAIMS: usize = 64;
/// `mkfs.xfs` refuses less.
const SMALLEST_XFS: Bytes = Bytes::mib(300);

/// A claim that has passed the checks.
#[derive(Clone, Debug)]
pub struct Order {
    pub claim: Claim,
    pub request: Request,
    pub class: Class,
    pub storage: Arc<LocalStorage>,
    pub group: Option<Group>,
}

pub struct Want<'a> {
    pub order: Order,
    pub spread: Option<Spread<'a>>,
    /// Where its volume must stay, and what earlier tries have left of it.
    pub settled: Option<&'a Site>,
    pub stored: &'a [Stored],
}

/// Where the rest of a claim's group is.
pub struct Spread<'a> {
    pub strict: bool,
    pub topology_key: &'a str,
    /// Members in each value of the key, but for the claims of the same pod.
    pub by_domain: HashMap<&'a str, usize>,
    /// Members in each pool, by node and pool ID.
    pub by_pool: HashMap<(&'a str, &'a str), usize>,
}

pub struct Demand<'a> {
    /// The largest first.
    pub wants: Vec<Want<'a>>,
    pub immediate: bool,
    pub pod: Option<(&'a Pod, &'a Needs)>,
    /// The node that the pod names, or that one of these volumes or its others is on.
    pub pinned: Option<&'a str>,
    /// The node affinity of the pod's volumes from elsewhere.
    pub other_volumes: Vec<&'a NodeSelector>,
    /// What the pod has that Berth cannot evaluate.
    pub unevaluated: Option<&'static str>,
    /// How many more pools the search may try, over all nodes, beyond each node's own share.
    pub spare_tries: Cell<usize>,
}

impl Order {
    fn check(world: &World, claim: &Claim) -> Result<Self, String> {
        let mut request = claim.request.clone()?;
        let (class, storage) = world.storage_of(&claim.class).ok_or_else(|| {
            format!(
                "no LocalStorage serves the class {}: create one, or see the status of the one that should",
                claim.class
            )
        })?;
        if !class.suits(storage) {
            return Err(format!(
                "the class {} is at odds with LocalStorage {}: see its status",
                claim.class,
                storage.name_any()
            ));
        }
        let volumes = &storage.spec.volumes;
        if request.block && !matches!(volumes.layout, Layout::Device | Layout::Image) {
            return Err(
                "a directory cannot be a block device: use volumeMode Filesystem, or a class of the layout Image or Device"
                    .into(),
            );
        }
        if !request.block && volumes.fs_type.as_deref() == Some("xfs") {
            request.size = request.size.max(SMALLEST_XFS);
        }
        request.size = proto::Layout::from(volumes.layout).round_up(request.size);
        let group = world.group_of(claim).cloned();
        Ok(Self { claim: claim.clone(), request, class: class.clone(), storage: storage.clone(), group })
    }
}

impl<'a> Demand<'a> {
    pub fn gather(world: &'a World, claim: &Claim) -> Result<Self, String> {
        let own = Order::check(world, claim)?;
        let pods = world.pods_of(claim);
        let pod = pods.first().map(|(_, pod, needs)| (*pod, *needs));
        let mut demand = Self {
            wants: Vec::new(),
            immediate: own.class.is_immediate(),
            pod,
            pinned: world.settled_site(&claim.volume_id()).map(|site| site.node.as_str()),
            other_volumes: Vec::new(),
            spare_tries: Cell::new(super::pack::SPARE_TRIES),
            unevaluated: pod.and_then(|(_, needs)| needs.unevaluated),
        };
        demand.pinned = demand.pinned.or(pod.and_then(|(pod, _)| pod.node.as_deref()));
        let mut orders = vec![own];
        for name in pod.iter().flat_map(|(_, needs)| &needs.claims).filter(|name| **name != claim.reference.name) {
            let of_pod = |why: String| format!("the pod's claim {name} cannot be served: {why}");
            let other = world
                .claim_named(&claim.reference.namespace, name)
                .ok_or_else(|| of_pod("it does not exist".into()))?;
            orders.extend(demand.consider(world, other).map_err(of_pod)?);
        }
        if orders.iter().any(|order| world.pods_of(&order.claim).len() > 1) {
            demand.unevaluated = Some("a claim that another pod waits for too");
        }
        if orders.len() > MAX_CLAIMS {
            return Err(format!("the pod has more than {MAX_CLAIMS} new claims: use fewer"));
        }
        orders
            .sort_by(|a, b| (b.request.size, &a.claim.reference.name).cmp(&(a.request.size, &b.claim.reference.name)));
        let want = |order: Order| {
            let id = order.claim.volume_id();
            Want {
                spread: spread(world, &order, pod),
                settled: world.settled_site(&id),
                stored: world.stored(&id),
                order,
            }
        };
        demand.wants = orders.into_iter().map(want).collect();
        Ok(demand)
    }

    /// Takes in another claim of the pod. Returns its order if it must be placed along.
    fn consider(&mut self, world: &'a World, other: &Claim) -> Result<Option<Order>, String> {
        let id = other.volume();
        let settled = world.settled_site(&id);
        self.pinned = self.pinned.or(settled.map(|site| site.node.as_str()));
        if world.pending.contains(&id) && !world.pvs.contains_key(&id) && id == other.volume_id() {
            return Order::check(world, other).map(Some);
        }
        match other.volume_name.as_ref().and_then(|name| world.reaches.get(name.as_str())) {
            _ if settled.is_some() => {}
            Some(Reach::Everywhere) => {}
            Some(Reach::Nodes(selector)) => self.other_volumes.push(selector),
            Some(Reach::Zonal) => self.unevaluated = Some("a volume that is tied to a zone by a label"),
            Some(Reach::Unreadable) => self.unevaluated = Some("a PersistentVolume that cannot be read"),
            None => self.unevaluated = Some("a claim that another provisioner has yet to bind"),
        }
        Ok(None)
    }

    pub fn names_node(&self) -> bool {
        self.pod.is_some_and(|(pod, _)| pod.node.is_some())
    }
}

fn spread<'a>(world: &'a World, order: &Order, pod: Option<(&Pod, &Needs)>) -> Option<Spread<'a>> {
    let (_, storage) = world.storage_of(&order.claim.class)?;
    let settings = &storage.spec.anti_affinity;
    let strict = order.claim.strict || settings.mode == AntiAffinityMode::Required;
    let group = order.group.as_ref().filter(|_| strict || settings.mode != AntiAffinityMode::Disabled)?;
    let mut spread =
        Spread { strict, topology_key: &settings.topology_key, by_domain: HashMap::new(), by_pool: HashMap::new() };
    for member in world.members(group).filter(|member| member.reference.uid != order.claim.reference.uid) {
        let Some(Site { node, pool }) = world.site_of(&member.volume()) else { continue };
        *spread.by_pool.entry((node, pool.as_str())).or_default() += 1;
        let same_pod = pod.is_some_and(|(_, needs)| needs.claims.contains(&member.reference.name));
        let domain = world.nodes.get(node).and_then(|node| node.labels.get(spread.topology_key));
        if let Some(domain) = domain.filter(|_| !same_pod) {
            *spread.by_domain.entry(domain).or_default() += 1;
        }
    }
    Some(spread)
}
