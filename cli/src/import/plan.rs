//! What an import would do to this cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use berth_controller::api::names::{self, k8s};
use k8s_openapi::api::core::v1::{PersistentVolume, Pod};
use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde_json::{Value, json};

use super::{arango, conversion::Storage, local_path, origin::Origin, static_provisioner};
use crate::{
    options::Source,
    output::{Cell, Row, cell},
    picture::{Picture, is_part},
};

impl Source {
    pub fn has_made(self, pv: &PersistentVolume) -> bool {
        pv.annotations().get(k8s::PROVISIONED_BY).is_some_and(|name| match self {
            Self::LocalPath => local_path::is_provisioner(name),
            Self::Static => static_provisioner::is_provisioner(name),
            Self::Arango => name == arango::PROVISIONER,
        })
    }

    /// Whether this pod would go on wiping or making volumes after an import. local-path-provisioner would not.
    pub fn is_rival(self, pod: &Pod) -> bool {
        let names = ["local-volume-provisioner", "local-static-provisioner"];
        let mut containers = pod.spec.iter().flat_map(|spec| &spec.containers);
        match self {
            Self::LocalPath => false,
            Self::Static => {
                pod.labels().values().any(|label| names.contains(&label.as_str()))
                    || containers.any(|container| {
                        container.image.iter().any(|image| names.iter().any(|name| image.contains(name)))
                    })
            }
            Self::Arango => containers
                .flat_map(|container| container.args.iter().chain(&container.command).flatten())
                .any(|word| ["--operator.storage", "--operator.storage=true"].contains(&word.as_str())),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Step {
    Import,
    Imported,
    /// An unclaimed PersistentVolume of the static provisioner, whose disk Berth is to offer.
    Delete,
    Skip,
    GiveBack,
}

#[derive(Serialize)]
pub struct Volume {
    pub name: String,
    pub claim: String,
    pub node: String,
    pub path: String,
    pub storage: String,
    pub step: Step,
    pub reason: String,
    #[serde(skip)]
    pub pv: PersistentVolume,
}

impl Row for Volume {
    fn cells(&self) -> Vec<(&'static str, Cell)> {
        vec![
            ("VOLUME", cell(&self.name)),
            ("CLAIM", cell(&self.claim)),
            ("NODE", cell(&self.node)),
            ("+PATH", cell(&self.path)),
            ("STEP", cell(format!("{:?}", self.step))),
            ("REASON", cell(&self.reason)),
        ]
    }
}

impl Volume {
    pub fn new(pv: PersistentVolume, picture: &Picture, step: Step) -> Self {
        let spec = pv.spec.clone().unwrap_or_default();
        let terms = spec
            .node_affinity
            .and_then(|affinity| affinity.required)
            .map(|nodes| nodes.node_selector_terms)
            .unwrap_or_default();
        let rules = terms.iter().filter(|_| terms.len() == 1).flat_map(|term| term.match_expressions.iter().flatten());
        let hostnames: Vec<_> = rules
            .filter(|rule| rule.key == k8s::HOSTNAME && rule.operator == "In")
            .flat_map(|rule| rule.values.iter().flatten())
            .collect();
        let nodes = Vec::from_iter(
            picture
                .world
                .nodes
                .iter()
                .filter(|(_, node)| hostnames.len() == 1 && node.hostname() == hostnames.first().copied()),
        );
        let claim = spec.claim_ref.map(|claim| [claim.namespace, claim.name].map(Option::unwrap_or_default).join("/"));
        Self {
            name: pv.name_any(),
            claim: claim.unwrap_or_default(),
            node: if let [(name, _)] = nodes.as_slice() { name.to_string() } else { String::new() },
            path: path_of(&pv),
            storage: String::new(),
            step,
            reason: String::new(),
            pv,
        }
    }

    pub fn phase(&self) -> &str {
        self.pv.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
    }
}

pub fn volumes(source: Source, storages: &[Storage], pvs: Vec<PersistentVolume>, picture: &Picture) -> Vec<Volume> {
    let own = pvs.into_iter().filter(|pv| source.has_made(pv) || Origin::of(pv, source).is_some());
    let judge = |pv| {
        let volume = Volume::new(pv, picture, Step::Import);
        let holds = |declared: &String| match source {
            Source::Static => glob::Pattern::new(declared).is_ok_and(|glob| glob.matches(&volume.path)),
            _ => Path::new(&volume.path).starts_with(declared) && Path::new(&volume.path) != Path::new(declared),
        };
        let storage = storages.iter().find(|storage| storage.paths.iter().any(holds));
        let is_offered = |storage: &Storage| {
            let selector = storage.spec.get("nodeSelector").and_then(Value::as_object).into_iter().flatten();
            let labels = picture.world.nodes.get(&volume.node).map(|node| &node.labels);
            selector
                .into_iter()
                .all(|(key, value)| labels.and_then(|labels| labels.get(key)).is_some_and(|label| value == label))
        };
        let (step, reason) = match volume.pv.annotations().get(names::IMPORT).map(String::as_str) {
            Some(names::import::DONE) => (Step::Imported, ""),
            Some(names::import::WANTED) => (Step::Import, ""),
            Some(_) => (Step::Skip, "its import is being undone: finish with --undo"),
            _ if volume.pv.meta().deletion_timestamp.is_some() => (Step::Skip, "it is being deleted"),
            _ if storage.is_none() => (Step::Skip, "its path is in none of the pools"),
            _ if source == Source::Static && volume.phase() == "Available" && volume.claim.is_empty() => {
                (Step::Delete, "Berth offers its disk")
            }
            _ if volume.phase() != "Bound" => (Step::Skip, "it is not bound: its data stays, and is yours to remove"),
            _ if volume.node.is_empty() => (Step::Skip, "it is not tied to the hostname label of one Node"),
            _ if !storage.is_some_and(is_offered) => (Step::Skip, "the nodeSelector leaves its node out"),
            _ => (Step::Import, ""),
        };
        Volume {
            storage: storage.map(|storage| storage.name.clone()).unwrap_or_default(),
            step,
            reason: reason.into(),
            ..volume
        }
    };
    own.map(judge).collect()
}

/// The PersistentVolumes that someone else has made of the static provisioner's disks.
pub fn strangers(source: Source, storages: &[Storage], pvs: &[PersistentVolume]) -> Vec<String> {
    let globs = Vec::from_iter(
        storages.iter().flat_map(|storage| &storage.paths).filter_map(|path| glob::Pattern::new(path).ok()),
    );
    let is_stranger = |pv: &&PersistentVolume| {
        let is_berths = pv.annotations().get(k8s::PROVISIONED_BY).is_some_and(|name| name == names::PROVISIONER);
        source == Source::Static
            && !source.has_made(pv)
            && !is_berths
            && globs.iter().any(|glob| glob.matches(&path_of(pv)))
    };
    pvs.iter().filter(is_stranger).map(ResourceExt::name_any).collect()
}

fn path_of(pv: &PersistentVolume) -> String {
    let spec = pv.spec.as_ref();
    let path = spec.and_then(|spec| {
        spec.local.as_ref().map(|local| &local.path).or(spec.host_path.as_ref().map(|host| &host.path))
    });
    path.cloned().unwrap_or_default()
}

/// The Helm values that let the agents reach these paths, and whether the agents have them.
pub fn helm_values(storages: &[Storage], picture: Option<&Picture>) -> (Value, bool) {
    let (mut values, mut has_them) = (BTreeMap::new(), true);
    let settings = [
        ("hostRoots", "BERTH_HOST_ROOTS", "/var/lib/berth/pools,/mnt"),
        ("deviceRoots", "BERTH_DEVICE_ROOTS", "/dev/disk"),
    ];
    for (value, variable, default) in settings {
        let agents = picture.iter().flat_map(|picture| &picture.pods).filter(|pod| is_part(pod, "agent"));
        let environments = agents
            .flat_map(|pod| pod.spec.iter().flat_map(|spec| &spec.containers))
            .flat_map(|c| c.env.iter().flatten());
        let lists =
            BTreeSet::from_iter(environments.filter(|set| set.name == variable).filter_map(|set| set.value.as_deref()));
        let mut roots: Vec<String> =
            lists.first().unwrap_or(&default).split(',').filter(|root| !root.is_empty()).map(Into::into).collect();
        has_them &= lists.len() < 2;
        for path in storages
            .iter()
            .flat_map(|storage| &storage.paths)
            .filter(|path| path.starts_with("/dev/") == (value == "deviceRoots"))
        {
            let parent = Path::new(path).parent().filter(|parent| *parent != Path::new("/")).unwrap_or(path.as_ref());
            if !roots.iter().any(|root| parent.starts_with(root)) {
                roots.push(parent.display().to_string());
                has_them = false;
            }
        }
        values.insert(value, roots);
    }
    (json!({"agent": values}), has_them)
}
