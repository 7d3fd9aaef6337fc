//! Objects that Berth cannot decode or use affect only themselves.

use serde_json::{Value, json};

use crate::{
    api::*,
    objects::{self, claim_on, with},
    plugin,
    scene::Scene,
    support::until,
};

/// The API server accepts it, and Berth's types end a day earlier.
const FAR: &str = "9999-12-31T23:59:59Z";
const CONTROLLERS: &str = "labelSelector=app.kubernetes.io/name=berth-controller";

fn restart_controllers() {
    delete(&format!("{BERTH_PODS}?{CONTROLLERS}"));
    await_berth();
}

fn far_condition(time_field: &str) -> Value {
    json!({"status": {"conditions": [{"type": "Far", "status": "True", "reason": "Far", "message": "far", time_field: FAR}]}})
}

#[test]
fn an_object_that_does_not_decode_is_unreadable_and_not_absent() {
    let scene = Scene::alone("unreadable");
    scene.storage(3, json!({}));
    let [of_pv, of_claim] = ["of-pv", "of-claim"].map(|claim| scene.volume_on("node-1", claim));
    let container = json!({"name": "c", "image": "none", "env": [{"name": "PASSWORD", "value": "canary"}]});
    scene.add_pod(json!({"metadata": {"name": "far"}, "spec": {"schedulerName": "none", "containers": [container]}}));
    patch(&scene.url("pods/far/status"), json!({"status": {"startTime": FAR}}));
    patch(&format!("{}/status", scene.claim_url("of-claim")), far_condition("lastProbeTime"));
    let managed = json!([{"manager": "x", "operation": "Update", "apiVersion": "v1", "time": FAR, "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:labels": {"f:a": {}}}}}]);
    scene.add_claim(with(
        claim_on("node-2", "managed", &scene.name),
        json!({"metadata": {"labels": {"a": "b"}, "managedFields": managed}}),
    ));
    let managed = scene.await_bound("managed").fill();

    // The PersistentVolume is released, and only then may be wiped.
    patch(&of_pv.url(), json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}));
    delete(&scene.claim_url("of-pv"));
    until("it is released", || get(&of_pv.url()), |pv| pv["status"]["phase"] == "Released");
    let set_time =
        |time: &str| patch(&format!("{}/status", of_pv.url()), json!({"status": {"lastPhaseTransitionTime": time}}));
    set_time(FAR);
    patch(&of_pv.url(), json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}}));

    restart_controllers();
    scene.cycle("node-1", "meanwhile");
    scene.reclaim("managed", &managed);
    await_leader_metric("berth_controller_unreadable_objects 3");
    await_event(&of_pv.0, "VolumeConditionAbnormal", "status.lastPhaseTransitionTime");
    assert!(of_pv.is_intact() && of_claim.is_intact());
    let status = plugin::expect("status -o wide", 3, &format!("Pod {}/far cannot be read", scene.name));
    assert!(status.lines().all(|line| !(line.contains("Orphan") && line.contains(&of_pv.name()))), "{status}");
    let logs = kubectl(&["logs", "-n", "berth-system", &leader()]);
    assert!(logs.contains("status.startTime") && !logs.contains("canary"), "{logs}");

    set_time("2020-01-01T00:00:00Z");
    await_gone(&of_pv.url());
    scene.reclaim("of-claim", &of_claim);
    delete(&scene.url("pods/far"));
    await_leader_metric("berth_controller_unreadable_objects 0");
}

#[test]
fn garbled_secrets_are_replaced_and_reported() {
    let scene = Scene::alone("garbled");
    scene.storage(3, json!({}));
    for (name, file) in [("berth-agent-tls", "tls.crt"), ("berth-ca", "ca.key")] {
        let url = format!("/api/v1/namespaces/berth-system/secrets/{name}");
        let before = get(&url);
        patch(&url, json!({"stringData": {file: "garbage"}}));
        await_event(&before, "SecretReplaced", "issued a new one");
        let is_new = |secret: &Value| ![&before["data"][file], &json!("Z2FyYmFnZQ==")].contains(&&secret["data"][file]);
        until("it is mended", || get(&url), is_new);
    }
    let [ca, agents] =
        ["berth-ca", "berth-agent-tls"].map(|name| format!("/api/v1/namespaces/berth-system/secrets/{name}"));
    until(
        "the agents' is from the new CA",
        || [get(&ca), get(&agents)],
        |[a, b]| a["data"]["ca.crt"] == b["data"]["ca.crt"],
    );
    delete(BERTH_PODS);
    await_berth();
    scene.cycle("node-1", "after");
}

#[test]
fn paths_beyond_a_nodes_limit_are_refused_and_older_pools_go_on() {
    let scene = Scene::alone("many-pools");
    scene.storage(3, json!({}));
    let pv = scene.volume_on("node-1", "old");
    let names: Vec<_> = (10..27).map(|n| format!("{}-{n}", scene.name)).collect();
    for name in &names {
        let paths: Vec<_> = (0..64).map(|n| format!("/mnt/{name}/{n}/*")).collect();
        let spec = json!({"localPath": paths, "nodeSelector": {"kubernetes.io/hostname": "node-1"}});
        scene.own(STORAGES, scene.storage_object(name, spec));
    }
    let is_reported = |status: &Value| status["problems"].to_string().contains("some of its paths are not served");
    until("the newest says so", || get(&format!("{STORAGES}/{}", names[16]))["status"].take(), is_reported);
    scene.reclaim("old", &pv);
    scene.cycle("node-1", "new");
}

#[test]
fn a_damaged_pool_id_frees_no_space_and_loses_no_volume() {
    let scene = Scene::shared("lost-id");
    let lost_nodes = json!({"action": "Delete", "delay": "1s"});
    scene.storage_on_disks(
        &[100],
        json!({"lostNodes": lost_nodes, "nodeSelector": {"kubernetes.io/hostname": "node-1"}}),
    );
    let other = format!("{}-other", scene.name);
    let spec =
        json!({"localPath": [format!("{}/other", scene.disk())], "nodeSelector": {"kubernetes.io/hostname": "node-1"}});
    scene.own(STORAGES, scene.storage_object(&other, spec));
    let large = |name, class| {
        with(
            objects::claim(name, class, "80Mi"),
            json!({"metadata": {"annotations": {objects::SELECTED_NODE: "node-1"}}}),
        )
    };
    let first = scene.add_claim(large("first", &scene.name));
    let pv = scene.await_bound("first").fill();
    on_node("node-1", &format!("cd {}; mv pool/berth-pool.json id", scene.disk()));
    await_event(&first, "VolumeConditionAbnormal", "berth-pool.json is gone");
    await_event(&scene.add_claim(large("second", &other)), "ProvisioningFailed", "it is full");

    on_node("node-1", &format!("cd {}; mv id pool/berth-pool.json", scene.disk()));
    scene.reclaim("first", &pv);
    scene.reclaim("second", &scene.await_bound("second").fill());
}
