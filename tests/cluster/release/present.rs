//! Takes the present Berth through what a release went through, and compares what it writes and answers.

use serde_json::{Value, json};

use super::{
    metrics, secrets,
    stage::{CLAIMS, Stage, written},
    tree,
};
use crate::{
    api::*,
    bay::{NODE, node_file},
    disk,
    imports::{foreign, install, of_local_path},
    objects::{self, Pv, claim_on, with},
    plugin::{berth, expect, items},
    support::{eventually, until},
};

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

pub fn compare(stage: &mut Stage) {
    make_volumes(stage);
    let own = |kind| Value::from_iter(list(kind).into_iter().filter(|object| stage.is_own(object)).map(written));
    stage.compare("volumes", || {
        Value::from_iter(CLAIMS.map(|claim| (claim, written(stage.scene.await_bound(claim).0))))
    });
    stage.compare("storages", || own(STORAGES));
    stage.compare("classes", || own(CLASSES));
    stage.release.file("cluster/node.txt", || stage.with_placeholders(&pack_node(stage)));
    secrets::compare(stage);

    let kept = lose_volumes(stage);
    stage.compare("kept-volume", || written(get(&kept.url())));
    compare_ledger(stage);
    let orphan = make_trouble(stage);
    compare_answers(stage);
    metrics::compare(stage);

    annotate(&kept.url(), "abandoned", Some(&kept.uid()));
    expect(&format!("purge {} --yes", orphan.name()), 0, "");
    patch(
        &format!("{STORAGES}/{}", stage.class("trouble")),
        json!({"spec": {"cleanup": {"method": "Auto", "script": null}}}),
    );
    delete(&stage.scene.url("persistentvolumeclaims"));
    until("all are wiped", || stage.pvs(), Vec::is_empty);
    eventually("the orphan is wiped", || orphan.is_wiped());
}

fn add_storage(stage: &mut Stage, name: &str, spec: Value) {
    let on_node = json!({"nodeSelector": {"kubernetes.io/hostname": NODE}});
    let storage = stage.scene.storage_object(&stage.class(name), on_node);
    let storage = create(STORAGES, with(storage, json!({"spec": spec})));
    stage.define(&format!("STORAGE_{name}"), &text(&storage["metadata"]["uid"]));
}

fn name_ids(stage: &mut Stage, claim: &str) -> Pv {
    let pv = stage.scene.await_bound(claim);
    pv.await_recorded();
    stage.define(&format!("CLAIM_{claim}"), &text(&pv.0["spec"]["claimRef"]["uid"]));
    stage.define(&format!("PV_{claim}"), &pv.uid());
    if claim != "device" {
        stage.define(&format!("POOL_{claim}"), &pv.annotation("pool-id"));
    }
    pv
}

fn in_group(claim: Value) -> Value {
    with(claim, json!({"metadata": {"labels": {"storage.berth.dev/group": "replicas"}}}))
}

