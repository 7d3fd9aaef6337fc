//! All that the controller knows, with its indexes. It is synchronous and talks to nobody: each change leaves in
//! [`World::wakes`] the work that it concerns.

mod agents;
mod claims;
mod cleanup;
mod cluster;
mod declaration;
mod identity;
mod losses;
mod pods;
mod room;
mod unreadable;
mod volumes;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    hash::Hash,
    sync::Arc,
};

use berth_shared::{
    bytes::Bytes,
    ids::{Uid, VolumeId},
};

pub use losses::Loss;

use crate::{
    api::{CleanupSpec, LocalStorage},
    decode::Unreadable,
    model::{
        Agent, AgentPod, Capacity, Claim, Class, Group, Ledger, Node, Pod, Pv, Reach, Resources, Site, Stored, WipeJob,
        Workload,
    },
};

/// What must be looked at again.
#[derive(Debug, Default)]
pub struct Wakes {
    pub volumes: Vec<VolumeId>,
    /// Nodes whose agent has a new address or needs a new declaration.
    pub links: Vec<String>,
    /// Nodes whose published capacity may be out of date.
    pub capacities: Vec<String>,
    /// Whether the class or status of any LocalStorage may be out of date.
    pub storages: bool,
    /// Whether the ledger may be out of date.
    pub ledger: bool,
    /// Whether what is lost, or what may be done about it, may have changed.
    pub lost: bool,
}

#[derive(Default)]
pub struct World {
    pub wakes: Wakes,
    /// By kind and name.
    unreadable: BTreeMap<(String, String), Unreadable>,

    pub storages: BTreeMap<String, Arc<LocalStorage>>,
    pub classes: HashMap<String, Class>,
    pub nodes: BTreeMap<String, Node>,
    nodes_by_hostname: Index<String, String>,
    /// The nodes that have a wish for each volume.
    nodes_by_wish: Index<VolumeId, String>,
    pub ledger: Ledger,
    /// The UIDs of Nodes that were deleted while held, until the ledger records that.
    departed_holds: HashMap<String, String>,

    pub claims: HashMap<Uid, Claim>,
    claims_by_name: HashMap<(String, String), Uid>,
    claims_by_class: Index<String, Uid>,
    groups: HashMap<Uid, Group>,
    members: Index<Group, Uid>,
    /// The volume IDs of the claims of Berth's classes that have no volume.
    pub pending: HashSet<VolumeId>,
    /// Claims that were deleted while annotated to be kept, until their PersistentVolume records that.
    pub departed_keeps: HashMap<VolumeId, Uid>,
    pub pvs: HashMap<VolumeId, Pv>,
    pvs_by_node: Index<String, VolumeId>,
    /// The last settings of LocalStorages that are gone, until each PersistentVolume's copy has them.
    departed_cleanups: HashMap<VolumeId, CleanupSpec>,
    /// The LocalStorages whose `cleanup` this process has seen edited.
    edited_cleanups: HashSet<String>,
    /// Of other provisioners' PersistentVolumes, by name.
    pub reaches: HashMap<String, Reach>,
    /// The names of those, by the volume ID that each stands for where that is not the name itself.
    strangers_by_id: HashMap<VolumeId, String>,
    device_pvs_by_node: Index<String, VolumeId>,
    device_pvs_by_id: Index<String, VolumeId>,
    /// The workloads that Berth has scaled down, by UID.
    pub paused: HashMap<String, Workload>,
    paused_by_volume: Index<VolumeId, String>,
    /// The volumes whose claims ask for more than they have.
    growing: HashSet<VolumeId>,
    pub jobs: HashMap<VolumeId, WipeJob>,
    /// For each node, how many PersistentVolumes name each pool path and ID.
    expected_pools: HashMap<String, BTreeMap<(String, String), usize>>,

    /// By the pod's UID.
    pub agent_pods: HashMap<String, AgentPod>,
    agent_pods_by_node: Index<String, String>,
    pub agents: HashMap<String, Agent>,
    /// The nodes that have each pool or device.
    nodes_by_pool: Index<String, String>,
    stored: HashMap<VolumeId, Vec<Stored>>,
    /// Committed volumes that no PersistentVolume names.
    pub orphans: HashSet<VolumeId>,

    /// By UID.
    pub pods: HashMap<String, Pod>,
    pods_by_claim: Index<(String, String), String>,
    unscheduled: HashSet<String>,
    repelling: HashSet<String>,
    requested: HashMap<String, Resources>,

    reservations: HashMap<VolumeId, (Site, Bytes)>,
    reservations_by_node: Index<String, VolumeId>,
    pub capacities: HashMap<String, Capacity>,
    capacities_by_node: Index<String, String>,
}

/// A set of values for each key.
struct Index<K, V>(HashMap<K, BTreeSet<V>>);

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Eq + Clone, V: Ord + Clone> Index<K, V> {
    fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> impl Iterator<Item = &V> + use<'_, Q, K, V>
    where
        K: std::borrow::Borrow<Q>,
    {
        self.0.get(key).into_iter().flatten()
    }

    /// Files `value` under `new` and no longer under `old`.
    fn refile(&mut self, value: &V, old: Option<&K>, new: Option<&K>) {
        if let Some((key, values)) = old.and_then(|key| Some((key, self.0.get_mut(key)?))) {
            values.remove(value);
            if values.is_empty() {
                self.0.remove(key);
            }
        }
        if let Some(key) = new {
            self.0.entry(key.clone()).or_default().insert(value.clone());
        }
    }
}

impl World {
    pub fn wake_all(&mut self) {
        self.wakes
            .volumes
            .extend(self.pvs.keys().chain(self.paused_by_volume.0.keys()).chain(self.nodes_by_wish.0.keys()).cloned());
        self.wakes.links.extend(self.agents.keys().chain(self.nodes.keys()).cloned());
        self.wakes.capacities.extend(self.capacities_by_node.0.keys().cloned());
        (self.wakes.storages, self.wakes.ledger) = (true, true);
        self.wake_pending();
    }

    fn wake_pending(&mut self) {
        self.wakes.volumes.extend(self.pending.iter().cloned());
    }
}
