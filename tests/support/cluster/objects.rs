//! Builders for the objects that tests create.

use serde_json::{Value, json};

pub const IMAGE: &str = "localhost/busybox:test";
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// `base` with the fields of `extra`, as a merge patch would leave it.
pub fn merged(mut base: Value, extra: Value) -> Value {
    let (Some(fields), Value::Object(extra)) = (base.as_object_mut(), extra.clone()) else { return extra };
    for (key, value) in extra {
        let old = fields.remove(&key).unwrap_or_default();
        fields.extend((!value.is_null()).then(|| (key, merged(old, value))));
    }
    base
}

pub fn claim(name: &str, class: &str, size: &str) -> Value {
    let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
    json!({"metadata": {"name": name}, "spec": spec})
}

/// A claim as the scheduler leaves it once it has chosen a node.
pub fn claim_on(node: &str, name: &str, class: &str) -> Value {
    merged(claim(name, class, "4Mi"), json!({"metadata": {"annotations": {SELECTED_NODE: node}}}))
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
    merged(pod, json!({"spec": {"affinity": {"nodeAffinity": affinity}}}))
}
