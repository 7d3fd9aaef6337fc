//! Taking over other provisioners' volumes. Their objects are shaped as their source makes them; they do not run.

use std::fs;

use serde_json::{Value, json};

use crate::{
    api::*,
    bay::{Bay, NODE},
    disk::Disk,
    objects::{self, Pv, claim, claim_on, with},
    plugin::{expect, items},
    scene::Scene,
    support::{eventually, from_harness, until},
};

const BY: &str = "pv.kubernetes.io/provisioned-by";

/// Applies a provisioner's configuration, with these changes to its text.
pub fn install(scene: &Scene, provisioner: &str, changes: &[(&str, &str)]) {
    let text =
        fs::read_to_string(format!("{}/tests/provisioners/{provisioner}.yaml", from_harness("BERTH_REPO"))).unwrap();
    let text = changes.iter().fold(text, |text, (from, to)| text.replace(from, to));
    let file = format!("{}/{}.yaml", from_harness("BERTH_CLUSTER"), scene.name);
    fs::write(&file, &text).unwrap();
    kubectl(&["apply", "-n", &scene.name, "-f", &file]);
    for class in
        serde_saphyr::from_multiple::<Value>(&text).unwrap().iter().filter(|object| object["kind"] == "StorageClass")
    {
        let name = crate::api::text(&class["metadata"]["name"]);
        scene.finally(move || {
            [STORAGES, CLASSES].iter().for_each(|kind| drop(send("DELETE", &format!("{kind}/{name}"), &Value::Null)))
        });
    }
    scene.finally_run(harness(&["run", "kubectl", "delete", "-n", &scene.name, "-f", &file]));
}

/// A claim that is bound to a PersistentVolume with these particulars.
pub fn foreign(scene: &Scene, name: &str, class: &str, particulars: Value) -> Pv {
    let mode = particulars["spec"]["volumeMode"].clone();
    let claim = scene.add_claim(with(claim(name, class, "4Mi"), json!({"spec": {"volumeMode": mode}})));
    let rule = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE]});
    let spec = json!({
        "storageClassName": class,
        "capacity": {"storage": "4Mi"},
        "accessModes": ["ReadWriteOnce"],
        "persistentVolumeReclaimPolicy": "Delete",
        "claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": scene.name, "name": name, "uid": claim["metadata"]["uid"]},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}},
    });
    let metadata = json!({"name": format!("pvc-{}", text(&claim["metadata"]["uid"]))});
    scene.own(PVS, with(json!({"metadata": metadata, "spec": spec}), particulars));
    scene.await_bound(name)
}

pub fn of_local_path(source: &str, path: &str) -> Value {
    on_node(NODE, &format!("install -d -m 777 {path}"));
    let annotations = json!({BY: "rancher.io/local-path", "local.path.provisioner/selected-node": NODE});
    let kind = (source == "hostPath").then_some("DirectoryOrCreate");
    json!({"metadata": {"annotations": annotations}, "spec": {source: {"path": path, "type": kind}}})
}

/// A pod that has written to each claim. The result tells whether that very container still reads it.
fn occupy<'a>(scene: &'a Scene, claims: &'a [&str]) -> impl Fn() -> bool {
    scene.add_pod(objects::pod("db", claims));
    let container = || scene.await_running("db")["status"]["containerStatuses"][0]["containerID"].take();
    let first = container();
    claims.iter().for_each(|claim| drop(scene.exec("db", &format!("echo {claim} >/{claim}/precious"))));
    move || {
        container() == first
            && claims.iter().all(|claim| {
                scene.exec("db", &format!("ls -A /{claim} | grep -v lost; cat /{claim}/precious"))
                    == format!("precious\n{claim}")
            })
    }
}

fn identity(pv: &Value) -> Value {
    let metadata = ["uid", "annotations", "finalizers", "ownerReferences"].map(|field| &pv["metadata"][field]);
    json!([pv["spec"], metadata])
}

/// Imports twice, undoes that, and imports again.
fn there_and_back(words: &str, pvs: &[&Pv], is_undisturbed: impl Fn() -> bool) {
    let are_as_before = || pvs.iter().for_each(|pv| assert_eq!(identity(&get(&pv.url())), identity(&pv.0)));
    let provisioner =
        || get(&format!("{CLASSES}/{}", text(&pvs[0].0["spec"]["storageClassName"])))["provisioner"].take();
    let old_provisioner = provisioner();
    expect(words, 0, "dry run");
    are_as_before();
    expect(&format!("{words} --apply --yes"), 0, "complete");
    expect(&format!("{words} --apply --yes"), 0, "Imported");
    assert!(pvs.iter().all(|pv| get(&pv.url())["metadata"]["ownerReferences"].is_null()) && is_undisturbed());

    expect(&format!("{words} --undo --apply --yes"), 0, "undone");
    are_as_before();
    assert!(provisioner() == old_provisioner && is_undisturbed());
    expect(&format!("{words} --apply --yes"), 0, "complete");
    assert!(provisioner() == "local.berth.dev" && is_undisturbed());
}

