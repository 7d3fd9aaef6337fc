//! local-path-provisioner's configuration.

use std::collections::BTreeMap;

use anyhow::ensure;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{conversion::Conversion, documents};

const OTHER_NODES: &str = "DEFAULT_PATH_FOR_NON_LISTED_NODES";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Config {
    node_path_map: Option<Vec<NodePaths>>,
    storage_class_configs: Option<BTreeMap<String, Config>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize)]
struct NodePaths {
    node: String,
    paths: Option<Vec<String>>,
}

/// Its chart puts the release's name in.
pub fn is_provisioner(name: &str) -> bool {
    name == "rancher.io/local-path" || name.starts_with("cluster.local/") && name.contains("local-path")
}

pub fn convert(objects: &[Value], classes: &[StorageClass]) -> anyhow::Result<Conversion> {
    let data = documents::settings(objects, &["config.json", "nodePathMap", "storageClassConfigs"])?;
    let config: Config = documents::embedded("config.json", data.get("config.json").unwrap_or(&json!(data)))?;
    let mut conversion = Conversion::default();
    conversion.lacks(
        "the configuration",
        data.iter().filter(|(key, _)| data.contains_key("config.json") && *key != "config.json").chain(&config.rest),
    );
    let mut classes: Vec<_> = classes.iter().filter(|class| is_provisioner(&class.provisioner)).collect();
    ensure!(
        !classes.is_empty(),
        "no StorageClass has the provisioner rancher.io/local-path: add its class to the file that --from names"
    );
    classes.sort_by_key(|class| class.name_any());
    for class in classes {
        let (name, by_class) = (class.name_any(), config.storage_class_configs.as_ref().filter(|all| !all.is_empty()));
        let own = by_class.map_or(Some(&config), |all| all.get(&name));
        let mut parameters: Map<_, _> =
            class.parameters.iter().flatten().map(|(key, value)| (key.clone(), json!(value))).collect();
        let only = parameters.remove("nodePath");
        conversion.lacks(
            &name,
            parameters.iter().chain(own.filter(|_| by_class.is_some()).into_iter().flat_map(|own| &own.rest)),
        );
        let paths_by_node: BTreeMap<_, Vec<_>> = own
            .into_iter()
            .flat_map(|own| own.node_path_map.iter().flatten())
            .map(|NodePaths { node, paths }| {
                let paths = paths.iter().flatten().filter(|path| only.as_ref().is_none_or(|only| only == *path));
                (
                    Some(node.clone()).filter(|node| node != OTHER_NODES),
                    paths.map(|path| path.trim_end_matches('/').into()).collect(),
                )
            })
            .collect();
        let paths: Vec<_> = paths_by_node.values().flatten().cloned().collect();
        if paths.is_empty() {
            conversion.notes.insert(format!("{name}: it has no local path, so it gets no LocalStorage"));
        } else if !conversion.is_taken(&name, &paths) {
            if paths_by_node.keys().any(Option::is_some) {
                let note = "paths for single nodes have no equivalent: each path is cordoned on the present nodes that lacked it";
                conversion.notes.insert(format!("{name}: {note}"));
            }
            conversion.add(&name, Some(class), paths, json!({"requireMount": false}))?.paths_by_node = paths_by_node;
        }
    }
    conversion.notes.insert(
        "Berth promises no more than a disk has, less capacity.reservePercent: see capacity.overcommitPercent".into(),
    );
    Ok(conversion)
}
