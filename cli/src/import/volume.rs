//! What an import, or its undoing, does with one PV.

use std::path::Path;

use berth_api::names::{self, k8s};
use berth_core::state::ClusterState;
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;
use serde::Serialize;
use serde_json::Value;

use super::{conversion::ConvertedStorage, source::Source};
use crate::output::{Cell, Row};

/// The variants' names are shown in the table and in the JSON.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Step {
    Import,
    /// An earlier run has imported it.
    Imported,
    /// It is an unclaimed PV of the static provisioner, whose disk Berth is to offer.
    Delete,
    Skip,
    /// Its import is to be undone.
    GiveBack,
}

#[derive(Serialize)]
pub struct PlannedVolume {
    pub name: String,
    pub claim: String,
    /// Empty unless its node affinity names exactly one Node.
    pub node: String,
    pub path: String,
    /// The name of the LocalStorage that has its path, if any.
    pub storage: String,
    pub step: Step,
    pub reason: String,
    #[serde(skip)]
    pub pv: PersistentVolume,
}

impl Row for PlannedVolume {
    fn cells(&self) -> Vec<(&'static str, Cell)> {
        vec![
            ("VOLUME", Cell::text(&self.name)),
            ("CLAIM", Cell::text(&self.claim)),
            ("NODE", Cell::text(&self.node)),
            ("+PATH", Cell::text(&self.path)),
            ("STEP", Cell::text(format!("{:?}", self.step))),
            ("REASON", Cell::text(&self.reason)),
        ]
    }
}

impl PlannedVolume {
    pub fn for_import(
        state: &ClusterState,
        pv: PersistentVolume,
        source: Source,
        storages: &[ConvertedStorage],
    ) -> Self {
        let volume = Self::new(state, pv, Step::Import);
        let storage = storages.iter().find(|storage| has_path(storage, source, &volume.path));
        let (step, reason) = volume.choose_step(state, source, storage);
        let storage = storage.map(|storage| storage.name.clone()).unwrap_or_default();
        Self { storage, step, reason: reason.into(), ..volume }
    }

    pub fn for_undo(state: &ClusterState, pv: PersistentVolume) -> Self {
        Self::new(state, pv, Step::GiveBack)
    }

    fn new(state: &ClusterState, pv: PersistentVolume, step: Step) -> Self {
        let claim = pv.spec.as_ref().and_then(|spec| spec.claim_ref.clone());
        let claim =
            claim.map(|claim| format!("{}/{}", claim.namespace.unwrap_or_default(), claim.name.unwrap_or_default()));
        Self {
            name: pv.name_any(),
            claim: claim.unwrap_or_default(),
            node: node_of(state, &pv).cloned().unwrap_or_default(),
            path: path_of(&pv).into(),
            storage: String::new(),
            step,
            reason: String::new(),
            pv,
        }
    }

    /// The PV's `status.phase`.
    pub fn phase(&self) -> &str {
        self.pv.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
    }

    /// One of [`names::import`], if an import has begun.
    pub fn import_state(&self) -> Option<&str> {
        self.pv.annotations().get(names::IMPORT).map(String::as_str)
    }

    /// The step, and the reason for it.
    fn choose_step(
        &self,
        state: &ClusterState,
        source: Source,
        storage: Option<&ConvertedStorage>,
    ) -> (Step, &'static str) {
        match self.import_state() {
            Some(names::import::DONE) => return (Step::Imported, ""),
            Some(names::import::WANTED) => return (Step::Import, ""),
            Some(_) => return (Step::Skip, "its import is being undone: finish with --undo"),
            None => {}
        }
        if self.pv.metadata.deletion_timestamp.is_some() {
            return (Step::Skip, "it is being deleted");
        }
        let Some(storage) = storage else { return (Step::Skip, "its path is in none of the pools") };
        if source == Source::Static && self.phase() == "Available" && self.claim.is_empty() {
            (Step::Delete, "Berth offers its disk")
        } else if self.phase() != "Bound" {
            (Step::Skip, "it is not bound: its data stays, and is yours to remove")
        } else if self.node.is_empty() {
            (Step::Skip, "it is not tied to the hostname label of one Node")
        } else if !selects_node(state, storage, &self.node) {
            (Step::Skip, "the nodeSelector leaves its node out")
        } else {
            (Step::Import, "")
        }
    }
}

/// The path of a `local` or `hostPath` PV. It is empty for any other.
pub fn path_of(pv: &PersistentVolume) -> &str {
    let Some(spec) = &pv.spec else { return "" };
    let local = spec.local.as_ref().map(|local| local.path.as_str());
    let host_path = spec.host_path.as_ref().map(|host_path| host_path.path.as_str());
    local.or(host_path).unwrap_or_default()
}

/// Whether a volume at this path is in one of the LocalStorage's pools or devices.
pub fn has_path(storage: &ConvertedStorage, source: Source, path: &str) -> bool {
    storage.paths.iter().any(|declared| match source {
        // Each volume is a whole disk, which a pattern names.
        Source::Static => glob::Pattern::new(declared).is_ok_and(|pattern| pattern.matches(path)),
        // Each volume is a folder below a pool.
        Source::LocalPath | Source::Arango => {
            Path::new(path).starts_with(declared) && Path::new(path) != Path::new(declared)
        }
    })
}

/// The only Node whose hostname label the PV's node affinity requires.
fn node_of<'a>(state: &'a ClusterState, pv: &PersistentVolume) -> Option<&'a String> {
    let required = pv.spec.as_ref()?.node_affinity.as_ref()?.required.as_ref()?;
    let term = single(&required.node_selector_terms)?;
    let rules =
        term.match_expressions.iter().flatten().filter(|rule| rule.key == k8s::HOSTNAME && rule.operator == "In");
    let hostname = single(rules.flat_map(|rule| rule.values.iter().flatten()))?;
    single(state.nodes.with_hostname(hostname))
}

/// The only item, or `None` if there are none or several.
fn single<T>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items = items.into_iter();
    let first = items.next();
    if items.next().is_none() { first } else { None }
}

fn selects_node(state: &ClusterState, storage: &ConvertedStorage, node: &str) -> bool {
    let Some(selector) = storage.spec.get("nodeSelector").and_then(Value::as_object) else { return true };
    let label = |key| state.nodes.get(node)?.labels.get(key);
    selector.iter().all(|(key, value)| label(key).is_some_and(|label| value == label))
}
