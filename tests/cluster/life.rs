//! A volume's life, from the claim to the wipe.

use std::fs;

use serde_json::{Value, json};

use crate::{
    api::*,
    objects::{self, IMAGE, Pv, claim_on, with},
    scene::Scene,
    support::{eventually, from_harness, until},
};

fn await_phase(pv: &Pv, phase: &str) {
    until(&format!("the PV is {phase}"), || get(&pv.url()), |pv| pv["status"]["phase"] == phase);
}

#[test]
fn the_example_statefulset_keeps_its_data_across_restarts_and_loses_it_with_its_claims() {
    let scene = Scene::shared("life");
    scene.storage(3, json!({}));
    let example =
        fs::read_to_string(format!("{}/manifests/examples/statefulset.yaml", from_harness("BERTH_REPO"))).unwrap();
    let example = example
        .replace("busybox:1.37", IMAGE)
        .replace("storageClassName: fast", &format!("storageClassName: {}", scene.name));
    let sets = format!("/apis/apps/v1/namespaces/{}/statefulsets", scene.name);
    create(&sets, serde_saphyr::from_str(&example).unwrap());

    let pods = ["notes-0", "notes-1", "notes-2"];
    for pod in pods {
        scene.await_running(pod);
        assert_eq!(scene.exec(pod, "hostname >/data/note; id -u"), "1000");
        delete(&scene.url(&format!("pods/{pod}")));
    }
    for pod in pods {
        scene.await_running(pod);
        assert_eq!(scene.exec(pod, "cat /data/note"), pod);
    }
    let pvs = pods.map(|pod| scene.await_bound(&format!("data-{pod}")));
    let claim = get(&scene.claim_url("data-notes-0"));
    assert_eq!(pvs[0].name(), format!("pvc-{}", text(&claim["metadata"]["uid"])));
    await_event(&claim, "Provisioning", "100Mi");
    await_event(&claim, "ProvisioningSucceeded", &pvs[0].node());
    scene.await_status("it counts the volumes", |status| status["volumes"] == 3 && status["allocated"] == "300Mi");

    let info = inventory(&pvs[0].node());
    let volume = info["volumes"].as_array().unwrap().iter().find(|volume| volume["id"] == pvs[0].name()).unwrap();
    assert_eq!(volume["claim"]["name"], "data-notes-0");

    delete(&format!("{sets}/notes"));
    for (pod, pv) in pods.iter().zip(&pvs) {
        scene.reclaim(&format!("data-{pod}"), pv);
    }
    await_event(&pvs[0].0, "VolumeDelete", "wiped");
}

#[test]
fn a_volume_gets_the_exact_size_owner_and_mount_options_that_were_asked_for() {
    let scene = Scene::shared("exact");
    let volumes = json!({"permissions": "2750", "uid": 999, "gid": 998});
    scene.storage(3, json!({"volumes": volumes, "storageClass": {"mountOptions": ["noexec"]}}));
    scene.add_claim(objects::claim("data", &scene.name, "0.1Gi"));
    scene.add_pod(objects::pod("user", &["data"]));
    scene.await_running("user");
    assert_eq!(scene.exec("user", "stat -c '%a %u %g' /data"), "2750 999 998");
    assert!(scene.exec("user", "grep ' /data ' /proc/mounts").contains("noexec"));
    assert_eq!(scene.await_bound("data").0["spec"]["capacity"]["storage"], "107374183");
}

#[test]
fn retain_keeps_the_data_even_when_the_pv_is_deleted() {
    let scene = Scene::shared("retain");
    scene.storage(3, json!({"storageClass": {"reclaimPolicy": "Retain"}}));
    let [kept, dropped] = ["kept", "dropped"].map(|claim| scene.volume_on("node-1", claim));
    for (claim, pv) in [("kept", &kept), ("dropped", &dropped)] {
        delete(&scene.claim_url(claim));
        await_phase(pv, "Released");
    }
    delete(&kept.url());
    await_gone(&kept.url());
    scene.await_status("it reports the orphan", |status| status["orphans"] == 1 && status["volumes"] == 2);
    assert!(kept.is_intact() && dropped.is_intact());

    patch(&dropped.url(), json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}}));
    await_gone(&dropped.url());
    assert!(kept.is_intact() && dropped.is_wiped());
}

