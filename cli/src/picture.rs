//! The cluster at one moment, as the controller would see it.

use std::{collections::BTreeMap, convert::identity};

use anyhow::{Context, ensure};
use berth_controller::{
    api::{
        LocalStorage,
        names::{self, ledger},
    },
    insight::{AgentPod, Claim, Class, Decoded, Ledger, Node, Object, Pod, Pv, World},
};
use berth_shared::{
    proto::{Info, Pool, Volume},
    text,
};
use futures::{StreamExt, stream};
use k8s_openapi::api::{
    core::v1::{self, ConfigMap, PersistentVolume},
    storage::v1::StorageClass,
};
use kube::{ResourceExt, api::ListParams};

use crate::{
    Finding,
    cluster::{Cluster, get_opt},
    options::Only,
    output::remark,
};

const AGENTS_AT_ONCE: usize = 32;

pub struct Picture {
    pub world: World,
    /// Berth's own, in its namespace.
    pub namespace: String,
    pub pods: Vec<v1::Pod>,
    pub inventories: BTreeMap<String, Info>,
    /// The nodes whose agents did not answer, and why.
    pub silent: BTreeMap<String, String>,
}

pub fn is_part(pod: &v1::Pod, part: &str) -> bool {
    pod.labels().get("app.kubernetes.io/name").is_some_and(|name| name.strip_prefix("berth-") == Some(part))
}

/// Notes an object that cannot be read.
fn note<K: Object>(world: &mut World, decoded: &Decoded<K>) {
    if let Some(unreadable) = &decoded.unreadable {
        world.set_unreadable::<K>(unreadable.name.clone(), Some(unreadable.clone()));
    }
}

impl Picture {
    /// Without the cluster's other pods, which only placement needs.
    pub async fn take(cluster: &Cluster, only: &Only) -> anyhow::Result<Self> {
        let all = ListParams::default;
        let own = all().labels(&format!("{}={}", names::PART_OF.0, names::PART_OF.1));
        let (storages, classes, nodes, claims, pvs, pods) = tokio::try_join!(
            cluster.list_as::<LocalStorage, _>(all(), identity),
            cluster.list::<StorageClass>(all()),
            cluster.list_as::<v1::Node, _>(all(), identity),
            cluster.list_as::<v1::PersistentVolumeClaim, _>(all(), identity),
            cluster.list_as::<PersistentVolume, _>(all(), identity),
            cluster.list::<v1::Pod>(own),
        )?;
        let mut world = World::default();
        for storage in storages {
            note(&mut world, &storage);
            world.set_storage(storage.name_any(), storage.readable().ok());
        }
        classes.into_iter().for_each(|class| world.set_class(class.name_any(), Some(Class::from_object(class))));
        for node in nodes {
            note(&mut world, &node);
            world.set_node(node.name_any(), Some(Node::from_decoded(node)));
        }
        for pv in pvs {
            note(&mut world, &pv);
            world.set_any_pv(pv.name_any(), Some(Pv::from_decoded(pv)));
        }
        for claim in claims {
            note(&mut world, &claim);
            if let Some(claim) = Claim::from_decoded(claim) {
                world.set_claim(claim.reference.uid.clone(), Some(claim));
            }
        }
        // Anyone can give a pod these labels, and could then speak for a node.
        let pods: Vec<_> =
            pods.into_iter().filter(|pod| pod.namespace().as_ref() == Some(&cluster.options.berth_namespace)).collect();
        let namespace = cluster.options.berth_namespace.clone();
        let found = get_opt(&cluster.within::<ConfigMap>(&namespace), ledger::NAME).await;
        world.set_ledger((), found.context("cannot read the maintenance holds")?.map(Ledger::from_object));

        let mut picture = Self { world, namespace, pods, inventories: BTreeMap::new(), silent: BTreeMap::new() };
        picture.ask_agents(cluster, only).await;
        if let Some(node) = &only.node {
            let has_volumes = picture.world.pvs.values().filter_map(Pv::site).any(|site| site.node == *node);
            ensure!(has_volumes || picture.world.nodes.contains_key(node), "there is no node {node}");
        }
        Ok(picture)
    }

    pub async fn with_pods(cluster: &Cluster, only: &Only) -> anyhow::Result<Self> {
        let running = ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed");
        let trim = |pod: Decoded<v1::Pod>| (pod.uid().unwrap_or_default(), pod.readable().map(Pod::from_object));
        let (mut picture, pods) = tokio::try_join!(Self::take(cluster, only), cluster.list_as(running, trim))?;
        for (uid, pod) in pods {
            match pod {
                Ok(pod) => picture.world.set_pod(uid, pod),
                Err(why) => _ = picture.world.set_unreadable::<v1::Pod>(why.name.clone(), Some(why)),
            }
        }
        Ok(picture)
    }

    /// Each node's newest agent.
    fn agents(&self) -> BTreeMap<String, &v1::Pod> {
        let agents = self.pods.iter().filter(|pod| is_part(pod, "agent"));
        let mut agents: Vec<_> = agents.filter_map(|pod| Some((AgentPod::from_object(pod.clone())?, pod))).collect();
        agents.sort_by_key(|(agent, _)| agent.created);
        agents.into_iter().map(|(agent, pod)| (agent.node, pod)).collect()
    }

    async fn ask_agents(&mut self, cluster: &Cluster, only: &Only) {
        let agents = self.agents().into_iter().filter(|(node, _)| only.admits(node));
        let asked = stream::iter(agents).map(async |(node, pod)| (node, cluster.inventory(pod).await));
        for (node, answer) in asked.buffer_unordered(AGENTS_AT_ONCE).collect::<Vec<_>>().await {
            match answer {
                Ok(info) => {
                    self.world.set_inventory(&node, info.clone());
                    self.inventories.insert(node, info);
                }
                Err(error) => {
                    let why = format!(
                        "its agent does not answer ({}): check the node and the agent's pod",
                        text::chain(&*error)
                    );
                    self.world.set_agent_down(&node, why.clone());
                    self.silent.insert(node, why);
                }
            }
        }
        let is_used = |node: &String| self.world.pvs.values().filter_map(Pv::site).any(|site| site.node == *node);
        let unasked =
            self.world.nodes.keys().filter(|node| only.admits(node) && !self.world.agents.contains_key(*node));
        for node in unasked.filter(|node| is_used(node)) {
            let why =
                format!("it has volumes and no running agent in the namespace {}: check the DaemonSet", self.namespace);
            self.silent.insert(node.clone(), why);
        }
    }

    /// Asks one agent anew.
    pub async fn inventory(&self, cluster: &Cluster, node: &str) -> anyhow::Result<Info> {
        let pod = self.agents().remove(node).with_context(|| format!("node {node} has no running agent"))?;
        cluster.inventory(pod).await.with_context(|| format!("cannot reach the agent of node {node}"))
    }

    pub fn pools(&self) -> impl Iterator<Item = (&String, &Pool)> {
        self.inventories
            .iter()
            .flat_map(|(node, info)| info.pools.iter().chain(&info.devices).map(move |pool| (node, pool)))
    }

    pub fn volumes(&self) -> impl Iterator<Item = (&String, &Volume)> {
        self.inventories.iter().flat_map(|(node, info)| info.volumes.iter().map(move |volume| (node, volume)))
    }

    /// Warns of each node that is missing from what was shown.
    pub fn completeness(&self) -> Finding {
        self.silent.iter().for_each(|(node, why)| remark(format!("warning: node {node}: {why}")));
        if self.silent.is_empty() { Finding::Fine } else { Finding::Trouble }
    }
}
