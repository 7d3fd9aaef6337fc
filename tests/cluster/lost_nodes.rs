//! Nodes that are deleted, and that come back.

use serde_json::{Value, json};

use crate::{
    api::*,
    bay::{Bay, NODE},
    disk,
    objects::{self, Pv, claim_on, with},
    scene::Scene,
    support::{run, until},
};

fn set_delay(scene: &Scene, delay: &str) {
    patch(&scene.storage_url(), json!({"spec": {"lostNodes": {"delay": delay}}}));
    let generation = get(&scene.storage_url())["metadata"]["generation"].take();
    scene.await_status("the change is seen", |status| status["observedGeneration"] == generation);
}

/// The pods go at once, where Kubernetes would take a minute.
fn delete_node(node: &str) {
    send("DELETE", &node_url(node), &Value::Null).ok();
    delete(&format!("{BERTH_PODS}?fieldSelector=spec.nodeName={node}&gracePeriodSeconds=0"));
}

/// A replica with data on a node of its own.
fn replica(scene: &Scene) -> (String, Value, Pv) {
    scene.clear_ledger();
    let node = scene.add_node();
    scene.storage(4, json!({"lostNodes": {"action": "Delete", "delay": "1h"}}));
    scene.add_stateful_set(&scene.name, &node);
    assert_eq!(scene.node_of("db-0"), node);
    (node, get(&scene.claim_url("data-db-0")), scene.await_bound("data-db-0").fill())
}

/// Waits until the replica runs on a new, empty volume.
fn await_rebuilt(scene: &Scene, old: &Pv) -> Pv {
    await_gone(&old.url());
    scene.await_running("db-0");
    assert_eq!(scene.exec("db-0", "ls /data"), "");
    scene.await_bound("data-db-0")
}

#[test]
fn a_replica_leaves_a_node_only_once_that_is_deleted_for_long_and_its_data_survives() {
    let scene = Scene::alone("lost-node");
    let (node, claim, pv) = replica(&scene);
    let add = |name: &str, metadata: Value| {
        let claim = scene.add_claim(with(claim_on(&node, name, &scene.name), json!({"metadata": metadata})));
        (claim, scene.await_bound(name).fill())
    };
    let (kept, _) = add("kept", json!({"annotations": {"storage.berth.dev/keep": "true"}}));
    let members = ["one", "two"].map(|name| add(name, json!({"labels": {"storage.berth.dev/group": "pair"}})).0);
    let (_, released) = add("released", json!({}));
    let is_untouched = || get(&scene.claim_url("data-db-0"))["metadata"] == claim["metadata"];

    // It is deleted, and registered again with its disk within the delay.
    run(&mut harness(&["off", &node]));
    delete_node(&node);
    await_event(&claim, "ReferencedNodeDeleted", "Unless it returns within 1h");
    scene.await_status("the loss shows", |status| status["lostVolumes"] == 5);
    run(&mut harness(&["on", &node]));
    scene.await_status("it is back", |status| status["lostVolumes"] == 0 && status["nodes"]["ready"] == 4);
    assert!(is_untouched() && pv.is_intact());

    // It is merely NotReady. The Event of a volume that is released there comes later than the delay.
    set_delay(&scene, "1s");
    run(&mut harness(&["off", &node]));
    patch(
        &format!("{}/status", node_url(&node)),
        json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}),
    );
    delete(&scene.claim_url("released"));
    await_event(&released.0, "VolumeFailedDelete", "agent");
    assert!(is_untouched() && get(&scene.storage_url())["status"]["lostVolumes"] == 0);

    annotate(&node_url(&node), "hold", Some("true"));
    delete_node(&node);
    await_event(&claim, "ReferencedNodeDeleted", "maintenance hold");
    delete(&format!("{BERTH_PODS}?labelSelector=app.kubernetes.io/name=berth-controller"));
    await_berth();
    scene.cycle("node-1", "meanwhile");
    assert!(is_untouched());

    patch(LEDGER, json!({"data": {format!("hold.{node}"): null}}));
    assert_ne!(await_rebuilt(&scene, &pv).node(), node);
    await_gone(&released.url());
    await_event(&kept, "ReferencedNodeDeleted", "keep");
    members.iter().for_each(|member| await_event(member, "ReferencedNodeDeleted", "no other member"));
    await_leader_metric(r#"berth_controller_lost_deleted_total{kind="PersistentVolumeClaim"} 1"#);
    await_leader_metric(r#"berth_controller_lost_deleted_total{kind="PersistentVolume"} 2"#);

    run(&mut harness(&["on", &node]));
    scene.await_status("its volumes are orphans", |status| status["orphans"] == 2);
    assert!(scene.readopt(&node, &pv, "salvage").is_intact() && released.is_intact());
}

#[test]
fn a_reinstalled_node_loses_its_replica_and_its_device_is_adopted_elsewhere() {
    let scene = Scene::alone("reinstalled");
    let (node, claim, pv) = replica(&scene);
    let (bay, raw) = (Bay::new(&scene, &[16]), format!("{}-raw", scene.name));
    let links = format!("{}-raw", scene.disk());
    let link = |node: &str| on_node(node, &format!("mkdir {links}; ln -s {} {links}/0", bay.loops[0].node));
    link(&node);
    scene.own(STORAGES, scene.storage_object(&raw, disk::spec("Device", &format!("{links}/*"))));
    scene.add_claim(with(claim_on(&node, "raw", &raw), json!({"spec": {"volumeMode": "Block"}})));
    let device = scene.await_bound("raw");
    device.await_recorded();
    bay.loops[0].mark();

    run(&mut harness(&["remove-node", &node]));
    delete_node(&node);
    scene.finally_run(harness(&["node", NODE, "rm", "-r", &links]));
    link(NODE);
    let token = || {
        let devices = inventory(NODE)["devices"].take();
        let found = devices.as_array().unwrap().iter().find(|found| found["id"] == device.annotation("pool-id"));
        found.map_or(String::new(), |found| text(&found["device"]["adoptToken"]))
    };
    scene.adopt(NODE, &device, "raw", &until("the device has a token", token, |token| !token.is_empty()));
    let is_moved = |pv: &Value| pv["metadata"]["annotations"]["storage.berth.dev/node"] == NODE;
    let moved = Pv(until("the PV has moved", || get(&device.url()), is_moved));
    bay.add_pod("raw");
    assert_eq!(bay.read("raw").0, "the");
    patch(&moved.url(), json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}}));
    bay.leave("raw");
    await_gone(&moved.url());
    assert!(bay.loops[0].is_zeroed());

    assert_eq!(run(&mut harness(&["add-node"])), node);
    await_event(&claim, "VolumeLost", "lacks the disk");
    set_delay(&scene, "1s");
    await_rebuilt(&scene, &pv);
    scene.await_status("the empty disk is used", |status| status["nodes"]["ready"] == 4);
    scene.add_claim(objects::claim_on(&node, "fresh", &scene.name));
    assert_ne!(scene.await_bound("fresh").annotation("pool-id"), pv.annotation("pool-id"));
    delete(&format!("/apis/apps/v1/namespaces/{}/statefulsets/db", scene.name));
}
