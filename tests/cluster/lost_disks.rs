//! Disks that fail, vanish and are replaced.

use serde_json::{Value, json};

use crate::{
    api::*,
    bay::{Bay, NODE, await_metric},
    disk::{self, Disk, unmount},
    objects::{claim_on, with},
    scene::Scene,
    support::until,
};

#[test]
fn a_failing_disk_is_reported_cordoned_forgotten_and_replaced() {
    let scene = Scene::shared("replace");
    let ([old, new], at) = (["old", "new"].map(|name| Disk::new(&scene, name, 32)), scene.disk());
    old.mount(NODE, &at);
    scene.storage(1, json!({"localPath": [at], "nodeSelector": {"kubernetes.io/hostname": NODE}}));
    let pv = scene.volume_on(NODE, "data");
    let claim = get(&scene.claim_url("data"));

    annotate(&node_url(NODE), "cordon", Some(&pv.annotation("pool-id")));
    scene.finally(|| annotate(&node_url(NODE), "cordon", None));
    scene.await_status("the pool takes no volumes", |status| status["nodes"]["ready"] == 0);
    await_event(&scene.add_claim(claim_on(NODE, "next", &scene.name)), "ProvisioningFailed", "cordoned");

    on_node(NODE, &format!("mount -o remount,ro {at}"));
    await_event(&claim, "VolumeConditionAbnormal", "read-only");
    scene.await_status("it shows", |status| status["problems"].to_string().contains("read-only"));
    await_metric(&format!(
        r#"berth_agent_pool_ready{{storage="{}",path="{at}",pool="{}",layout="Directory"}} 0"#,
        scene.name,
        pv.annotation("pool-id")
    ));

    unmount(NODE, &at);
    new.mount(NODE, &at);
    await_event(&claim, "VolumeLost", &format!("storage.berth.dev/abandoned={}", pv.uid()));
    await_leader_metric(&format!(r#"berth_controller_lost_volumes{{node="{NODE}",storage="{}"}} 1"#, scene.name));
    assert_eq!(on_node(NODE, &format!("ls {at}")), "lost+found");

    annotate(&pv.url(), "abandoned", Some(&pv.uid()));
    await_gone(&pv.url());
    assert!(get(&scene.claim_url("data")).is_null());
    scene.reclaim("next", &scene.await_bound("next").fill());
    unmount(NODE, &at);
    old.mount(NODE, &at);
    assert!(pv.is_intact());
}

#[test]
fn volumes_of_every_layout_are_given_up_with_their_disk_and_adopted_when_it_returns() {
    let scene = Scene::alone("layouts-lost");
    scene.clear_ledger();
    let mut bay = Bay::new(&scene, &[16]);
    let on_disks = ["Directory", "Image", "Dedicated"].map(|layout| {
        let (disk, at) = (Disk::new(&scene, layout, 48), format!("{}-{layout}", scene.disk()));
        disk.mount(NODE, &at);
        (layout, at, disk)
    });
    let places =
        on_disks.iter().map(|(layout, at, _)| (*layout, at.clone())).chain([("Device", format!("{}/*", scene.disk()))]);
    let volumes: Vec<_> = places
        .map(|(layout, path)| {
            let (name, is_raw) =
                (format!("{}-{}", scene.name, layout.to_lowercase()), matches!(layout, "Image" | "Device"));
            let lost = json!({"spec": {"lostNodes": {"action": "Delete", "delay": "1s"}}});
            scene.own(STORAGES, with(scene.storage_object(&name, disk::spec(layout, &path)), lost));
            let mode = json!({"spec": {"volumeMode": if is_raw { "Block" } else { "Filesystem" }}});
            scene.add_claim(with(claim_on(NODE, &name, &name), mode.clone()));
            let pv = scene.await_bound(&name);
            pv.await_recorded();
            let file = if is_raw { pv.path() } else { format!("{}/file", pv.path()) };
            on_node(NODE, &format!("echo precious >{file}; sync {file}"));
            (name, pv, file, mode)
        })
        .collect();

    on_disks.iter().for_each(|(_, at, _)| disk::fail_and_unmount(NODE, at));
    bay.loops[0].detach();
    for (name, pv, ..) in &volumes {
        await_gone(&pv.url());
        assert!(get(&scene.claim_url(name)).is_null());
    }

    on_disks.iter().for_each(|(_, at, disk)| disk.mount(NODE, at));
    bay.loops[0].attach("--find");
    bay.link_all();
    for (name, pv, file, mode) in volumes {
        scene.adopt(NODE, &pv, &name, &pv.uid());
        scene.add_claim(with(with(claim_on(NODE, &name, &name), mode), json!({"spec": {"volumeName": pv.name()}})));
        let adopted = scene.await_bound(&name);
        adopted.await_recorded();
        until("it has its data", || on_node(NODE, &format!("head -c 8 {file} || true")), |found| found == "precious");
        patch(&pv.url(), json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}}));
        delete(&scene.claim_url(&name));
        await_gone(&pv.url());
    }
}

#[test]
fn losing_more_than_max_nodes_at_once_or_in_turn_stops_all_deletion() {
    let scene = Scene::alone("brake");
    scene.clear_ledger();
    let (nodes, at) = (["node-1", "node-2"], scene.disk());
    let disks = nodes.map(|node| Disk::new(&scene, node, 32));
    nodes.iter().zip(&disks).for_each(|(node, disk)| disk.mount(node, &at));
    scene.storage(2, json!({"localPath": [at], "lostNodes": {"action": "Delete", "delay": "1h"}}));
    let pvs = nodes.map(|node| scene.volume_on(node, node));
    let set = |settings: Value| patch(&scene.storage_url(), json!({"spec": {"lostNodes": settings}}));
    let await_brake = |lost: u64| {
        scene.await_status("the brake is on", |status| {
            status["lostVolumes"] == lost && status["problems"][0].to_string().contains("2 nodes (node-1, node-2)")
        });
        await_leader_metric(&format!(r#"berth_controller_lost_brake{{storage="{}"}} 1"#, scene.name));
    };

    nodes.iter().for_each(|node| unmount(node, &at));
    await_brake(2);
    set(json!({"delay": "1s"}));
    nodes.iter().for_each(|node| await_event(&get(&scene.claim_url(node)), "VolumeLost", "maxNodes is 1"));

    disks[1].mount("node-2", &at);
    await_gone(&pvs[0].url());
    let later = scene.volume_on("node-2", "later");
    unmount("node-2", &at);
    await_brake(2);
    await_event(&get(&scene.claim_url("later")), "VolumeLost", "maxNodes is 1");
    assert!(get(&pvs[1].url())["metadata"]["annotations"]["storage.berth.dev/abandoned"].is_null());

    set(json!({"maxNodes": 2}));
    [&pvs[1], &later].into_iter().for_each(|pv| await_gone(&pv.url()));
}
