//! Whether a node's storage can take a demand, and in which pools.

use berth_shared::{
    bytes::Bytes,
    ids::PoolId,
    proto::{PoolState, VolumeState},
};

use super::{
    History,
    demand::{Demand, Want},
    matching,
    pack::{Choice, pack},
    verdict::Unfit,
};
use crate::{
    model::{Agent, Node},
    world::World,
};

pub struct Fit<'a> {
    pub node: &'a str,
    /// One for each want.
    pub pools: Vec<PoolId>,
    /// How many of the claims' groups are in the node's domain.
    pub crowd: usize,
    /// How many volumes are not there from an earlier try.
    pub new_volumes: usize,
    /// What they take, which is more on a node whose disks are larger than need be.
    pub takes: Bytes,
    /// What the filesystems in question have free.
    pub room: Bytes,
}

/// The filesystems and devices that some want could use, and what each has free.
#[derive(Default)]
struct Spaces<'a> {
    ids: Vec<&'a str>,
    rooms: Vec<Bytes>,
}

impl<'a> Spaces<'a> {
    fn place_of(&mut self, id: &'a str, room: Bytes) -> usize {
        self.ids.iter().position(|known| *known == id).unwrap_or_else(|| {
            self.ids.push(id);
            self.rooms.push(room);
            self.ids.len() - 1
        })
    }
}

pub fn on_node<'a>(
    world: &'a World,
    demand: &'a Demand,
    history: &'a History,
    name: &'a str,
    node: &'a Node,
) -> Result<Fit<'a>, Unfit<'a>> {
    for Want { order, .. } in &demand.wants {
        if !order.storage.selects(&node.labels) {
            return Err(Unfit::NotOffered(order.storage.metadata.name.as_deref().unwrap_or_default()));
        }
        if !matching::topology_allows(&order.class.allowed_topologies, node) {
            return Err(Unfit::OutsideTopology(&order.claim.class));
        }
    }
    world.unique_hostname(node).map_err(Unfit::Hostname)?;
    let agent = world.agent(name).map_err(Unfit::NoAgent)?;
    let mut spaces = Spaces::default();
    let choices = demand.wants.iter().map(|want| choices(world, history, want, name, agent, &mut spaces));
    let choices = choices.collect::<Result<Vec<_>, _>>()?;
    let crowd = demand.wants.iter().try_fold(0, |sum: usize, want| Ok(sum.saturating_add(crowd(want, node)?)))?;

    let picked = pack(demand, &choices, &spaces.rooms)?;
    Ok(Fit {
        node: name,
        pools: picked
            .iter()
            .map(|choice| choice.pool.id.parse().map_err(|_| Unfit::NoPool))
            .collect::<Result<_, _>>()?,
        crowd,
        new_volumes: picked.iter().filter(|choice| choice.needs > Bytes::ZERO).count(),
        takes: picked.iter().map(|choice| choice.needs).sum(),
        room: spaces.rooms.into_iter().sum(),
    })
}

fn crowd<'a>(want: &'a Want, node: &'a Node) -> Result<usize, Unfit<'a>> {
    let Some(spread) = &want.spread else { return Ok(0) };
    let (key, domain) = (spread.topology_key, node.labels.get(spread.topology_key));
    match domain.map(|domain| (domain, spread.by_domain.get(domain.as_str()).copied().unwrap_or(0))) {
        None if spread.strict => Err(Unfit::NoDomain(key)),
        None => Ok(usize::MAX),
        Some((domain, 1..)) if spread.strict => Err(Unfit::GroupTaken { key, domain }),
        Some((_, members)) => Ok(members),
    }
}

/// The pools that could take one want if it were alone.
fn choices<'a>(
    world: &'a World,
    history: &'a History,
    want: &Want,
    node: &str,
    agent: &'a Agent,
    spaces: &mut Spaces<'a>,
) -> Result<Vec<Choice<'a>>, Unfit<'a>> {
    let (settled, size) = (want.settled, want.order.request.size);
    let (mut choices, mut unfit) = (Vec::new(), Unfit::NoPool);
    for pool in &agent.pools {
        let is_here = |site: &crate::model::Site| site.node == node && site.pool.as_str() == pool.id;
        let existing = want.stored.iter().find(|volume| is_here(&volume.site));
        let is_declared = pool.offered || pool.cordoned || !pool.shared_with.is_empty();
        let offered = is_declared && Some(&pool.storage) == want.order.storage.metadata.name.as_ref();
        if !settled.map_or(offered, is_here) {
            continue;
        }
        let refusal = history.refused.iter().find(|(site, _)| is_here(site)).map(|(_, why)| why.as_str());
        let wiping =
            existing.filter(|volume| volume.state == VolumeState::Wiping).map(|_| "an earlier volume is being removed");
        let cordon = (pool.cordoned && existing.is_none()).then_some("it is cordoned: uncordon it, or add a disk");
        // A ready pool with a problem serves the volumes that it has, and promises nothing more.
        let is_unusable = pool.state() != PoolState::Ready || !pool.problem.is_empty() && existing.is_none();
        let problem = is_unusable.then_some(pool.problem.as_str()).or(wiping).or(cordon).or(refusal);
        let (None, Some(space)) = (problem, pool.space()) else {
            if !matches!(unfit, Unfit::Full { .. }) {
                unfit = Unfit::PoolProblem { path: &pool.path, problem: problem.unwrap_or_default() };
            }
            continue;
        };
        let (room, needs) = (world.room(node, pool), if existing.is_some() { Bytes::ZERO } else { size });
        if needs <= room {
            let crowd = want.spread.as_ref().and_then(|spread| spread.by_pool.get(&(node, pool.id.as_str())).copied());
            let needs = if pool.is_whole() && existing.is_none() { room } else { needs };
            choices.push(Choice {
                pool,
                filesystem: spaces.place_of(space.id, room),
                needs,
                crowd: crowd.unwrap_or(0),
            });
        } else if !matches!(unfit, Unfit::Full { room: roomier, .. } if roomier > room) {
            unfit = Unfit::Full { path: &pool.path, room, needs };
        }
    }
    if choices.is_empty() { Err(unfit) } else { Ok(choices) }
}
