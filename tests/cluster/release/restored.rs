//! Puts a release's objects and files into the cluster as it left them, and has the present Berth carry on.

use std::process::Command;

use serde_json::{Value, json};
use support::{
    cluster::{
        api::{BERTH_PODS, CLASSES, NODE_RECORDS, PVS, STORAGES, await_gone, create, delete, get, list, patch, text},
        berth::{await_berth, await_leader_metric},
        golden_fixture::{CLAIMS, DEVICE_MIB, GoldenFixture},
        nodes::{DEVICE_NODE, node_file, on_node},
        objects::{self, merged},
        plugin::kubectl_berth,
    },
    file_tree,
    process::run,
    wait::until,
};

use super::{present::compare_answer, secrets};

const CONTROLLER: &str = "/apis/apps/v1/namespaces/berth-system/deployments/berth-controller";
const RAW: [&str; 2] = ["image", "device"];

pub fn exercise(golden: &mut GoldenFixture) {
    let (put_back, replicas) = (secrets::save(), get(CONTROLLER)["spec"]["replicas"].take());
    let as_before = replicas.clone();
    golden.fixture.finally(move || while_berth_is_down(&as_before, put_back));
    let secrets = while_berth_is_down(&replicas, || {
        restore_volumes(golden);
        restore_node_records(golden);
        secrets::restore(golden)
    });

    let fixture = golden.fixture;
    let pvs = CLAIMS.map(|claim| fixture.await_bound(claim));
    fixture.add_pod(reader());
    fixture.await_running("reader");
    // A golden file holds no filesystem, so the kubelet has just made this one.
    fixture.exec("reader", "printf formatted >/formatted/precious");
    let read = || {
        CLAIMS.map(|claim| match claim {
            raw if RAW.contains(&raw) => fixture.exec("reader", &format!("head -c {} /{raw}", raw.len())),
            _ => fixture.exec("reader", &format!("cat /{claim}/precious")),
        })
    };
    assert_eq!(read(), CLAIMS);
    compare_answer(golden, "import-undo", "import local-path --undo");
    assert_node_records_count(golden);
    secrets::assert_adopted(&secrets);

    golden.resize_device(2 * DEVICE_MIB);
    for disk in ["dedicated", "imported"] {
        on_node(DEVICE_NODE, &format!("mount -o remount,size=32M {}", golden.path(disk)));
    }
    let sizes = CLAIMS.map(|claim| if claim == "dedicated" { 20 } else { 2 * DEVICE_MIB });
    CLAIMS.iter().zip(sizes).for_each(|(claim, mib)| drop(fixture.resize(claim, &format!("{mib}Mi"))));
    for (pv, mib) in pvs.iter().zip(sizes) {
        let size =
            || text(&get(&pv.url())["spec"]["capacity"]["storage"]).parse::<berth_shared::bytes::Bytes>().unwrap();
        until(&format!("{} has grown", pv.name()), size, |size| size.0 >= mib << 20);
    }
    assert_eq!(
        fixture.exec("reader", "blockdev --getsize64 /image; blockdev --getsize64 /device"),
        "16777216\n16777216"
    );
    assert_eq!(read(), CLAIMS);

    ["pods", "persistentvolumeclaims"].iter().for_each(|kind| delete(&fixture.url(kind)));
    pvs.iter().for_each(|pv| await_gone(&pv.url()));
    assert_eq!(on_node(DEVICE_NODE, &format!("find {} -type f ! -name berth-pool.json", fixture.disk())), "");
    assert_eq!(golden.device.sh("tr -d '\\0' <${DEVICE}p1"), "");
}

/// Stops the controllers for `work`. Then all of Berth starts anew, and so reads what is stored.
fn while_berth_is_down<T>(replicas: &Value, work: impl FnOnce() -> T) -> T {
    patch(CONTROLLER, json!({"spec": {"replicas": 0}}));
    let controllers = || list(&format!("{BERTH_PODS}?labelSelector=app.kubernetes.io/name=berth-controller")).len();
    until("the controllers are gone", controllers, |count| *count == 0);
    let result = work();
    delete(BERTH_PODS);
    patch(CONTROLLER, json!({"spec": {"replicas": replicas}}));
    await_berth();
    result
}

