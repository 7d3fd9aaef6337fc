//! What an import has replaced, on a PersistentVolume or on a LocalStorage.

use berth_controller::api::names;
use k8s_openapi::{api::storage::v1::StorageClass, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Serialize};

use crate::options::Source;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Origin {
    pub source: Source,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provisioner: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub owner_references: Vec<OwnerReference>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub finalizers: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<StorageClass>,
}

impl Origin {
    pub fn new(source: Source) -> Self {
        Self { source, provisioner: None, owner_references: Vec::new(), finalizers: Vec::new(), class: None }
    }

    pub fn of(object: &impl Resource, source: Source) -> Option<Self> {
        serde_json::from_str::<Self>(object.annotations().get(names::IMPORTED_FROM)?)
            .ok()
            .filter(|origin| origin.source == source)
    }
}
