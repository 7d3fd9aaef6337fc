//! What an import would do to a cluster, and what must be done before it.

use berth_api::names::{self, k8s};
use berth_core::state::ClusterState;
use k8s_openapi::api::{
    core::v1::{PersistentVolume, Pod},
    storage::v1::StorageClass,
};
use kube::{ResourceExt, api::ListParams};
use serde_json::Value;

use super::{
    configuration,
    conversion::{Conversion, ConvertedStorage},
    helm_values,
    origin::Origin,
    source::Source,
    volume::{PlannedVolume, Step, has_path, path_of},
};
use crate::{clients::kubernetes::Cluster, options::ImportOptions, view::ClusterView};

pub struct Plan {
    pub conversion: Conversion,
    pub helm_values: Value,
    pub volumes: Vec<PlannedVolume>,
    /// What must be done before `--apply`.
    pub obstacles: Vec<String>,
}

impl Plan {
    /// The part of a plan that follows from the configuration alone.
    pub fn offline(options: &ImportOptions, objects: &[Value]) -> anyhow::Result<Self> {
        let conversion = configuration::convert(options, objects, Vec::new())?;
        let helm_values = helm_values::for_storages(&conversion.storages, &[]).values;
        Ok(Self { conversion, helm_values, volumes: Vec::new(), obstacles: Vec::new() })
    }

    pub async fn for_cluster(
        cluster: &Cluster,
        view: &ClusterView,
        options: &ImportOptions,
        objects: &[Value],
    ) -> anyhow::Result<Self> {
        let source = options.source;
        let state = &view.state;
        let (classes, pvs, pods) = tokio::try_join!(
            cluster.list_readable::<StorageClass>(ListParams::default()),
            cluster.list_strict::<PersistentVolume>(|pv| source.has_provisioned(pv)),
            cluster.list_strict::<Pod>(|pod| source.must_stop_first(pod))
        )?;
        let conversion = configuration::convert(options, objects, old_classes(state, source, classes))?;
        let storages = &conversion.storages;
        let helm = helm_values::for_storages(storages, &view.berth_pods);
        let (own_pvs, other_pvs): (Vec<_>, Vec<_>) =
            pvs.into_iter().partition(|pv| source.has_provisioned(pv) || Origin::of(pv, source).is_some());
        let volumes: Vec<_> =
            own_pvs.into_iter().map(|pv| PlannedVolume::for_import(state, pv, source, storages)).collect();

        let mut obstacles = Vec::new();
        for (node, why) in &view.unreachable_agents {
            obstacles.push(format!("node {node}: {why}"));
        }
        if !helm.are_installed {
            obstacles.push("upgrade Berth with the Helm values above, and wait for its agents".into());
        }
        if let Some(pod) = pods.iter().find(|pod| source.must_stop_first(pod)) {
            obstacles.push(format!(
                "stop the old provisioner, which would go on wiping these volumes: its pod {}/{} runs",
                pod.namespace().unwrap_or_default(),
                pod.name_any()
            ));
        }
        if source == Source::Static {
            for name in pvs_left_on_offered_disks(storages, &volumes, &other_pvs) {
                obstacles.push(format!(
                    "see to {name}, which is not taken over and names a disk that Berth would offer: delete it, or \
                     move its link or mount"
                ));
            }
        }
        for ConvertedStorage { name, .. } in storages {
            if state.storages.contains_key(name) && origin_of_storage(state, source, name).is_none() {
                obstacles.push(format!("delete LocalStorage {name}, which no import has made"));
            }
        }
        Ok(Self { conversion, helm_values: helm.values, volumes, obstacles })
    }
}

fn origin_of_storage(state: &ClusterState, source: Source, name: &str) -> Option<Origin> {
    Origin::of(state.storages.get(name)?.as_ref(), source)
}

/// The classes as they were before any import: those that an earlier run has saved, and those that it has not touched.
fn old_classes(state: &ClusterState, source: Source, live_classes: Vec<StorageClass>) -> Vec<StorageClass> {
    let mut classes: Vec<_> =
        state.storages.keys().filter_map(|name| origin_of_storage(state, source, name)?.class).collect();
    for class in live_classes {
        let is_berths = class.provisioner == names::PROVISIONER;
        let is_placeholder = class.annotations().contains_key(names::IMPORT);
        let has_local_storage = state.storages.contains_key(&class.name_any());
        if !is_berths && !is_placeholder && !has_local_storage {
            classes.push(class);
        }
    }
    classes
}

/// The names of the PVs on the static provisioner's disks that would stay: those that are skipped, and those that
/// neither the static provisioner nor Berth has made.
fn pvs_left_on_offered_disks(
    storages: &[ConvertedStorage],
    volumes: &[PlannedVolume],
    other_pvs: &[PersistentVolume],
) -> Vec<String> {
    let skipped = volumes.iter().filter(|volume| volume.step == Step::Skip && !volume.storage.is_empty());
    let mut pv_names: Vec<_> = skipped.map(|volume| volume.name.clone()).collect();
    for pv in other_pvs {
        let is_berths = pv.annotations().get(k8s::PROVISIONED_BY).is_some_and(|name| name == names::PROVISIONER);
        if !is_berths && storages.iter().any(|storage| has_path(storage, Source::Static, path_of(pv))) {
            pv_names.push(pv.name_any());
        }
    }
    pv_names
}