fn make_volumes(stage: &mut Stage) {
    let scene = stage.scene;
    let particulars = json!({
        "requireMount": false,
        "storageClass": {"mountOptions": ["noatime"]},
        "volumes": {"permissions": "0750", "uid": 999, "gid": 998, "quota": "Disabled"},
        "capacity": {"overcommitPercent": 200},
    });
    add_storage(stage, "directory", with(disk::spec("Directory", &stage.path("directory")), particulars));
    add_storage(stage, "image", with(disk::spec("Image", &stage.path("image")), json!({"requireMount": false})));
    add_storage(stage, "dedicated", disk::spec("Dedicated", &stage.path("dedicated")));
    let mut device = disk::spec("Device", &stage.path("links/*"));
    device["cleanup"] = json!({"method": "Shred", "passes": 1});
    add_storage(stage, "device", device);
    let raw = |name| with(claim_on(NODE, name, &stage.class(name)), json!({"spec": {"volumeMode": "Block"}}));
    scene.add_claim(in_group(claim_on(NODE, "directory", &stage.class("directory"))));
    scene.add_claim(raw("image"));
    scene.add_claim(claim_on(NODE, "formatted", &stage.class("image")));
    scene.add_claim(claim_on(NODE, "dedicated", &stage.class("dedicated")));
    scene.add_claim(raw("device"));

    let (class, base) = (stage.class("imported"), stage.path("imported"));
    install(
        scene,
        "local-path",
        &[("name: local-path\n", &format!("name: {class}\n")), ("/opt/local-path-provisioner", &base)],
    );
    let foreign = foreign(scene, "imported", &class, of_local_path("local", &format!("{base}/old")));
    let import = format!("import local-path --config-map {}/local-path-config", scene.name);
    stage.define("CLAIM_imported", &text(&foreign.0["spec"]["claimRef"]["uid"]));
    compare_answer(stage, "import", &import);
    expect(&format!("{import} --apply --yes"), 0, "complete");
    stage.define("STORAGE_imported", &text(&get(&format!("{STORAGES}/{class}"))["metadata"]["uid"]));
    until(
        "the class is Berth's",
        || get(&format!("{CLASSES}/{class}")),
        |class| class["metadata"]["ownerReferences"].is_array(),
    );

    for claim in CLAIMS {
        let pv = name_ids(stage, claim);
        match claim {
            "formatted" | "device" => {}
            "image" => drop(on_node(NODE, &format!("printf image | dd of={} conv=fsync status=none", pv.path()))),
            _ => drop(on_node(NODE, &format!("printf {claim} >{}/precious", pv.path()))),
        }
    }
}

/// The pools and the device's record. They are copied first, since only the node sees its mounts.
fn pack_node(stage: &Stage) -> String {
    let (copy, disk) = (stage.path("copy"), stage.scene.disk());
    let mut paths = Vec::from(["directory", "image", "dedicated", "imported"].map(|pool| format!("{disk}/{pool}")));
    paths.push(format!("/var/lib/berth/state/devices/{}", stage.scene.await_bound("device").annotation("pool-id")));
    on_node(NODE, &format!("mkdir {copy}; cp --archive --parents {} {copy}", paths.join(" ")));
    tree::pack(&node_file(&copy), &Vec::from_iter(paths.iter().map(|path| &path[1..])))
}

/// Two nodes lose a disk with a volume, which Berth gives up. Returns one more, which is kept and so stays lost.
fn lose_volumes(stage: &mut Stage) -> Pv {
    let (nodes, at, class) = (["node-1", "node-2"], stage.path("lost"), stage.class("lost"));
    nodes.iter().for_each(|node| stage.mount(node, "lost"));
    let spec = json!({"localPath": [at], "lostNodes": {"action": "Delete", "delay": "1s", "maxNodes": 2}});
    create(STORAGES, stage.scene.storage_object(&class, spec));
    nodes.iter().for_each(|node| drop(stage.scene.add_claim(in_group(claim_on(node, node, &class)))));
    let keep = json!({"metadata": {"annotations": {"storage.berth.dev/keep": "true"}}});
    stage.scene.add_claim(with(claim_on("node-1", "kept", &class), keep));
    let [kept, given_up @ ..] = ["kept", "node-1", "node-2"].map(|claim| stage.scene.await_bound(claim));
    given_up.iter().for_each(Pv::await_recorded);
    name_ids(stage, "kept");
    stage.compare("lost-storage", || written(get(&format!("{STORAGES}/{class}"))));
    nodes.iter().for_each(|node| stage.unmount(node, &at));
    given_up.iter().for_each(|pv| await_gone(&pv.url()));
    kept
}

