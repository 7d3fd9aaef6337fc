//! A wipe follows the settings and the requests that stand now, and not older ones.

use serde_json::{Value, json};

use crate::{
    api::*,
    bay::{Bay, NODE},
    objects::Pv,
    plugin,
    scene::Scene,
    support::{eventually, until},
};

#[track_caller]
fn await_copy(pv: &Pv, words: &str) {
    until("the PV has the settings", || Pv(get(&pv.url())).annotation("cleanup"), |copy| copy.contains(words));
}

#[test]
fn a_delay_that_is_set_later_outlives_its_storage_and_one_made_anew_does_not_shorten_it() {
    let scene = Scene::shared("delay-copy");
    scene.storage(3, json!({}));
    let [edited, damaged] = ["edited", "damaged"].map(|claim| scene.volume_on("node-1", claim));
    patch(&scene.storage_url(), json!({"spec": {"cleanup": {"delay": "24h"}}}));
    [&edited, &damaged].into_iter().for_each(|pv| await_copy(pv, "24h"));
    delete(&scene.storage_url());
    await_gone(&format!("{CLASSES}/{}", scene.name));
    annotate(&damaged.url(), "cleanup", Some("{garbled"));
    ["edited", "damaged"].into_iter().for_each(|claim| delete(&scene.claim_url(claim)));
    await_event(&edited.0, "VolumeDeleteDelayed", "1day");
    await_event(&damaged.0, "VolumeFailedDelete", "missing or damaged");
    assert!(edited.is_intact() && damaged.is_intact());

    scene.storage(3, json!({}));
    await_gone(&damaged.url());
    scene.cycle("node-1", "later");
    assert!(edited.is_intact());
    annotate(&edited.url(), "cleanup", Some("{}"));
    await_gone(&edited.url());
}

#[test]
fn a_method_that_is_raised_under_a_bound_device_protects_the_next_tenant_of_another_storage() {
    let scene = Scene::shared("method-copy");
    let bay = Bay::new(&scene, &[16]);
    bay.offer(json!({"cleanup": {"method": "Signatures"}}));
    let old = bay.tenant("old", "1Mi");
    assert!(old.annotation("device-identifiers").contains("\"loop\""));
    patch(&scene.storage_url(), json!({"spec": {"cleanup": {"method": "Auto"}}}));
    await_copy(&old, "Auto");
    delete(&scene.storage_url());
    bay.leave("old");
    await_gone(&old.url());
    assert!(bay.loops[0].is_zeroed());
}

#[test]
fn a_volume_whose_pv_lacks_an_annotation_is_no_orphan_and_a_purge_of_it_lapses() {
    let scene = Scene::shared("armed");
    scene.storage(3, json!({"storageClass": {"reclaimPolicy": "Retain"}}));
    let pv = scene.volume_on(NODE, "data");
    let (name, key) = (pv.name(), format!("purge.storage.berth.dev/{}", pv.name()));
    for annotation in [
        "storage.berth.dev/pool-id",
        "storage.berth.dev/layout",
        "storage.berth.dev/storage",
        "pv.kubernetes.io/provisioned-by",
    ] {
        annotate(&pv.url(), annotation, None);
        plugin::expect(&format!("purge {name} --yes"), 1, "is no orphan");
        assert!(
            plugin::berth("status -o wide").1.lines().any(|line| line.contains(&scene.name) || line.contains(&name))
        );
        annotate(&pv.url(), annotation, pv.0["metadata"]["annotations"][annotation].as_str());
    }

    let node = json!({"metadata": {"uid": NODE}});
    annotate(&node_url(NODE), &key, Some(&pv.uid()));
    await_event(&node, "VolumeFailedDelete", &format!("{name} is not purged, now or later"));
    delete(&scene.claim_url("data"));
    delete(&pv.url());
    await_event(&node, "VolumeOrphaned", &name);
    assert!(pv.is_intact());
    assert!(plugin::berth("status -o wide").1.lines().any(|line| line.contains(&name) && line.contains("has lapsed")));

    plugin::expect(&format!("purge {name} --yes"), 0, "has begun");
    eventually("it is wiped", || pv.is_wiped());
    assert_eq!(get(&node_url(NODE))["metadata"]["annotations"][&key], Value::Null);
    assert!(!get(LEDGER).to_string().contains(&name));
}

#[test]
fn a_purge_that_times_out_is_withdrawn_and_one_that_stands_is_shown() {
    let scene = Scene::alone("purge-timeout");
    scene.storage(3, json!({"storageClass": {"reclaimPolicy": "Retain"}}));
    let pv = scene.volume_on(NODE, "data");
    let key = format!("purge.storage.berth.dev/{}", pv.name());
    delete(&scene.claim_url("data"));
    delete(&pv.url());
    await_gone(&pv.url());
    scene.finally(|| install_berth(&[]));
    install_berth(&["controller.replicas=0"]);
    plugin::expect(&format!("purge {} --yes --timeout 3s", pv.name()), 1, "the purge was withdrawn");
    assert_eq!(get(&node_url(NODE))["metadata"]["annotations"][&key], Value::Null);

    annotate(&node_url(NODE), &key, Some(&pv.uid()));
    plugin::expect("status -o wide", 3, "its purge is asked for");
    assert!(pv.is_intact());
    install_berth(&[]);
    eventually("it is wiped", || pv.is_wiped());
    annotate(&node_url(NODE), &key, None);
}
