//! Agents and their inventories.

use std::{mem, net::IpAddr};

use berth_shared::{
    ids::VolumeId,
    proto::{self, PoolState},
};

use super::World;
use crate::model::{Agent, AgentPod, Connection, Site, Stored};

const NO_AGENT: &str = "it has no running agent: check the node and the DaemonSet berth-agent";

impl World {
    pub fn set_agent_pod(&mut self, uid: String, new: Option<AgentPod>) {
        let old = self.agent_pods.remove(&uid);
        if old != new {
            let [from, to] = [&old, &new].map(|pod| pod.as_ref().map(|pod| &pod.node));
            self.agent_pods_by_node.refile(&uid, from, to);
            self.wakes.links.extend(from.or(to).cloned());
        }
        if let Some(pod) = new {
            self.agents.entry(pod.node.clone()).or_default();
            self.agent_pods.insert(uid, pod);
        }
    }

    /// The address of the node's newest agent.
    pub fn agent_address(&self, node: &str) -> Option<IpAddr> {
        let pods = self.agent_pods_by_node.get(node).filter_map(|uid| self.agent_pods.get(uid));
        pods.max_by_key(|pod| pod.created).map(|pod| pod.address)
    }

    /// The node's agent if it is connected, or else the cause and the remedy.
    pub fn agent(&self, node: &str) -> Result<&Agent, &str> {
        match self.agents.get(node) {
            Some(agent @ Agent { connection: Connection::Up, .. }) => Ok(agent),
            Some(Agent { connection: Connection::Down(why), .. }) => Err(why),
            Some(Agent { connection: Connection::Untried, .. }) => Err("its agent is not connected yet"),
            None => Err(NO_AGENT),
        }
    }

    /// Whether the volumes at a site can be worked on now, or else the cause and the remedy.
    pub fn reach(&self, Site { node, pool }: &Site) -> Result<&proto::Pool, String> {
        match self.agent(node).map_err(|why| format!("node {node}: {why}"))?.pool(pool) {
            Some(pool) if pool.state() == PoolState::Ready => Ok(pool),
            Some(pool) => Err(format!("node {node}, pool {}: {}", pool.path, pool.problem)),
            None => Err(format!("node {node} has no pool {pool}: mount its disk at the path that it had")),
        }
    }

    pub fn set_agent_down(&mut self, node: &str, mut why: String) {
        let pools = self.agents.get(node).into_iter().flat_map(|agent| &agent.pools);
        if let Some(hung) = pools.into_iter().find(|pool| pool.state() == PoolState::Hung) {
            why += &format!(
                ". The disk of {} did not answer when the agent was last heard from, and an agent that is stuck on it \
                 cannot be replaced: thaw or reset that disk, or reboot the node",
                hung.path
            );
        }
        self.set_connection(node, Connection::Down(why));
    }

    pub fn set_connection(&mut self, node: &str, new: Connection) {
        let agent = self.agents.entry(node.into()).or_default();
        if mem::replace(&mut agent.connection, new.clone()) != new {
            // Only a connected agent's pools say whether another node's are the same disks.
            let pools = agent.pools.clone();
            self.refile_pools(node, &pools);
            self.wake_node(node);
        }
    }

    /// Notes that a node has no agent. Its last inventory is kept for as long as the Node exists.
    pub fn set_agent_absent(&mut self, node: &str) {
        if self.nodes.contains_key(node) {
            self.set_agent_down(node, NO_AGENT.into());
        } else {
            self.set_inventory(node, proto::Info::default());
            self.agents.remove(node);
        }
    }

    /// The inventory of an agent that is connected.
    pub fn set_inventory(&mut self, node: &str, info: proto::Info) {
        self.agents.entry(node.into()).or_default().connection = Connection::Up;
        self.replace_inventory(node, info);
    }

    /// Likewise, but the agent counts as connected only if it did before.
    pub fn replace_inventory(&mut self, node: &str, info: proto::Info) {
        let agent = Agent {
            connection: self.agents.get(node).map(|agent| agent.connection.clone()).unwrap_or_default(),
            knows_identifiers: info.capabilities.iter().any(|capability| capability == proto::DEVICE_IDENTIFIERS),
            pools: [info.pools, info.devices].concat(),
            volumes: Default::default(),
        };
        let old = self.agents.insert(node.into(), agent).unwrap_or_default();
        self.refile_pools(node, &old.pools);
        for id in old.volumes {
            self.drop_stored(node, id, |_| true);
        }
        info.volumes.into_iter().for_each(|volume| self.put_stored(node, volume));
        self.wake_node(node);
    }