fn compare_ledger(stage: &mut Stage) {
    annotate(&node_url(NODE), "hold", Some("true"));
    until("the hold is recorded", || get(LEDGER), |ledger| ledger["data"][format!("hold.{NODE}")].is_string());
    stage.define("NODE_UID", &text(&get(&node_url(NODE))["metadata"]["uid"]));
    stage.compare("berth-nodes", || {
        let mut ledger = written(get(LEDGER));
        for value in ledger["data"].as_object_mut().unwrap().values_mut() {
            let form = text(value).replace(|c: char| c.is_ascii_digit(), "0");
            if form.starts_with("0000-00-00T00:00:00") && form.ends_with('Z') {
                *value = json!("${TIME}");
            }
        }
        ledger
    });
}

/// A volume that grows and is wiped, a wipe that fails, a claim that fits nowhere, and an orphan, which is returned.
fn make_trouble(stage: &mut Stage) -> Pv {
    let (scene, class) = (stage.scene, stage.class("trouble"));
    stage.mount(NODE, "trouble");
    add_storage(stage, "trouble", json!({"localPath": [stage.path("trouble")]}));
    let claims = ["grown", "doomed", "orphan"];
    claims.iter().for_each(|claim| drop(scene.add_claim(claim_on(NODE, claim, &class))));
    let [grown, _, orphan] = claims.map(|claim| name_ids(stage, claim).fill());
    scene.resize("grown", "5Mi");
    scene.await_size("grown", "5Mi");
    scene.reclaim("grown", &grown);

    patch(&orphan.url(), json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}));
    [orphan.url(), scene.claim_url("orphan")].iter().for_each(|url| delete(url));
    await_gone(&orphan.url());
    let url = format!("{STORAGES}/{class}");
    patch(&url, json!({"spec": {"cleanup": {"method": "Script", "script": "unknown"}}}));
    until("the change is seen", || get(&url), |storage| storage["status"]["observedGeneration"] == 2);
    delete(&scene.claim_url("doomed"));
    let huge = scene.add_claim(with(claim_on(NODE, "huge", &class), objects::claim("huge", &class, "1Ti")));
    scene.add_claim(objects::claim("small", &class, "1Mi"));
    await_event(&huge, "ProvisioningFailed", "");

    until("the wipe has failed", || items("wipes"), |wipes| wipes.iter().any(|wipe| wipe["phase"] == "Failed"));
    until("the orphan is counted", || get(&url), |storage| storage["status"]["orphans"] == 1);
    let is_measured = |row: &Value| row["claim"] == "directory" && row["usedBytes"].is_u64();
    until("a volume is measured", || items(&format!("volumes -n {}", scene.name)), |rows| rows.iter().any(is_measured));
    orphan
}

fn compare_answers(stage: &Stage) {
    for command in ["status", "check-uninstall"] {
        compare_answer(stage, command, command);
    }
    for command in ["pools", "devices", "volumes", "orphans", "wipes"] {
        compare_answer(stage, command, &format!("{command} --node {NODE}"));
    }
    compare_answer(stage, "why", "why small");
    compare_answer(stage, "import-undo", "import local-path --undo");
}

/// Compares a command's exit code and JSON, as far as that is about this scene.
pub fn compare_answer(stage: &Stage, name: &str, command: &str) {
    stage.compare(&format!("plugin/{name}"), || {
        let (code, output) = berth(&format!("{command} -n {} -o json", stage.scene.name));
        let first = serde_json::Deserializer::from_str(&output).into_iter::<Value>().next();
        let mut answer = first.and_then(Result::ok).unwrap_or_else(|| json!({"error": output}));
        for rows in answer.as_object_mut().unwrap().values_mut().filter_map(Value::as_array_mut) {
            rows.retain(|row| !row.is_object() || name == "why" || stage.is_own(row));
        }
        steady(&mut answer);
        json!({"exitCode": code, "output": answer})
    });
}

/// Leaves only the types of what varies.
fn steady(value: &mut Value) {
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
        Value::Array(entries) => entries.iter_mut().for_each(steady),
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
                if varies { *field = type_of(field) } else { steady(field) }
            }
        }
        _ => {}
    }
}
