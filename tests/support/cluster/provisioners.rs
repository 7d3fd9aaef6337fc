//! Other provisioners' objects, shaped as those make them. The provisioners themselves do not run.

use std::fs;

use serde_json::{Value, json};

use crate::{
    cluster::{
        api::{self, CLASSES, PVS, STORAGES, send, text},
        fixture::Fixture,
        nodes::{DEVICE_NODE, harness, kubectl, on_node},
        objects::{claim, merged},
        pv::Pv,
    },
    process::harness_variable,
};

pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";

/// Applies a provisioner's configuration, with these changes to its text.
pub fn install_provisioner(fixture: &Fixture, provisioner: &str, changes: &[(&str, &str)]) {
    let text = fs::read_to_string(format!("{}/tests/provisioners/{provisioner}.yaml", harness_variable("BERTH_REPO")))
        .unwrap();
    let text = changes.iter().fold(text, |text, (from, to)| text.replace(from, to));
    let file = format!("{}/{}.yaml", harness_variable("BERTH_CLUSTER"), fixture.name);
    fs::write(&file, &text).unwrap();
    kubectl(&["apply", "-n", &fixture.name, "-f", &file]);
    for class in
        serde_saphyr::from_multiple::<Value>(&text).unwrap().iter().filter(|object| object["kind"] == "StorageClass")
    {
        let name = api::text(&class["metadata"]["name"]);
        fixture.finally(move || {
            [STORAGES, CLASSES].iter().for_each(|kind| drop(send("DELETE", &format!("{kind}/{name}"), &Value::Null)))
        });
    }
    fixture.finally_run(harness(&["run", "kubectl", "delete", "-n", &fixture.name, "-f", &file]));
}

/// A claim that is bound to a PersistentVolume with these particulars.
pub fn add_foreign_pv(fixture: &Fixture, name: &str, class: &str, extra_fields: Value) -> Pv {
    let mode = extra_fields["spec"]["volumeMode"].clone();
    let claim = fixture.add_claim(merged(claim(name, class, "4Mi"), json!({"spec": {"volumeMode": mode}})));
    let rule = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [DEVICE_NODE]});
    let spec = json!({
        "storageClassName": class,
        "capacity": {"storage": "4Mi"},
        "accessModes": ["ReadWriteOnce"],
        "persistentVolumeReclaimPolicy": "Delete",
        "claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": fixture.name, "name": name, "uid": claim["metadata"]["uid"]},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}},
    });
    let metadata = json!({"name": format!("pvc-{}", text(&claim["metadata"]["uid"]))});
    fixture.create_owned(PVS, merged(json!({"metadata": metadata, "spec": spec}), extra_fields));
    fixture.await_bound(name)
}

pub fn local_path_pv_fields(source: &str, path: &str) -> Value {
    on_node(DEVICE_NODE, &format!("install -d -m 777 {path}"));
    let annotations =
        json!({PROVISIONED_BY: "rancher.io/local-path", "local.path.provisioner/selected-node": DEVICE_NODE});
    let kind = (source == "hostPath").then_some("DirectoryOrCreate");
    json!({"metadata": {"annotations": annotations}, "spec": {source: {"path": path, "type": kind}}})
}