    pub fn change_inventory(&mut self, node: &str, change: proto::Change) {
        let Some(agent) = self.agents.get_mut(node) else { return };
        let old = agent.pools.clone();
        agent.pools.resize_with((change.pool_count as usize).min(old.len() + change.pools.len()), Default::default);
        for (place, pool) in change.pools {
            agent.pools.get_mut(place as usize).into_iter().for_each(|slot| slot.clone_from(&pool));
        }
        let standing = |pool: &proto::Pool| {
            let token = pool.device.as_ref().map(|device| (device.adopt_token.clone(), device.identifiers.clone()));
            (pool.id.clone(), pool.storage.clone(), pool.offered, pool.problem.clone(), token)
        };
        let available = |pool: &proto::Pool| pool.space().map(|space| space.available);
        if !old.iter().map(standing).eq(agent.pools.iter().map(standing)) {
            self.refile_pools(node, &old);
            self.wake_node(node);
        } else if old.iter().zip(&agent.pools).any(|(old, new)| available(new) > available(old)) {
            self.wakes.volumes.extend(self.growing.iter().cloned());
            self.wake_pending();
        }
        for (id, gone) in change.removed.into_iter().filter_map(|volume| Stored::from_proto(node, volume)) {
            self.drop_stored(node, id, |stored| stored.site == gone.site);
        }
        change.changed.into_iter().for_each(|volume| self.put_stored(node, volume));
        self.wakes.capacities.push(node.into());
        self.wakes.storages = true;
    }

    /// What one node has bears on what another may do with a device of the same ID, and on what is lost.
    fn refile_pools(&mut self, node: &str, old: &[proto::Pool]) {
        let new = self.agents.get(node).map_or(&[][..], |agent| &agent.pools);
        for (present, pools) in [(false, old), (true, new)] {
            for pool in pools.iter().filter(|pool| !pool.id.is_empty() && pool.state() != PoolState::Missing) {
                let id = &pool.id;
                self.nodes_by_pool.refile(&node.to_owned(), (!present).then_some(id), present.then_some(id));
                self.wakes.ledger |= self.nodes_by_pool.get(id).nth(1).is_some();
            }
            for pool in pools.iter().filter(|pool| pool.layout() == proto::Layout::Device || pool.device.is_some()) {
                if !self.is_node_local(pool) {
                    self.wakes.links.extend(self.nodes_by_pool.get(&pool.id).cloned());
                }
            }
        }
        self.wakes.links.push(node.into());
        self.wakes.lost = true;
    }

    fn put_stored(&mut self, node: &str, volume: proto::Volume) {
        let Some((id, new)) = Stored::from_proto(node, volume) else { return };
        let all = self.stored.entry(id.clone()).or_insert_with(|| Vec::with_capacity(1));
        all.retain(|stored| stored.site != new.site);
        all.push(new);
        self.agents.entry(node.into()).or_default().volumes.insert(id.clone());
        self.touch(id);
    }

    fn drop_stored(&mut self, node: &str, id: VolumeId, matches: impl Fn(&Stored) -> bool) {
        let mut all = self.stored.remove(&id).unwrap_or_default();
        all.retain(|stored| stored.site.node != node || !matches(stored));
        if let Some(agent) = self.agents.get_mut(node).filter(|_| all.iter().all(|stored| stored.site.node != node)) {
            agent.volumes.remove(&id);
        }
        self.stored.extend((!all.is_empty()).then(|| (id.clone(), all)));
        self.touch(id);
    }

    fn wake_node(&mut self, node: &str) {
        let stored = self.agents.get(node).into_iter().flat_map(|agent| &agent.volumes);
        let wished = self.nodes.get(node).into_iter().flat_map(|node| &node.wishes).map(|(id, _)| id);
        self.wakes.volumes.extend(self.pvs_by_node.get(node).chain(stored).chain(wished).cloned());
        self.wakes.capacities.push(node.into());
        self.wakes.storages = true;
        self.wake_pending();
    }
}
