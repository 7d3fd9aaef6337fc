//! sig-storage-local-static-provisioner's configuration.

use std::collections::BTreeMap;

use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{conversion::Conversion, documents};

const KEY: &str = "storageClassMap";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Discovery {
    host_dir: String,
    volume_mode: Option<String>,
    fs_type: Option<String>,
    name_pattern: Option<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

pub fn is_provisioner(name: &str) -> bool {
    name.starts_with("local-volume-provisioner-")
}

/// `devices` are the classes of volumeMode Filesystem whose entries are block devices, which nothing else tells.
pub fn convert(objects: &[Value], classes: &[StorageClass], devices: &[String]) -> anyhow::Result<Conversion> {
    let data = documents::settings(objects, &[KEY])?;
    let discoveries: BTreeMap<String, Discovery> = documents::embedded(KEY, data.get(KEY).unwrap_or_default())?;
    let mut conversion = Conversion::default();
    conversion.lacks("the configuration", data.iter().filter(|(key, _)| *key != KEY));
    for (name, Discovery { host_dir, volume_mode, fs_type, name_pattern, mut rest }) in discoveries {
        rest.retain(|key, value| key != "mountDir" && (key != "accessMode" || value != "ReadWriteOnce"));
        let is_device =
            volume_mode.as_deref() == Some("Block") || host_dir.starts_with("/dev/") || devices.contains(&name);
        let volumes = match fs_type.filter(|fs_type| is_device && !fs_type.is_empty()) {
            Some(fs_type) if ["ext4", "xfs"].contains(&fs_type.as_str()) => {
                json!({"layout": "Device", "fsType": fs_type})
            }
            other => {
                rest.insert("fsType".into(), json!(other));
                json!({"layout": if is_device { "Device" } else { "Dedicated" }})
            }
        };
        conversion.lacks(&name, &rest);
        let patterns = name_pattern.filter(|pattern| !pattern.is_empty()).unwrap_or("*".into());
        let paths: Vec<_> = patterns
            .split(',')
            .map(|pattern| format!("{}/{}", host_dir.trim_end_matches('/'), pattern.trim()))
            .collect();
        if !conversion.is_taken(&name, &paths) {
            conversion.add(
                &name,
                classes.iter().find(|class| class.name_any() == name),
                paths,
                json!({"volumes": volumes}),
            )?;
        }
    }
    let note = "Berth uses a mounted disk only if it is a whole filesystem: a bind mount of a folder is served, and not used again";
    conversion.notes.insert(note.into());
    Ok(conversion)
}
