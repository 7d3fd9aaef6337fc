//! What another provisioner's configuration comes to.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use berth_controller::api::names::k8s;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;
use serde_json::{Map, Value, json};

#[derive(Default)]
pub struct Conversion {
    pub storages: Vec<Storage>,
    /// What has no equivalent, or works otherwise.
    pub notes: BTreeSet<String>,
}

/// A LocalStorage, named like the class that it takes over.
pub struct Storage {
    pub name: String,
    pub spec: Map<String, Value>,
    pub old_class: Option<StorageClass>,
    /// Its pools or its devices.
    pub paths: Vec<String>,
    /// The paths that some nodes, or by `None` all others, had. Empty where all nodes had all.
    pub paths_by_node: BTreeMap<Option<String>, Vec<String>>,
}

impl Storage {
    pub fn has_devices(&self) -> bool {
        self.spec.contains_key("devices")
    }
}

impl Conversion {
    /// `spec` lacks the paths, and whatever follows from the class.
    pub fn add(
        &mut self,
        name: &str,
        class: Option<&StorageClass>,
        paths: Vec<String>,
        spec: Value,
    ) -> anyhow::Result<&mut Storage> {
        let paths: BTreeSet<_> = paths.iter().map(|path| path.trim_end_matches('/').to_owned()).collect();
        ensure!(!name.is_empty(), "a class has no name: give it metadata.name");
        ensure!(!paths.is_empty(), "the class {name} has no path");
        for path in &paths {
            let is_plain =
                path.starts_with('/') && path.split('/').skip(1).all(|part| !["", ".", ".."].contains(&part));
            ensure!(
                is_plain && !path.contains(|c: char| c.is_control() || c == ','),
                "the class {name} has the path {path:?}: make it plain and absolute"
            );
        }
        let mut spec = spec.as_object().cloned().unwrap_or_default();
        let is_device = spec.get("volumes").and_then(|volumes| volumes.get("layout")) == Some(&json!("Device"));
        spec.insert(if is_device { "devices" } else { "localPath" }.into(), json!(paths));
        if let Some(class) = class {
            let settings = json!({
                "reclaimPolicy": class.reclaim_policy.as_deref().unwrap_or("Delete"),
                "volumeBindingMode": class.volume_binding_mode.as_deref().unwrap_or("Immediate"),
                "isDefault": class.annotations().get(k8s::DEFAULT_CLASS).is_some_and(|is| is == "true"),
                "mountOptions": class.mount_options.clone().unwrap_or_default(),
            });
            spec.insert("storageClass".into(), settings);
            let has_topologies = class.allowed_topologies.as_ref().is_some_and(|terms| !terms.is_empty());
            self.notes.extend(
                has_topologies.then(|| format!("{name}: allowedTopologies has no equivalent: set nodeSelector")),
            );
        } else {
            self.notes.insert(format!(
                "{name}: there is no StorageClass of this name, so check the reclaim policy and binding mode"
            ));
        }
        self.storages.push(Storage {
            name: name.into(),
            spec,
            old_class: class.cloned(),
            paths: paths.into_iter().collect(),
            paths_by_node: BTreeMap::new(),
        });
        self.storages.last_mut().context("it was just added")
    }

    /// Whether an earlier class has one of these paths. A pool belongs to one LocalStorage.
    pub fn is_taken(&mut self, name: &str, paths: &[String]) -> bool {
        let shares = |storage: &&Storage| {
            paths.iter().any(|path| storage.paths.iter().any(|own| own == path.trim_end_matches('/')))
        };
        let note = self.storages.iter().find(shares).map(|owner| {
            format!("{name}: it shares a path with {}, so it gets no LocalStorage. Its volumes there are taken over, but its new claims still need the old provisioner", owner.name)
        });
        note.map(|note| self.notes.insert(note)).is_some()
    }

    /// Names each of these settings that is set.
    pub fn lacks<'a>(&mut self, owner: &str, settings: impl IntoIterator<Item = (&'a String, &'a Value)>) {
        let is_unset = |value: &Value| match value {
            Value::String(text) => ["", "false", "no"].contains(&text.trim()),
            other => [json!(null), json!(false), json!([]), json!({})].contains(other),
        };
        let set = settings.into_iter().filter(|(_, value)| !is_unset(value));
        self.notes.extend(set.map(|(key, _)| format!("{owner}: {key} has no equivalent{}", hint(key))));
    }
}

fn hint(key: &str) -> &'static str {
    match key {
        "setup" | "setupCommand" | "userPattern" | "groupPattern" | "permPattern" => {
            ": see volumes.permissions, uid and gid"
        }
        "teardown" | "teardownCommand" | "blockCleanerCommand" => ": Berth wipes by itself, or see cleanup.method",
        "helperPod.yaml" | "cmdTimeoutSeconds" => ": Berth starts no pods",
        "pathPattern" => ": new volumes are in volumes/<ID>/data",
        "sharedFileSystemPath" => ": Berth's volumes are local",
        "useJobForCleaning" | "jobTolerations" => ": see the Helm value cleanup.jobs",
        "setPVOwnerRef" => ": see lostNodes",
        "podCustomization" | "privileged" => ": see the Helm values under agent",
        _ => "",
    }
}
