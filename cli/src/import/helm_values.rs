//! The Helm values that let the agents reach the imported paths.

use std::{collections::BTreeSet, path::Path};

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::conversion::ConvertedStorage;
use crate::view::is_component;

const DEFAULT_HOST_ROOTS: &str = "/var/lib/berth/pools,/mnt";
const DEFAULT_DEVICE_ROOTS: &str = "/dev/disk";

pub struct HelmValues {
    pub values: Value,
    /// Whether all agents run with these values already.
    pub are_installed: bool,
}

/// With no agent among `berth_pods`, this starts from the chart's defaults.
pub fn for_storages(storages: &[ConvertedStorage], berth_pods: &[Pod]) -> HelmValues {
    let mut host_roots = Roots::of_agents(berth_pods, "BERTH_HOST_ROOTS", DEFAULT_HOST_ROOTS);
    let mut device_roots = Roots::of_agents(berth_pods, "BERTH_DEVICE_ROOTS", DEFAULT_DEVICE_ROOTS);
    for path in storages.iter().flat_map(|storage| &storage.paths) {
        let roots = if path.starts_with("/dev/") { &mut device_roots } else { &mut host_roots };
        roots.include(Path::new(path));
    }
    HelmValues {
        values: json!({"agent": {"deviceRoots": device_roots.paths, "hostRoots": host_roots.paths}}),
        are_installed: host_roots.are_installed && device_roots.are_installed,
    }
}

/// The folders below which an agent may use pools or devices.
struct Roots {
    paths: Vec<String>,
    are_installed: bool,
}

impl Roots {
    /// Reads the list in the agents' environment variable.
    fn of_agents(berth_pods: &[Pod], variable: &str, default: &str) -> Self {
        let mut lists = BTreeSet::new();
        for pod in berth_pods.iter().filter(|pod| is_component(pod, "agent")) {
            let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
            let environment = containers.flat_map(|container| container.env.iter().flatten());
            lists.extend(environment.filter(|entry| entry.name == variable).filter_map(|entry| entry.value.as_deref()));
        }
        let list = lists.first().unwrap_or(&default);
        Self {
            paths: list.split(',').filter(|root| !root.is_empty()).map(String::from).collect(),
            // The agents differ while a rollout is under way.
            are_installed: lists.len() < 2,
        }
    }

    /// Adds the path's parent, unless a root has it already. A path directly below `/` is added itself.
    fn include(&mut self, path: &Path) {
        let needed = match path.parent() {
            Some(parent) if parent != Path::new("/") => parent,
            _ => path,
        };
        if !self.paths.iter().any(|root| needed.starts_with(root)) {
            self.paths.push(needed.display().to_string());
            self.are_installed = false;
        }
    }
}
