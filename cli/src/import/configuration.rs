//! Finding another provisioner's configuration in the cluster, and passing it to that provisioner's converter.

use anyhow::Context;
use k8s_openapi::api::{core::v1::ConfigMap, storage::v1::StorageClass};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};
use serde_json::{Value, json};

use super::{arango, conversion::Conversion, documents, local_path, source::Source, static_provisioner};
use crate::{
    clients::kubernetes::{Cluster, get},
    options::ImportOptions,
};

/// The objects that may hold the configuration, as JSON.
pub async fn read_from_cluster(cluster: &Cluster, options: &ImportOptions) -> anyhow::Result<Vec<Value>> {
    if let Some(name) = &options.config_map {
        let (namespace, name) = name.split_once('/').unwrap_or((cluster.namespace(), name));
        let config_map = get(&cluster.namespaced_api::<ConfigMap>(namespace), name).await;
        return Ok(vec![json!(config_map.context("cannot read the ConfigMap")?)]);
    }
    match options.source {
        Source::LocalPath | Source::Static => {
            let mut config_maps = cluster.list_readable::<ConfigMap>(ListParams::default()).await?;
            config_maps.retain(|map| local_path::is_config_map(map) || static_provisioner::is_config_map(map));
            Ok(config_maps.iter().map(|map| json!(map)).collect())
        }
        Source::Arango => {
            let kind = GroupVersionKind::gvk("storage.arangodb.com", "v1alpha", arango::KIND);
            let api = Api::<DynamicObject>::all_with(cluster.client.clone(), &ApiResource::from_gvk(&kind));
            let objects = api.list(&ListParams::default()).await;
            let objects = objects.context("cannot list ArangoLocalStorages: give them by --from")?;
            Ok(objects.iter().map(|object| json!(object)).collect())
        }
    }
}

/// A StorageClass among `objects` counts only if `classes` has none of its name.
pub fn convert(
    options: &ImportOptions,
    objects: &[Value],
    mut classes: Vec<StorageClass>,
) -> anyhow::Result<Conversion> {
    for object in documents::of_kind(objects, "StorageClass") {
        let class: StorageClass = documents::decode("a StorageClass", object)?;
        if classes.iter().all(|known| known.name_any() != class.name_any()) {
            classes.push(class);
        }
    }
    match options.source {
        Source::LocalPath => local_path::convert(objects, &classes),
        Source::Static => static_provisioner::convert(objects, &classes, &options.devices),
        Source::Arango => arango::convert(objects, &classes),
    }
}
