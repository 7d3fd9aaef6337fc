//! Converting the ArangoLocalStorages of ArangoDB's operator.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use berth_api::Toleration;
use k8s_openapi::api::{core::v1::Pod, storage::v1::StorageClass};
use kube::{ResourceExt, api::ObjectMeta};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{conversion::Conversion, documents};

pub const KIND: &str = "ArangoLocalStorage";
pub const PROVISIONER: &str = "storage.arangodb.com/localstorage";
pub const FINALIZER: &str = "localstorage.arangodb.com/cleanup";

#[derive(Deserialize)]
struct ArangoLocalStorage {
    metadata: ObjectMeta,
    spec: Spec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    storage_class: Option<ClassSpec>,
    local_path: Vec<String>,
    node_selector: Option<BTreeMap<String, String>>,
    tolerations: Option<Vec<Toleration>>,
    #[serde(flatten)]
    unsupported: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct ClassSpec {
    name: Option<String>,
    is_default: bool,
    reclaim_policy: Option<String>,
}

pub fn is_storage_operator_pod(pod: &Pod) -> bool {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let mut words = containers.flat_map(|container| container.args.iter().chain(&container.command).flatten());
    words.any(|word| word == "--operator.storage" || word == "--operator.storage=true")
}

pub fn convert(objects: &[Value], classes: &[StorageClass]) -> anyhow::Result<Conversion> {
    ensure!(
        documents::of_kind(objects, KIND).next().is_some(),
        "there is no {KIND}: give a file that has one, by --from"
    );
    let mut conversion = Conversion::default();
    for object in documents::of_kind(objects, KIND) {
        let ArangoLocalStorage { metadata, spec } = documents::decode(KIND, object)?;
        let class = spec.storage_class.unwrap_or_default();
        let name = class
            .name
            .filter(|name| !name.is_empty())
            .or(metadata.name)
            .with_context(|| format!("an {KIND} has no name"))?;
        conversion.note_unsupported(&name, &spec.unsupported);
        let settings = json!({
            "requireMount": false,
            "storageClass": {
                "isDefault": class.is_default,
                "reclaimPolicy": class.reclaim_policy.as_deref().unwrap_or("Retain"),
            },
            "nodeSelector": spec.node_selector.unwrap_or_default(),
            "tolerations": spec.tolerations.unwrap_or_default(),
        });
        if !conversion.note_if_path_is_taken(&name, &spec.local_path) {
            let old_class = classes.iter().find(|class| class.name_any() == name);
            conversion.add_storage(&name, old_class, spec.local_path, settings)?;
        }
    }
    let note = "By default ArangoDB's operator wipes released volumes even under Retain. Berth does not: set Delete on \
                each PersistentVolume that is to be wiped, and for new ones replace the class with one that has Delete \
                before the import";
    conversion.notes.insert(note.into());
    Ok(conversion)
}