#[test]
fn a_claim_that_is_annotated_to_be_kept_is_never_wiped() {
    let scene = Scene::shared("keep");
    scene.storage(3, json!({}));
    let [kept, changed_mind] = ["kept", "changed-mind"].map(|claim| scene.volume_on("node-1", claim));
    let keep = |claim, value: Value| {
        patch(&scene.claim_url(claim), json!({"metadata": {"annotations": {"storage.berth.dev/keep": value}}}))
    };
    let is_recorded =
        |pv: &Pv| get(&pv.url())["metadata"]["annotations"]["storage.berth.dev/kept-by-claim"].is_string();

    keep("kept", json!("true"));
    delete(&scene.claim_url("kept"));
    await_phase(&kept, "Released");
    delete(&kept.url());
    await_gone(&kept.url());
    assert!(kept.is_intact());

    keep("changed-mind", json!("true"));
    eventually("the wish is recorded", || is_recorded(&changed_mind));
    keep("changed-mind", Value::Null);
    eventually("the wish is withdrawn", || !is_recorded(&changed_mind));
    scene.reclaim("changed-mind", &changed_mind);
}

#[test]
fn deleting_the_pv_before_the_claim_wipes_only_once_the_claim_goes() {
    let scene = Scene::shared("pv-first");
    scene.storage(3, json!({}));
    let pv = scene.volume_on("node-2", "data");
    delete(&pv.url());
    scene.cycle("node-2", "later");
    assert!(pv.is_intact());
    scene.reclaim("data", &pv);
}

#[test]
fn a_pv_that_was_restored_from_a_backup_cannot_wipe_the_volume() {
    let scene = Scene::shared("restored");
    scene.storage(3, json!({"storageClass": {"reclaimPolicy": "Retain"}}));
    let pv = scene.volume_on("node-3", "data");
    delete(&scene.claim_url("data"));
    delete(&pv.url());
    await_gone(&pv.url());
    let changes = json!({"metadata": {"uid": null, "resourceVersion": null}, "spec": {"persistentVolumeReclaimPolicy": "Delete"}});
    await_event(&create(PVS, with(pv.0.clone(), changes)), "VolumeFailedDelete", "backup");
    assert!(pv.is_intact());
}

#[test]
fn claims_that_berth_cannot_or_should_not_serve_delay_no_other() {
    let scene = Scene::shared("unservable");
    scene.storage(3, json!({}));
    let foreign_class = format!("{}-foreign", scene.name);
    scene.own(CLASSES, json!({"metadata": {"name": foreign_class}, "provisioner": "other.example.com"}));
    let add = |name: &str, spec| scene.add_claim(with(claim_on("node-1", name, &scene.name), json!({"spec": spec})));
    let populator = json!({"dataSourceRef": {"apiGroup": "backup.example.com", "kind": "Backup", "name": "monday"}});
    let left_alone = [add("foreign", json!({"storageClassName": foreign_class})), add("populated", populator)];
    let refused = [
        (add("huge", json!({"resources": {"requests": {"storage": "1Ei"}}})), "1Ei is needed"),
        (add("shared", json!({"accessModes": ["ReadWriteMany"]})), "ReadWriteMany"),
        (add("block", json!({"volumeMode": "Block"})), "volumeMode"),
        (add("clone", json!({"dataSource": {"kind": "PersistentVolumeClaim", "name": "huge"}})), "dataSource"),
    ];
    scene.cycle("node-1", "fine");
    for (claim, words) in &refused {
        await_event(claim, "ProvisioningFailed", words);
    }
    for claim in &left_alone {
        assert_eq!(events(claim), []);
    }
    assert_eq!(scene.volumes_in("node-1", &scene.pool()), [""; 0]);
}

#[test]
fn a_burst_of_claims_gets_one_volume_each_and_leaves_nothing() {
    let scene = Scene::shared("burst");
    scene.storage(3, json!({}));
    let names: Vec<_> = (0..60).map(|n| format!("c{n}")).collect();
    for (n, name) in names.iter().enumerate() {
        scene.add_claim(claim_on("node-2", name, &scene.name));
        // Some go while Berth is still working on them.
        if n % 2 == 1 {
            delete(&scene.claim_url(name));
        }
    }
    let mut bound: Vec<_> = names.iter().step_by(2).map(|name| scene.await_bound(name).name()).collect();
    bound.sort();
    until("only the bound volumes exist", || scene.volumes_in("node-2", &scene.pool()), |found| *found == bound);
    delete(&scene.url("persistentvolumeclaims"));
    eventually("the PVs are gone", || list(PVS).iter().all(|pv| pv["spec"]["storageClassName"] != scene.name));
    assert_eq!(scene.volumes_in("node-2", &scene.pool()), [""; 0]);

    let metrics = page_of(&get(&format!("{BERTH_PODS}/{}", leader())), "/metrics");
    assert!(
        metrics.contains("berth_controller_leader 1") && metrics.contains(r#"operation="reclaim",result="success""#)
    );
}
