//! The PersistentVolume of a volume.

use berth_shared::{bytes::Bytes, identifiers::Identifiers, proto};
use k8s_openapi::{
    api::core::v1::{
        LocalVolumeSource, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, ObjectReference, PersistentVolume,
        PersistentVolumeSpec, VolumeNodeAffinity,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{ResourceExt, api::ObjectMeta};

use crate::{
    api::{
        Layout, LocalStorage,
        names::{self, k8s},
    },
    model::{Class, Site},
    placement::Order,
};

pub struct Manifest<'a> {
    pub storage: &'a LocalStorage,
    pub class: &'a Class,
    pub site: &'a Site,
    pub pool_path: &'a str,
    pub hostname: &'a str,
    /// Of a device.
    pub identifiers: &'a Identifiers,
    pub volume: &'a proto::Volume,
    pub access_modes: Vec<String>,
    pub claim: ObjectReference,
}

impl Manifest<'_> {
    pub fn provisioning(self, order: &Order) -> PersistentVolume {
        let mut pv = self.build(&order.class.reclaim_policy);
        let keep = order.claim.keep.then(|| (names::KEPT_BY_CLAIM.into(), order.claim.reference.uid.to_string()));
        pv.annotations_mut().extend(keep);
        pv.metadata.labels = order.group.as_ref().map(|group| [(names::GROUP_ID.into(), group.to_string())].into());
        pv
    }

    pub fn adopting(self, token: &str) -> PersistentVolume {
        let mut pv = self.build("Retain");
        pv.annotations_mut().insert(names::ADOPTED_FROM.into(), token.into());
        pv
    }

    /// It has no owner reference, so that no deletion elsewhere can collect it.
    fn build(self, reclaim_policy: &str) -> PersistentVolume {
        let Self { storage, class, site, pool_path, hostname, identifiers, volume, access_modes, claim } = self;
        let layout = Layout::from(volume.layout());
        let recorded = Some(volume.fs_type.clone()).filter(|fs_type| !fs_type.is_empty());
        let fs_type = recorded.or_else(|| storage.spec.volumes.fs_type_of(volume.block));
        let annotations = [
            (k8s::PROVISIONED_BY, names::PROVISIONER.to_owned()),
            (names::STORAGE, storage.name_any()),
            (names::NODE, site.node.clone()),
            (names::POOL_ID, site.pool.to_string()),
            (names::POOL_PATH, pool_path.into()),
            (names::LAYOUT, format!("{layout:?}")),
            (names::SIZE_ENFORCED, volume.size_enforced.to_string()),
            (names::CLEANUP, serde_json::json!(storage.spec.cleanup).to_string()),
        ];
        let of_device =
            (!identifiers.is_empty()).then(|| (names::DEVICE_IDENTIFIERS, serde_json::json!(identifiers).to_string()));
        let on_node = NodeSelectorRequirement {
            key: k8s::HOSTNAME.into(),
            operator: "In".into(),
            values: Some(vec![hostname.into()]),
        };
        let terms = vec![NodeSelectorTerm { match_expressions: Some(vec![on_node]), match_fields: None }];
        PersistentVolume {
            metadata: ObjectMeta {
                name: Some(volume.id.clone()),
                annotations: Some(
                    annotations.into_iter().chain(of_device).map(|(key, value)| (key.into(), value)).collect(),
                ),
                finalizers: Some(vec![names::FINALIZER.into()]),
                ..Default::default()
            },
            spec: Some(PersistentVolumeSpec {
                capacity: Some([("storage".into(), Quantity(Bytes(volume.size_bytes).to_quantity()))].into()),
                access_modes: Some(access_modes),
                volume_mode: Some(if volume.block { "Block" } else { "Filesystem" }.into()),
                storage_class_name: Some(storage.class_name()),
                persistent_volume_reclaim_policy: Some(reclaim_policy.into()),
                mount_options: Some(class.mount_options.clone()),
                claim_ref: Some(claim),
                local: Some(LocalVolumeSource { path: volume.path.clone(), fs_type }),
                node_affinity: Some(VolumeNodeAffinity { required: Some(NodeSelector { node_selector_terms: terms }) }),
                ..Default::default()
            }),
            status: None,
        }
    }
}
