//! ArangoLocalStorage.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use berth_controller::api::Toleration;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{ResourceExt, api::ObjectMeta};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{conversion::Conversion, documents};

pub const KIND: &str = "ArangoLocalStorage";
pub const PROVISIONER: &str = "storage.arangodb.com/localstorage";
pub const FINALIZER: &str = "localstorage.arangodb.com/cleanup";

#[derive(Deserialize)]
struct Object {
    metadata: ObjectMeta,
    spec: Spec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    storage_class: Option<Class>,
    local_path: Vec<String>,
    node_selector: Option<BTreeMap<String, String>>,
    tolerations: Option<Vec<Toleration>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Class {
    name: Option<String>,
    is_default: bool,
    reclaim_policy: Option<String>,
}

pub fn convert(objects: &[Value], classes: &[StorageClass]) -> anyhow::Result<Conversion> {
    ensure!(
        documents::of_kind(objects, KIND).next().is_some(),
        "there is no {KIND}: give a file that has one, by --from"
    );
    let mut conversion = Conversion::default();
    for object in documents::of_kind(objects, KIND) {
        let Object { metadata, spec } = documents::embedded(KIND, object)?;
        let class = spec.storage_class.unwrap_or_default();
        let name = class
            .name
            .filter(|name| !name.is_empty())
            .or(metadata.name)
            .with_context(|| format!("an {KIND} has no name"))?;
        conversion.lacks(&name, &spec.rest);
        let settings = json!({
            "requireMount": false,
            "storageClass": {"isDefault": class.is_default, "reclaimPolicy": class.reclaim_policy.as_deref().unwrap_or("Retain")},
            "nodeSelector": spec.node_selector.unwrap_or_default(),
            "tolerations": spec.tolerations.unwrap_or_default(),
        });
        if !conversion.is_taken(&name, &spec.local_path) {
            conversion.add(&name, classes.iter().find(|class| class.name_any() == name), spec.local_path, settings)?;
        }
    }
    let note = "By default ArangoDB's operator wipes released volumes even under Retain. Berth does not: set Delete on \
                each PersistentVolume that is to be wiped, and for new ones replace the class with one that has Delete \
                before the import";
    conversion.notes.insert(note.into());
    Ok(conversion)
}
