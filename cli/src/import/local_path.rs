//! Converting the configuration of local-path-provisioner.

use std::collections::BTreeMap;

use anyhow::ensure;
use k8s_openapi::api::{core::v1::ConfigMap, storage::v1::StorageClass};
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{conversion::Conversion, documents};

const CONFIG_KEY: &str = "config.json";
const OTHER_NODES: &str = "DEFAULT_PATH_FOR_NON_LISTED_NODES";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Config {
    node_path_map: Option<Vec<NodePaths>>,
    storage_class_configs: Option<BTreeMap<String, Config>>,
    #[serde(flatten)]
    unsupported: Map<String, Value>,
}

#[derive(Deserialize)]
struct NodePaths {
    node: String,
    paths: Option<Vec<String>>,
}

/// When it is installed by its chart, the provisioner's name has the release's name in it.
pub fn is_provisioner(name: &str) -> bool {
    name == "rancher.io/local-path" || (name.starts_with("cluster.local/") && name.contains("local-path"))
}

/// Many programs have a `config.json`, so this also looks at its content.
pub fn is_config_map(config_map: &ConfigMap) -> bool {
    let config = config_map.data.as_ref().and_then(|data| data.get(CONFIG_KEY));
    config.is_some_and(|text| text.contains("nodePathMap") || text.contains("sharedFileSystemPath"))
}

pub fn convert(objects: &[Value], classes: &[StorageClass]) -> anyhow::Result<Conversion> {
    let mut conversion = Conversion::default();
    // The input is the provisioner's ConfigMap, or the content of its `config.json` alone.
    let data = documents::find_settings(objects, &[CONFIG_KEY, "nodePathMap", "storageClassConfigs"])?;
    let config: Config = documents::decode(CONFIG_KEY, data.get(CONFIG_KEY).unwrap_or(&json!(data)))?;
    if data.contains_key(CONFIG_KEY) {
        conversion.note_unsupported("the configuration", data.iter().filter(|(key, _)| *key != CONFIG_KEY));
    }
    conversion.note_unsupported("the configuration", &config.unsupported);

    let mut classes: Vec<_> = classes.iter().filter(|class| is_provisioner(&class.provisioner)).collect();
    ensure!(
        !classes.is_empty(),
        "no StorageClass has the provisioner rancher.io/local-path: add its class to the file that --from names"
    );
    classes.sort_by_key(|class| class.name_any());
    for class in classes {
        convert_class(&mut conversion, &config, class)?;
    }
    conversion.notes.insert(
        "Berth promises no more than a disk has, less capacity.reservePercent: see capacity.overcommitPercent".into(),
    );
    Ok(conversion)
}

fn convert_class(conversion: &mut Conversion, config: &Config, class: &StorageClass) -> anyhow::Result<()> {
    let name = class.name_any();
    let mut parameters: Map<_, _> =
        class.parameters.iter().flatten().map(|(key, value)| (key.clone(), json!(value))).collect();
    let required_path = parameters.remove("nodePath");
    conversion.note_unsupported(&name, &parameters);

    // If any class has a configuration of its own, the common one applies to none.
    let mut node_path_map = config.node_path_map.as_deref();
    if let Some(by_class) = &config.storage_class_configs
        && !by_class.is_empty()
    {
        node_path_map = None;
        if let Some(own) = by_class.get(&name) {
            conversion.note_unsupported(&name, &own.unsupported);
            node_path_map = own.node_path_map.as_deref();
        }
    }

    let mut paths_by_node = BTreeMap::<_, Vec<String>>::new();
    for NodePaths { node, paths } in node_path_map.unwrap_or_default() {
        let node = if node == OTHER_NODES { None } else { Some(node.clone()) };
        let paths =
            paths.iter().flatten().filter(|path| required_path.as_ref().is_none_or(|required| required == *path));
        paths_by_node.insert(node, paths.map(|path| path.trim_end_matches('/').into()).collect());
    }
    let paths: Vec<_> = paths_by_node.values().flatten().cloned().collect();
    if paths.is_empty() {
        conversion.notes.insert(format!("{name}: it has no local path, so it gets no LocalStorage"));
        return Ok(());
    }
    if conversion.note_if_path_is_taken(&name, &paths) {
        return Ok(());
    }
    if paths_by_node.keys().any(Option::is_some) {
        conversion.notes.insert(format!(
            "{name}: paths for single nodes have no equivalent: each path is cordoned on the present nodes that \
             lacked it"
        ));
    }
    let storage = conversion.add_storage(&name, Some(class), paths, json!({"requireMount": false}))?;
    storage.paths_by_node = paths_by_node;
    Ok(())
}