fn restore_volumes(golden: &mut GoldenFixture) {
    for storage in golden.stored("storages").as_array().unwrap() {
        let metadata = create(STORAGES, storage.clone())["metadata"].take();
        let name = text(&metadata["name"]).replace(&golden.class(""), "");
        golden.define(&format!("STORAGE_{name}"), &text(&metadata["uid"]));
    }
    golden.stored("classes").as_array().unwrap().iter().for_each(|class| drop(create(CLASSES, class.clone())));
    for name in CLAIMS {
        let spec = golden.stored("volumes")[name]["spec"].take();
        let claim = objects::claim(name, &text(&spec["storageClassName"]), "4Mi");
        let claim = golden.fixture.add_claim(merged(claim, json!({"spec": {"volumeMode": spec["volumeMode"]}})));
        golden.define(&format!("CLAIM_{name}"), &text(&claim["metadata"]["uid"]));
        golden.define(&format!("POOL_{name}"), &std::fs::read_to_string("/proc/sys/kernel/random/uuid").unwrap()[..36]);
        let pv = create(PVS, golden.stored("volumes")[name].take());
        golden.define(&format!("PV_{name}"), &text(&pv["metadata"]["uid"]));
    }

    // Only the node sees its mounts.
    let (files, copy) =
        (golden.release.file("cluster/node.txt", || unreachable!("it is recorded first")), golden.path("copy"));
    let files = golden.with_values(&files);
    file_tree::unpack(&node_file(&copy), &files);
    let paths = Vec::from_iter(file_tree::entries(&files).map(|(head, _)| head[0]));
    for top in paths.iter().filter(|path| path.rsplit_once('/').is_some_and(|(parent, _)| !paths.contains(&parent))) {
        on_node(DEVICE_NODE, &format!("cp --archive --no-target-directory {copy}/{top} /{top}"));
    }
    on_node(DEVICE_NODE, &format!("rm -r {copy}"));
    golden.device.sh("printf device | dd of=${DEVICE}p1 conv=fsync status=none");
}

fn restore_node_records(golden: &mut GoldenFixture) {
    golden.define("TIME", &run(Command::new("date").args(["--utc", "+%FT%T.%NZ"])));
    // As if the Node had been registered anew, so that only `berth-nodes` has the hold.
    golden.define("NODE_UID", "00000000-0000-4000-8000-000000000000");
    create(NODE_RECORDS.rsplit_once('/').unwrap().0, golden.stored("berth-nodes"));
    create(STORAGES, merged(golden.stored("lost-storage"), json!({"spec": {"lostNodes": {"maxNodes": 1}}})));
}

/// The two nodes that were acted on are one too many, and the third is held.
fn assert_node_records_count(golden: &GoldenFixture) {
    await_leader_metric(&format!(r#"berth_controller_lost_brake{{storage="{}"}} 1"#, golden.class("lost")));
    let output = kubectl_berth("status -o json").1;
    let status = serde_json::Deserializer::from_str(&output).into_iter::<Value>().next().unwrap().expect(&output);
    let is_hold = |check: &Value| check["check"] == "Hold" && text(&check["subject"]).ends_with(DEVICE_NODE);
    assert!(status["checks"].as_array().unwrap().iter().any(is_hold), "{output}");
}

/// A pod that has each volume at `/<claim>`.
fn reader() -> Value {
    let mut pod = objects::pod("reader", &CLAIMS);
    let container = &mut pod["spec"]["containers"][0];
    container["volumeMounts"].as_array_mut().unwrap().retain(|mount| RAW.iter().all(|raw| mount["name"] != *raw));
    container["volumeDevices"] =
        Value::from_iter(RAW.map(|name| json!({"name": name, "devicePath": format!("/{name}")})));
    pod
}
