//! Takes the present Berth through what a release went through, and compares what it writes and answers.

use serde_json::{Value, json};
use support::{
    cluster::{
        api::{
            CLASSES, NODE_RECORDS, STORAGES, annotate, await_event, await_gone, create, delete, get, list, node_url,
            patch, text,
        },
        disk,
        golden_fixture::{CLAIMS, GoldenFixture, without_server_fields},
        nodes::{DEVICE_NODE, node_file, on_node},
        objects::{self, claim_on, merged},
        plugin::{expect, items, kubectl_berth},
        provisioners::{add_foreign_pv, install_provisioner, local_path_pv_fields},
        pv::Pv,
    },
    file_tree,
    wait::{eventually, until},
};

use super::{metrics, secrets};

/// Prose, and figures that differ between machines or runs. Only their types count.
const VARYING: [&str; 20] = [
    "message",
    "problem",
    "problems",
    "detail",
    "summary",
    "notes",
    "obstacles",
    "leader",
    "lastTransitionTime",
    "observedGeneration",
    "capacity",
    "usedBytes",
    "availableBytes",
    "token",
    "identity",
    "agents",
    "removedEntries",
    "secondsLeft",
    "wipedBytes",
    "totalBytes",
];

pub fn compare(golden: &mut GoldenFixture) {
    make_volumes(golden);
    let own = |kind| {
        Value::from_iter(list(kind).into_iter().filter(|object| golden.is_own(object)).map(without_server_fields))
    };
    golden.compare("volumes", || {
        Value::from_iter(CLAIMS.map(|claim| (claim, without_server_fields(golden.fixture.await_bound(claim).0))))
    });
    golden.compare("storages", || own(STORAGES));
    golden.compare("classes", || own(CLASSES));
    golden.release.file("cluster/node.txt", || golden.with_placeholders(&pack_node(golden)));
    secrets::compare(golden);

    let kept = lose_volumes(golden);
    golden.compare("kept-volume", || without_server_fields(get(&kept.url())));
    compare_node_records(golden);
    let orphan = create_problems(golden);
    compare_answers(golden);
    metrics::compare(golden);

    annotate(&kept.url(), "abandoned", Some(&kept.uid()));
    expect(&format!("purge {} --yes", orphan.name()), 0, "");
    patch(
        &format!("{STORAGES}/{}", golden.class("trouble")),
        json!({"spec": {"cleanup": {"method": "Auto", "script": null}}}),
    );
    delete(&golden.fixture.url("persistentvolumeclaims"));
    until("all are wiped", || golden.pvs(), Vec::is_empty);
    eventually("the orphan is wiped", || orphan.is_wiped());
}

fn add_storage(golden: &mut GoldenFixture, name: &str, spec: Value) {
    let on_node = json!({"nodeSelector": {"kubernetes.io/hostname": DEVICE_NODE}});
    let storage = golden.fixture.storage_object(&golden.class(name), on_node);
    let storage = create(STORAGES, merged(storage, json!({"spec": spec})));
    golden.define(&format!("STORAGE_{name}"), &text(&storage["metadata"]["uid"]));
}

fn define_placeholders(golden: &mut GoldenFixture, claim: &str) -> Pv {
    let pv = golden.fixture.await_bound(claim);
    pv.await_recorded();
    golden.define(&format!("CLAIM_{claim}"), &text(&pv.0["spec"]["claimRef"]["uid"]));
    golden.define(&format!("PV_{claim}"), &pv.uid());
    if claim != "device" {
        golden.define(&format!("POOL_{claim}"), &pv.annotation("pool-id"));
    }
    pv
}

fn in_group(claim: Value) -> Value {
    merged(claim, json!({"metadata": {"labels": {"storage.berth.dev/group": "replicas"}}}))
}

