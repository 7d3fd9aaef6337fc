//! However saving the PersistentVolume goes, a claim ends with one volume or with none.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::{
    api::*,
    objects::{claim_on, with},
    scene::Scene,
    support::{eventually, until},
};

const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";

/// Makes the API server refuse the scene's PersistentVolumes, unless they are labelled `by-hand`. Returns the URL of
/// the object whose deletion ends that.
pub fn refuse_pvs(scene: &Scene) -> String {
    let name = &scene.name;
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["persistentvolumes"]}]);
    let rule = format!(
        "!has(object.spec.storageClassName) || object.spec.storageClassName != '{name}' || \
         has(object.metadata.labels) && 'by-hand' in object.metadata.labels"
    );
    let spec = json!({"matchConstraints": {"resourceRules": rules}, "validations": [{"expression": rule, "message": "not today"}]});
    scene.own(&format!("{ADMISSION}/validatingadmissionpolicies"), json!({"metadata": {"name": name}, "spec": spec}));
    let bindings = format!("{ADMISSION}/validatingadmissionpolicybindings");
    scene.own(
        &bindings,
        json!({"metadata": {"name": name}, "spec": {"policyName": name, "validationActions": ["Deny"]}}),
    );
    await_admission(scene, "not today");
    format!("{bindings}/{name}")
}

fn any_pv(scene: &Scene, name: &str) -> Value {
    let spec = json!({
        "storageClassName": scene.name,
        "capacity": {"storage": "1"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": "/nowhere"},
    });
    json!({"metadata": {"name": name}, "spec": spec})
}

fn await_admission(scene: &Scene, words: &str) {
    let probe = || send("POST", &format!("{PVS}?dryRun=All&timeout=2s"), &any_pv(scene, "probe"));
    until("admission stands in the way", probe, |result| result.as_ref().is_err_and(|(_, why)| why.contains(words)))
        .unwrap_err();
}

fn pv_name(claim: &Value) -> String {
    format!("pvc-{}", text(&claim["metadata"]["uid"]))
}

#[test]
fn a_refused_save_is_retried_with_the_same_volume_or_rolled_back_with_its_claim() {
    let scene = Scene::shared("refused");
    scene.storage(3, json!({}));
    let refusal = refuse_pvs(&scene);
    let [patient, impatient] =
        ["patient", "impatient"].map(|name| scene.add_claim(claim_on("node-1", name, &scene.name)));
    for claim in [&patient, &impatient] {
        await_event(claim, "ProvisioningFailed", "not today");
    }
    assert_eq!(scene.volumes_in("node-1", &scene.pool()).len(), 2);
    assert_eq!(on_node("node-1", &format!("find {} -name data", scene.pool())), "");

    delete(&scene.claim_url("impatient"));
    until(
        "its volume is rolled back",
        || scene.volumes_in("node-1", &scene.pool()),
        |found| *found == [pv_name(&patient)],
    );
    delete(&refusal);
    let pv = scene.await_bound("patient").fill();
    assert_eq!(scene.volumes_in("node-1", &scene.pool()), [pv.name()]);
}

#[test]
fn a_pv_that_exists_already_counts_only_if_it_is_the_right_one() {
    let scene = Scene::shared("exists");
    scene.storage(3, json!({}));
    let model = scene.volume_on("node-2", "model");
    let refusal = refuse_pvs(&scene);
    let [landed, squatted] = ["landed", "squatted"].map(|name| scene.add_claim(claim_on("node-2", name, &scene.name)));
    for claim in [&landed, &squatted] {
        await_event(claim, "ProvisioningFailed", "not today");
    }

    // As if an earlier save had landed although its answer was lost.
    let by_hand = json!({"metadata": {"labels": {"by-hand": "true"}, "uid": null, "resourceVersion": null}});
    let uids = [&model.0["spec"]["claimRef"]["uid"], &landed["metadata"]["uid"]].map(text);
    let twin = serde_json::from_str(&model.0.to_string().replace(&uids[0], &uids[1])).unwrap();
    create(PVS, with(with(twin, by_hand.clone()), json!({"spec": {"claimRef": {"name": "landed"}}})));
    let squatter = scene.own(PVS, with(any_pv(&scene, &pv_name(&squatted)), by_hand));
    delete(&refusal);

    scene.reclaim("landed", &scene.await_bound("landed").fill());
    await_event(&squatted, "ProvisioningFailed", "is not this claim's");
    assert_eq!(get(&format!("{PVS}/{}", pv_name(&squatted)))["spec"], squatter["spec"]);
    delete(&scene.claim_url("squatted"));
    until("its volume is rolled back", || scene.volumes_in("node-2", &scene.pool()), |found| *found == [model.name()]);
}

#[test]
fn refusals_use_up_the_save_attempts_and_timeouts_do_not() {
    let scene = Scene::alone("attempts");
    scene.finally(|| install_berth(&[]));
    install_berth(&["controller.saveAttempts=2", "controller.apiTimeout=3s"]);
    scene.storage(3, json!({}));

    // A webhook that takes connections and never answers.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let webhook = json!({
        "name": "silent.example.com",
        "clientConfig": {"url": format!("https://{}", silent.local_addr().unwrap())},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["persistentvolumes"]}],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
    });
    let webhooks = format!("{ADMISSION}/validatingwebhookconfigurations");
    scene.own(&webhooks, json!({"metadata": {"name": scene.name}, "webhooks": [webhook]}));
    await_admission(&scene, "");
    let slow = scene.add_claim(claim_on("node-1", "slow", &scene.name));
    let record = format!("stat -c '%i %w %y' {}/volumes/{}/record.json", scene.pool(), pv_name(&slow));
    await_event(&slow, "ProvisioningFailed", "did not answer");
    let prepared = on_node("node-1", &record);
    let address = text(&get(&format!("{BERTH_PODS}/{}", leader()))["status"]["podIP"]);
    let failures = r#"_count{operation="provision",result="failure"} "#;
    eventually("three saves have timed out", || {
        let metrics = crate::support::http_get((&address, 8931), "/metrics");
        metrics
            .lines()
            .filter_map(|line| line.split_once(failures))
            .any(|(_, count)| count.parse::<u32>().unwrap() >= 3)
    });
    assert_eq!(on_node("node-1", &record), prepared);
    delete(&format!("{webhooks}/{}", scene.name));
    let pv = scene.await_bound("slow").fill();

    refuse_pvs(&scene);
    await_event(
        &scene.add_claim(claim_on("node-1", "refused", &scene.name)),
        "ProvisioningFailed",
        "rolled back after 2",
    );
    assert_eq!(scene.volumes_in("node-1", &scene.pool()), [pv.name()]);
}
