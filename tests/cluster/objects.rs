//! Builders for the objects that tests create, and readers for the ones that they find.

use serde_json::{Value, json};

use crate::api::{PVS, on_node, text};

pub const IMAGE: &str = "localhost/busybox:test";
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// `base` with the fields of `extra`, as a merge patch would leave it.
pub fn with(mut base: Value, extra: Value) -> Value {
    let (Some(fields), Value::Object(extra)) = (base.as_object_mut(), extra.clone()) else { return extra };
    for (key, value) in extra {
        let old = fields.remove(&key).unwrap_or_default();
        fields.extend((!value.is_null()).then(|| (key, with(old, value))));
    }
    base
}

pub fn claim(name: &str, class: &str, size: &str) -> Value {
    let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
    json!({"metadata": {"name": name}, "spec": spec})
}

/// A claim as the scheduler leaves it once it has chosen a node.
pub fn claim_on(node: &str, name: &str, class: &str) -> Value {
    with(claim(name, class, "4Mi"), json!({"metadata": {"annotations": {SELECTED_NODE: node}}}))
}

/// An idle pod that has each claim at `/<claim>`.
pub fn pod(name: &str, claims: &[&str]) -> Value {
    let each = |make: fn(&&str) -> Value| claims.iter().map(make).collect::<Vec<_>>();
    let mounts = each(|claim| json!({"name": claim, "mountPath": format!("/{claim}")}));
    json!({
        "metadata": {"name": name},
        "spec": {
            "automountServiceAccountToken": false,
            "containers": [{"name": "main", "image": IMAGE, "volumeMounts": mounts}],
            "volumes": each(|claim| json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}})),
        },
    })
}

pub fn preferring(node: &str, pod: Value) -> Value {
    let preference =
        json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
    let affinity =
        json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": preference}]});
    with(pod, json!({"spec": {"affinity": {"nodeAffinity": affinity}}}))
}

/// A PersistentVolume as it was when it was read.
#[derive(Debug)]
pub struct Pv(pub Value);

impl Pv {
    pub fn name(&self) -> String {
        text(&self.0["metadata"]["name"])
    }

    pub fn uid(&self) -> String {
        text(&self.0["metadata"]["uid"])
    }

    /// Waits until the volume's record has this PersistentVolume's UID.
    #[track_caller]
    pub fn await_recorded(&self) {
        let volumes = || crate::api::inventory(&self.node())["volumes"].to_string();
        crate::support::until("the record has the PV's UID", volumes, |volumes| {
            volumes.contains(&format!("\"pvUid\":\"{}", self.uid()))
        });
    }

    pub fn url(&self) -> String {
        format!("{PVS}/{}", self.name())
    }

    pub fn annotation(&self, name: &str) -> String {
        text(&self.0["metadata"]["annotations"][format!("storage.berth.dev/{name}")])
    }

    pub fn node(&self) -> String {
        self.annotation("node")
    }

    pub fn path(&self) -> String {
        text(&self.0["spec"]["local"]["path"])
    }

    /// Writes a file into the volume, from its node, as soon as it has its path.
    pub fn fill(self) -> Self {
        let write = format!("echo {} 2>/dev/null >{}/precious && echo done || true", self.name(), self.path());
        crate::support::eventually("the volume has its path", || on_node(&self.node(), &write) == "done");
        self
    }

    pub fn is_intact(&self) -> bool {
        on_node(&self.node(), &format!("cat {}/precious 2>&1 || true", self.path())) == self.name()
    }

    /// Whether the pool is there, and nothing of the volume is.
    pub fn is_wiped(&self) -> bool {
        !on_node(&self.node(), &format!("ls {}/volumes", self.annotation("pool-path"))).contains(&self.name())
    }
}