fn make_volumes(golden: &mut GoldenFixture) {
    let fixture = golden.fixture;
    let extra_fields = json!({
        "requireMount": false,
        "storageClass": {"mountOptions": ["noatime"]},
        "volumes": {"permissions": "0750", "uid": 999, "gid": 998, "quota": "Disabled"},
        "capacity": {"overcommitPercent": 200},
    });
    add_storage(golden, "directory", merged(disk::storage_spec("Directory", &golden.path("directory")), extra_fields));
    add_storage(
        golden,
        "image",
        merged(disk::storage_spec("Image", &golden.path("image")), json!({"requireMount": false})),
    );
    add_storage(golden, "dedicated", disk::storage_spec("Dedicated", &golden.path("dedicated")));
    let mut device = disk::storage_spec("Device", &golden.path("links/*"));
    device["cleanup"] = json!({"method": "Shred", "passes": 1});
    add_storage(golden, "device", device);
    let raw = |name| merged(claim_on(DEVICE_NODE, name, &golden.class(name)), json!({"spec": {"volumeMode": "Block"}}));
    fixture.add_claim(in_group(claim_on(DEVICE_NODE, "directory", &golden.class("directory"))));
    fixture.add_claim(raw("image"));
    fixture.add_claim(claim_on(DEVICE_NODE, "formatted", &golden.class("image")));
    fixture.add_claim(claim_on(DEVICE_NODE, "dedicated", &golden.class("dedicated")));
    fixture.add_claim(raw("device"));

    let (class, base) = (golden.class("imported"), golden.path("imported"));
    install_provisioner(
        fixture,
        "local-path",
        &[("name: local-path\n", &format!("name: {class}\n")), ("/opt/local-path-provisioner", &base)],
    );
    let foreign = add_foreign_pv(fixture, "imported", &class, local_path_pv_fields("local", &format!("{base}/old")));
    let import = format!("import local-path --config-map {}/local-path-config", fixture.name);
    golden.define("CLAIM_imported", &text(&foreign.0["spec"]["claimRef"]["uid"]));
    compare_answer(golden, "import", &import);
    expect(&format!("{import} --apply --yes"), 0, "complete");
    golden.define("STORAGE_imported", &text(&get(&format!("{STORAGES}/{class}"))["metadata"]["uid"]));
    until(
        "the class is Berth's",
        || get(&format!("{CLASSES}/{class}")),
        |class| class["metadata"]["ownerReferences"].is_array(),
    );

    for claim in CLAIMS {
        let pv = define_placeholders(golden, claim);
        match claim {
            "formatted" | "device" => {}
            "image" => {
                drop(on_node(DEVICE_NODE, &format!("printf image | dd of={} conv=fsync status=none", pv.path())))
            }
            _ => drop(on_node(DEVICE_NODE, &format!("printf {claim} >{}/precious", pv.path()))),
        }
    }
}

/// The pools and the device's record. They are copied first, since only the node sees its mounts.
fn pack_node(golden: &GoldenFixture) -> String {
    let (copy, disk) = (golden.path("copy"), golden.fixture.disk());
    let mut paths = Vec::from(["directory", "image", "dedicated", "imported"].map(|pool| format!("{disk}/{pool}")));
    paths.push(format!("/var/lib/berth/state/devices/{}", golden.fixture.await_bound("device").annotation("pool-id")));
    on_node(DEVICE_NODE, &format!("mkdir {copy}; cp --archive --parents {} {copy}", paths.join(" ")));
    file_tree::pack(&node_file(&copy), &Vec::from_iter(paths.iter().map(|path| &path[1..])))
}

/// Two nodes lose a disk with a volume, which Berth gives up. Returns one more, which is kept and so stays lost.
fn lose_volumes(golden: &mut GoldenFixture) -> Pv {
    let (nodes, at, class) = (["node-1", "node-2"], golden.path("lost"), golden.class("lost"));
    nodes.iter().for_each(|node| golden.mount(node, "lost"));
    let spec = json!({"localPath": [at], "lostNodes": {"action": "Delete", "delay": "1s", "maxNodes": 2}});
    create(STORAGES, golden.fixture.storage_object(&class, spec));
    nodes.iter().for_each(|node| drop(golden.fixture.add_claim(in_group(claim_on(node, node, &class)))));
    let keep = json!({"metadata": {"annotations": {"storage.berth.dev/keep": "true"}}});
    golden.fixture.add_claim(merged(claim_on("node-1", "kept", &class), keep));
    let [kept, given_up @ ..] = ["kept", "node-1", "node-2"].map(|claim| golden.fixture.await_bound(claim));
    given_up.iter().for_each(Pv::await_recorded);
    define_placeholders(golden, "kept");
    golden.compare("lost-storage", || without_server_fields(get(&format!("{STORAGES}/{class}"))));
    nodes.iter().for_each(|node| golden.unmount(node, &at));
    given_up.iter().for_each(|pv| await_gone(&pv.url()));
    kept
}

fn compare_node_records(golden: &mut GoldenFixture) {
    annotate(&node_url(DEVICE_NODE), "hold", Some("true"));
    until(
        "the hold is recorded",
        || get(NODE_RECORDS),
        |node_records| node_records["data"][format!("hold.{DEVICE_NODE}")].is_string(),
    );
    golden.define("NODE_UID", &text(&get(&node_url(DEVICE_NODE))["metadata"]["uid"]));
    golden.compare("berth-nodes", || {
        let mut node_records = without_server_fields(get(NODE_RECORDS));
        for value in node_records["data"].as_object_mut().unwrap().values_mut() {
            let form = text(value).replace(|c: char| c.is_ascii_digit(), "0");
            if form.starts_with("0000-00-00T00:00:00") && form.ends_with('Z') {
                *value = json!("${TIME}");
            }
        }
        node_records
    });
}

