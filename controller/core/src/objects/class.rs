//! StorageClasses.

use k8s_openapi::api::{core::v1::TopologySelectorTerm, storage::v1::StorageClass};

use super::{metadata::annotation, reclaim_policy::PvReclaimPolicy};
use berth_api::{
    BindingMode, LocalStorage,
    names::{self, k8s},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Class {
    pub uid: String,
    pub resource_version: String,
    pub provisioner: String,
    /// The LocalStorage that it belongs to.
    pub storage: Option<String>,
    /// The UID of the LocalStorage that it is deleted with.
    pub owner: Option<String>,
    pub reclaim_policy: PvReclaimPolicy,
    /// `None` for a mode that Berth does not know.
    pub binding_mode: Option<BindingMode>,
    pub mount_options: Vec<String>,
    pub allowed_topologies: Vec<TopologySelectorTerm>,
    pub is_default: bool,
    pub expandable: bool,
}

impl Class {
    /// Whether its immutable fields are what the LocalStorage asks for.
    pub fn matches(&self, storage: &LocalStorage) -> bool {
        let spec = &storage.spec.storage_class;
        self.reclaim_policy == spec.reclaim_policy.into() && self.binding_mode == Some(spec.volume_binding_mode)
    }

    pub fn is_immediate(&self) -> bool {
        self.binding_mode == Some(BindingMode::Immediate)
    }

    pub fn from_object(class: StorageClass) -> Self {
        let meta = &class.metadata;
        let owner = meta.owner_references.iter().flatten().find(|owner| owner.kind == "LocalStorage");
        Self {
            uid: meta.uid.clone().unwrap_or_default(),
            resource_version: meta.resource_version.clone().unwrap_or_default(),
            storage: annotation(meta, names::STORAGE).map(Into::into),
            owner: owner.map(|owner| owner.uid.clone()),
            is_default: annotation(meta, k8s::DEFAULT_CLASS) == Some("true"),
            provisioner: class.provisioner,
            expandable: class.allow_volume_expansion == Some(true),
            allowed_topologies: class.allowed_topologies.unwrap_or_default(),
            reclaim_policy: PvReclaimPolicy::from_field(class.reclaim_policy),
            binding_mode: class.volume_binding_mode.and_then(|mode| mode.parse().ok()),
            mount_options: class.mount_options.unwrap_or_default(),
        }
    }
}