fn leave(scene: &Scene, pvs: &[&Pv]) {
    delete(&scene.url("pods"));
    delete(&scene.url("persistentvolumeclaims"));
    pvs.iter().for_each(|pv| await_gone(&pv.url()));
}

#[test]
fn local_path_volumes_are_taken_over_in_place_and_only_inside_a_pool() {
    let scene = Scene::alone("local-path");
    let (class, base) = (&scene.name, format!("/opt/{}", scene.name));
    install(
        &scene,
        "local-path",
        &[("name: local-path\n", &format!("name: {class}\n")), ("/opt/local-path-provisioner", &base)],
    );
    let [host, local] = ["hostPath", "local"].map(|source| {
        foreign(&scene, &source.to_lowercase(), class, of_local_path(source, &format!("{base}/pvc-1_db_{source}")))
    });
    let outside = foreign(&scene, "outside", class, of_local_path("local", &format!("{base}-not/data")));
    let is_undisturbed = occupy(&scene, &["hostpath", "local", "outside"]);
    let words = format!("import local-path --config-map {}/local-path-config", scene.name);
    expect(&format!("{words} --apply --yes"), 1, "upgrade Berth with the Helm values");
    scene.finally(|| install_berth(&[]));
    install_berth(&["agent.hostRoots={/var/lib/berth/pools,/mnt,/opt}"]);
    there_and_back(&words, &[&host, &local], is_undisturbed);

    scene.await_status("they are counted", |status| status["volumes"] == 2 && status["allocated"] == "8Mi");
    until(
        "they are measured",
        || items(&format!("volumes -n {class}")),
        |rows| rows.len() == 2 && rows.iter().all(|row| row["usedBytes"].as_u64() > Some(4096)),
    );
    patch(&scene.claim_url("local"), json!({"spec": {"resources": {"requests": {"storage": "6Mi"}}}}));
    until("it has grown", || get(&scene.claim_url("local")), |claim| claim["status"]["capacity"]["storage"] == "6Mi");
    patch(&scene.storage_url(), json!({"spec": {"capacity": {"reservePercent": 0}}}));
    scene.cycle(NODE, "new");
    leave(&scene, &[&host, &local]);
    assert_eq!(
        on_node(NODE, &format!("ls {base} {base}/volumes | xargs; cat {}/precious", outside.path())),
        format!("{base}: berth-node berth-pool.json volumes {base}/volumes:\noutside")
    );
}

#[test]
fn an_import_that_is_written_by_hand_reaches_nothing_outside_its_pool() {
    let scene = Scene::shared("stray-import");
    scene.storage(3, json!({}));
    let (own, pool) = (scene.volume_on(NODE, "own"), scene.pool());
    on_node(NODE, &format!("mkdir {pool}-not; ln -s {pool}-not {pool}/link"));
    let paths = [
        (format!("{pool}-not"), "not in the pool"),
        (format!("{pool}/link"), "no link"),
        (own.path(), "own folders"),
        (pool, "pool itself"),
    ];
    for (n, (path, why)) in paths.into_iter().enumerate() {
        let annotations = with(own.0["metadata"]["annotations"].clone(), json!({"storage.berth.dev/import": "Wanted"}));
        let particulars = json!({"metadata": {"annotations": annotations}, "spec": {"local": {"path": path}}});
        await_event(&foreign(&scene, &format!("c{n}"), "", particulars).0, "VolumeFailedImport", why);
    }
    assert!(own.is_intact() && scene.volumes_in(NODE, &scene.pool()) == [own.name()]);
}

