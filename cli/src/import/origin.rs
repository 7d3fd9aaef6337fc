//! What an import has replaced. It is saved in an annotation on the PV or the LocalStorage, for `--undo`.

use berth_api::names;
use k8s_openapi::{api::storage::v1::StorageClass, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Serialize};

use super::source::Source;

/// A PV's origin has the provisioner, the owner references and the finalizers. A LocalStorage's has the class.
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

    /// Returns `None` unless the object was imported from this source.
    pub fn of(object: &impl Resource, source: Source) -> Option<Self> {
        let origin: Self = serde_json::from_str(object.annotations().get(names::IMPORTED_FROM)?).ok()?;
        (origin.source == source).then_some(origin)
    }
}