/// A volume that grows and is wiped, a wipe that fails, a claim that fits nowhere, and an orphan, which is returned.
fn create_problems(golden: &mut GoldenFixture) -> Pv {
    let (fixture, class) = (golden.fixture, golden.class("trouble"));
    golden.mount(DEVICE_NODE, "trouble");
    add_storage(golden, "trouble", json!({"localPath": [golden.path("trouble")]}));
    let claims = ["grown", "doomed", "orphan"];
    claims.iter().for_each(|claim| drop(fixture.add_claim(claim_on(DEVICE_NODE, claim, &class))));
    let [grown, _, orphan] = claims.map(|claim| define_placeholders(golden, claim).fill());
    fixture.resize("grown", "5Mi");
    fixture.await_size("grown", "5Mi");
    fixture.reclaim("grown", &grown);

    patch(&orphan.url(), json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}));
    [orphan.url(), fixture.claim_url("orphan")].iter().for_each(|url| delete(url));
    await_gone(&orphan.url());
    let url = format!("{STORAGES}/{class}");
    patch(&url, json!({"spec": {"cleanup": {"method": "Script", "script": "unknown"}}}));
    until("the change is seen", || get(&url), |storage| storage["status"]["observedGeneration"] == 2);
    delete(&fixture.claim_url("doomed"));
    let huge = fixture.add_claim(merged(claim_on(DEVICE_NODE, "huge", &class), objects::claim("huge", &class, "1Ti")));
    fixture.add_claim(objects::claim("small", &class, "1Mi"));
    await_event(&huge, "ProvisioningFailed", "");

    until("the wipe has failed", || items("wipes"), |wipes| wipes.iter().any(|wipe| wipe["phase"] == "Failed"));
    until("the orphan is counted", || get(&url), |storage| storage["status"]["orphans"] == 1);
    let is_measured = |row: &Value| row["claim"] == "directory" && row["usedBytes"].is_u64();
    until(
        "a volume is measured",
        || items(&format!("volumes -n {}", fixture.name)),
        |rows| rows.iter().any(is_measured),
    );
    orphan
}

fn compare_answers(golden: &GoldenFixture) {
    for command in ["status", "check-uninstall"] {
        compare_answer(golden, command, command);
    }
    for command in ["pools", "devices", "volumes", "orphans", "wipes"] {
        compare_answer(golden, command, &format!("{command} --node {DEVICE_NODE}"));
    }
    compare_answer(golden, "why", "why small");
    compare_answer(golden, "import-undo", "import local-path --undo");
}

/// Compares a command's exit code and JSON, as far as that is about this fixture.
pub fn compare_answer(golden: &GoldenFixture, name: &str, command: &str) {
    golden.compare(&format!("plugin/{name}"), || {
        let (code, output) = kubectl_berth(&format!("{command} -n {} -o json", golden.fixture.name));
        let first = serde_json::Deserializer::from_str(&output).into_iter::<Value>().next();
        let mut answer = first.and_then(Result::ok).unwrap_or_else(|| json!({"error": output}));
        for rows in answer.as_object_mut().unwrap().values_mut().filter_map(Value::as_array_mut) {
            rows.retain(|row| !row.is_object() || name == "why" || golden.is_own(row));
        }
        mask_varying(&mut answer);
        json!({"exitCode": code, "output": answer})
    });
}

/// Leaves only the types of what varies.
fn mask_varying(value: &mut Value) {
    fn type_of(value: &Value) -> Value {
        match value {
            Value::String(_) => json!("<string>"),
            Value::Number(_) => json!("<number>"),
            Value::Array(entries) => entries.iter().take(1).map(type_of).collect(),
            other => other.clone(),
        }
    }
    // It may or may not have been measured before its wipe began.
    if value["state"] == "Wiping" {
        value.get_mut("usedBytes").map(Value::take);
    }
    let has = |key: &str| value.get(key).is_some();
    let (is_condition, is_pool, has_lost_disks) =
        (has("type"), has("availableBytes"), value["lostVolumes"].as_u64() > Some(0));
    match value {
        Value::Array(entries) => entries.iter_mut().for_each(mask_varying),
        Value::Object(fields) => {
            for (key, field) in fields {
                let varies = match key.as_str() {
                    "reason" => !is_condition,
                    // Whether an agent still lists a lost disk's volumes is a matter of timing.
                    "orphans" | "allocated" | "volumes" if has_lost_disks => true,
                    // The size of the machine's own disk, and the kernel's name for a device.
                    "sizeBytes" | "name" => is_pool,
                    key => VARYING.contains(&key) && !field.is_object(),
                };
                if varies { *field = type_of(field) } else { mask_varying(field) }
            }
        }
        _ => {}
    }
}