#[test]
fn the_static_provisioners_disks_and_devices_are_taken_over_and_used_again() {
    let scene = Scene::alone("static");
    let (disks, raw) = (format!("{}-disks", scene.name), format!("{}-raw", scene.name));
    let bay = Bay::new(&scene, &[16, 16]);
    install(&scene, "static", &[("/mnt/static-raw", &scene.disk()), ("static-disks", &disks), ("static-raw", &raw)]);
    let node = get(&node_url(NODE))["metadata"].take();
    let shaped = |hash: &str, path: String, mode: &str| {
        let metadata = json!({
            "name": format!("local-pv-{hash}{}", &scene.name[7..]),
            "annotations": {BY: format!("local-volume-provisioner-{NODE}-{}", text(&node["uid"]))},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": NODE, "uid": node["uid"]}],
        });
        json!({"metadata": metadata, "spec": {"local": {"path": path}, "volumeMode": mode}})
    };
    let at = format!("/mnt/{disks}/ssd0");
    Disk::new(&scene, "ssd0", 32).mount(NODE, &at);
    let disk = foreign(&scene, "disk", &disks, shaped("a", at.clone(), "Filesystem"));
    let device = foreign(&scene, "device", &raw, shaped("b", format!("{}/0", scene.disk()), "Block"));
    let unclaimed =
        with(shaped("c", format!("{}/1", scene.disk()), "Block"), json!({"spec": {"storageClassName": raw}}));
    let unclaimed =
        Pv(create(PVS, with(json!({"spec": with(device.0["spec"].clone(), json!({"claimRef": null}))}), unclaimed)));
    bay.add_pod("device");
    let is_undisturbed = occupy(&scene, &["disk"]);
    scene.await_running("device");
    scene.exec("device", "echo tenant | dd of=/raw conv=fsync 2>/dev/null");

    let words = "import static";
    scene.add_pod(with(
        objects::pod("rival", &[]),
        json!({"metadata": {"labels": {"app": "local-volume-provisioner"}}}),
    ));
    expect(&format!("{words} --apply --yes"), 1, "stop the old provisioner");
    delete(&scene.url("pods/rival"));
    await_gone(&scene.url("pods/rival"));
    let by_hand = json!({"metadata": {"name": scene.name}, "spec": with(unclaimed.0["spec"].clone(), json!({"storageClassName": ""}))});
    let by_hand = Pv(create(PVS, by_hand));
    expect(&format!("{words} --apply --yes"), 1, "names a disk that Berth would offer");
    delete(&by_hand.url());
    await_gone(&by_hand.url());
    there_and_back(words, &[&disk, &device], || is_undisturbed() && bay.read("device").0 == "tenant");
    assert!(get(&unclaimed.url()).is_null());

    leave(&scene, &[&disk, &device]);
    assert!(bay.loops[0].is_zeroed());
    scene.add_claim(claim_on(NODE, "next", &disks));
    let next = scene.await_bound("next").fill();
    assert_eq!(on_node(NODE, &format!("ls {at} | xargs")), "berth-node berth-pool.json volumes");
    scene.reclaim("next", &next);
}

#[test]
fn arangodbs_volumes_outlive_their_owner_and_retain_keeps_them() {
    let scene = Scene::alone("arango");
    let version = json!({"name": "v1alpha", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}});
    let names = json!({"kind": "ArangoLocalStorage", "plural": "arangolocalstorages"});
    let spec = json!({"group": "storage.arangodb.com", "scope": "Cluster", "names": names, "versions": [version]});
    scene.own(
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        json!({"metadata": {"name": "arangolocalstorages.storage.arangodb.com"}, "spec": spec}),
    );
    let owners = "/apis/storage.arangodb.com/v1alpha/arangolocalstorages";
    eventually("the CRD is served", || {
        kubectl(&["api-resources", "--api-group=storage.arangodb.com"]).contains("ArangoLocalStorage")
    });
    install(&scene, "arango", &[("arango-ssd", &scene.name)]);
    let (owner, path) = (get(&format!("{owners}/graph-storage")), format!("{}/ke3tx9ldqy2m4p0a", scene.disk()));
    on_node(NODE, &format!("install -d -m 755 {path}"));
    let metadata = json!({
        "name": format!("graph-storage-87dede-{}", &scene.name[7..]),
        "labels": {"arango_deployment": "graph", "role": "dbserver"},
        "annotations": {BY: "storage.arangodb.com/localstorage", "storage.arangodb.com/node-name": NODE},
        "finalizers": ["kubernetes.io/pv-protection", "localstorage.arangodb.com/cleanup"],
        "ownerReferences": [{"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": "graph-storage", "uid": owner["metadata"]["uid"]}],
    });
    let pv = foreign(
        &scene,
        "data",
        &scene.name,
        json!({"metadata": metadata, "spec": {"local": {"path": path}, "persistentVolumeReclaimPolicy": "Retain"}}),
    );
    let is_undisturbed = occupy(&scene, &["data"]);
    expect("import arango", 0, "wipes released volumes even under Retain");
    there_and_back("import arango", &[&pv], is_undisturbed);

    delete(&format!("{owners}/graph-storage"));
    leave(&scene, &[]);
    until("it is released", || get(&pv.url()), |pv| pv["status"]["phase"] == "Released");
    expect(&format!("undelete {}", pv.name()), 0, "The claim is bound");
    let adopted = scene.await_bound("data");
    assert_eq!(on_node(NODE, &format!("cat {}/precious", adopted.path())), "data");
    patch(&adopted.url(), json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}}));
    leave(&scene, &[&adopted]);
    assert_eq!(on_node(NODE, &format!("ls {} | xargs", scene.disk())), "berth-node berth-pool.json volumes");
}
