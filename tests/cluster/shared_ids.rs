//! One pool ID on two nodes.

use serde_json::json;

use crate::{
    api::*,
    disk::{Disk, unmount},
    objects::{claim, claim_on, with},
    plugin,
    scene::Scene,
    support::until,
};

fn on_two_nodes(scene: &Scene, ready: u64) {
    let selector = json!({"kubernetes.io/hostname": null, &scene.name: "yes"});
    for node in ["node-1", "node-2"].map(node_url) {
        patch(&node, json!({"metadata": {"labels": {&scene.name: "yes"}}}));
        let unlabel = json!({"metadata": {"labels": {&scene.name: null}}});
        scene.finally(move || patch(&node, unlabel));
    }
    patch(&scene.storage_url(), json!({"spec": {"nodeSelector": selector}}));
    scene.await_status("both nodes are seen", |status| status["nodes"] == json!({"selected": 2, "ready": ready}));
}

#[test]
fn a_cloned_pool_is_reported_and_does_not_hide_a_dead_disk() {
    let scene = Scene::shared("cloned");
    let (at, disks) = (scene.disk(), ["first", "copy"].map(|name| Disk::new(&scene, name, 32)));
    disks[0].mount("node-1", &at);
    scene.storage(1, json!({"localPath": [at], "nodeSelector": {"kubernetes.io/hostname": "node-1"}}));
    let pv = scene.volume_on("node-1", "data");
    unmount("node-1", &at);
    on_node("node-1", &format!("cp {} {}", disks[0].file, disks[1].file));
    disks[0].mount("node-1", &at);
    disks[1].mount("node-2", &at);
    on_two_nodes(&scene, 2);
    let status =
        scene.await_status("it is reported", |status| status["problems"].to_string().contains("has a copy of it"));
    assert_eq!(status["orphans"], 0);
    until("it is recorded", || get(LEDGER).to_string(), |ledger| ledger.contains(&pv.annotation("pool-id")));
    scene.cycle("node-2", "on-the-copy");

    unmount("node-1", &at);
    await_event(&get(&scene.claim_url("data")), "VolumeLost", "is lost");
    disks[0].mount("node-1", &at);
    scene.reclaim("data", &pv);
}

#[test]
fn a_filesystem_that_two_nodes_share_is_reported_and_promised_once() {
    let scene = Scene::shared("one-filesystem");
    // The nodes share a kernel, so both get the same filesystem.
    let (at, disk) = (scene.disk(), Disk::new(&scene, "shared", 110));
    ["node-1", "node-2"].into_iter().for_each(|node| disk.mount(node, &at));
    let spec = json!({"localPath": [at], "storageClass": {"volumeBindingMode": "Immediate"}});
    scene.storage(1, with(spec, json!({"nodeSelector": {"kubernetes.io/hostname": "node-1"}})));
    scene.add_claim(with(
        claim_on("node-1", "first", &scene.name),
        json!({"spec": {"resources": {"requests": {"storage": "60Mi"}}}}),
    ));
    let first = scene.await_bound("first").fill();
    on_two_nodes(&scene, 1);
    let status =
        scene.await_status("it is reported", |status| status["problems"].to_string().contains("node node-2 has too"));
    assert_eq!(status["orphans"], 0);
    assert!(plugin::items("orphans").iter().all(|orphan| orphan["id"] != first.name()));

    await_event(&scene.add_claim(claim("second", &scene.name, "60Mi")), "ProvisioningFailed", "it is full");
    scene.reclaim("first", &first);
    scene.reclaim("second", &scene.await_bound("second").fill());
}
