//! The runbooks' steps for a disk that has images on it.

use serde_json::{Value, json};

use crate::{
    api::*,
    bay::NODE,
    disk::{self, Disk, unmount},
    objects::{self, Pv, claim_on, with},
    plugin,
    scene::Scene,
    support::until,
};

fn run_pod(scene: &Scene) {
    scene.add_pod(objects::pod("user", &["data"]));
    scene.await_running("user");
}

fn end_pod(scene: &Scene) {
    delete(&scene.url("pods/user"));
    await_gone(&scene.url("pods/user"));
}

/// An image with data, which a running pod uses.
fn image<'a>(scene: &'a Scene) -> (Disk<'a>, Pv) {
    let disk = Disk::new(scene, "images", 64);
    disk.mount(NODE, &scene.disk());
    scene.storage(
        1,
        with(disk::spec("Image", &scene.disk()), json!({"nodeSelector": {"kubernetes.io/hostname": NODE}})),
    );
    scene.add_claim(claim_on(NODE, "data", &scene.name));
    let pv = scene.await_bound("data");
    run_pod(scene);
    scene.exec("user", "echo precious >/data/file");
    (disk, pv)
}

/// The disk's own loop device goes away only when its filesystem is really released.
fn await_released(disk: &Disk, pv: &Pv) {
    let left = format!("losetup --associated {}; ls /run/berth/volumes | grep {} || true", disk.file, pv.name());
    until("nothing holds the disk", || on_node(NODE, &left), String::is_empty);
}

#[test]
fn after_a_drain_the_disk_unmounts_and_afterwards_its_pods_start() {
    let scene = Scene::alone("drained");
    let (disk, pv) = image(&scene);
    // The image then holds a mount of the last agent's container, and none of the host.
    delete(&format!("{BERTH_PODS}/{}", text(&agent_pod(NODE)["metadata"]["name"])));
    await_berth();
    let set_unschedulable = |value: Value| patch(&node_url(NODE), json!({"spec": {"unschedulable": value}}));
    scene.finally(move || set_unschedulable(Value::Null));
    set_unschedulable(json!(true));
    end_pod(&scene);
    unmount(NODE, &scene.disk());
    await_released(&disk, &pv);

    disk.mount(NODE, &scene.disk());
    set_unschedulable(Value::Null);
    run_pod(&scene);
    assert_eq!(scene.exec("user", "cat /data/file"), "precious");
}

#[test]
fn a_cordoned_disk_serves_its_pods_unmounts_without_them_and_leaves_nothing_when_forgotten() {
    let scene = Scene::shared("cordoned-images");
    let ((disk, pv), at) = (image(&scene), scene.disk());
    let uncordon = format!("uncordon {NODE} {}", pv.annotation("pool-id"));
    scene.finally(move || drop(plugin::berth(&uncordon)));
    plugin::expect(&format!("cordon {NODE} {at}"), 0, &format!("until the pods end: {}", pv.name()));
    end_pod(&scene);
    assert!(!plugin::expect(&format!("cordon {NODE} {at}"), 0, "no new volumes").contains("busy"));
    run_pod(&scene);
    assert_eq!(scene.exec("user", "cat /data/file"), "precious");

    end_pod(&scene);
    unmount(NODE, &at);
    await_event(&get(&scene.claim_url("data")), "VolumeLost", "is lost");
    plugin::expect(&format!("forget {NODE} {at} --yes"), 0, "given up");
    await_released(&disk, &pv);
}

#[test]
fn an_image_that_is_given_up_on_a_working_disk_loses_its_loop_device() {
    let scene = Scene::shared("given-up-image");
    let (disk, pv) = image(&scene);
    annotate(&pv.url(), "abandoned", Some(&pv.uid()));
    await_gone(&pv.url());
    unmount(NODE, &scene.disk());
    await_released(&disk, &pv);
}
