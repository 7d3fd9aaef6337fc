//! How soon a released device is in use again. This prints its figure and judges none: `make bench`.

use std::{thread::sleep, time::Duration};

use serde_json::json;

use crate::{
    api::*,
    bay::{Bay, node_file},
    objects::claim,
    scene::Scene,
    support::{median, seconds},
};

/// Asks more often than a test would, for a minute at most.
fn watch_closely(mut holds: impl FnMut() -> bool) {
    assert!((0..12_000).any(|_| {
        sleep(Duration::from_millis(5));
        holds()
    }));
}

#[test]
#[ignore = "a benchmark"]
fn claiming_a_released_device() {
    let scene = Scene::alone("reuse");
    let bay = Bay::new(&scene, &[256]);
    bay.offer(json!({"storageClass": {"volumeBindingMode": "Immediate"}}));
    scene.add_claim(claim("c0", &scene.name, "1Mi"));
    let round = |n: usize| {
        let (old, next) = (scene.await_bound(&format!("c{n}")), format!("c{}", n + 1));
        await_event(&scene.add_claim(claim(&next, &scene.name, "1Mi")), "ProvisioningFailed", "full");
        let folder = node_file(&format!("/var/lib/berth/state/devices/{}/{}", old.annotation("pool-id"), old.name()));
        delete(&scene.claim_url(&format!("c{n}")));
        watch_closely(|| !folder.exists());
        seconds(|| watch_closely(|| get(&scene.claim_url(&next))["status"]["phase"] == "Bound"))
    };
    println!(
        "\nFrom the end of a wipe until a waiting claim is Bound to the device: {:.2} s",
        median((0..5).map(round))
    );
}

#[test]
#[ignore = "a benchmark"]
fn handing_over() {
    let scene = Scene::alone("handover");
    scene.finally(await_berth);
    scene.storage(3, json!({}));
    let rounds: Vec<_> = (0..3).map(|round| crate::control_plane::hand_over(&scene, round)).collect();
    let [stopped, dead] = [0, 1].map(|way| median(rounds.iter().map(|round| round[way])));
    println!(
        "\nUntil another leader has bound a claim: {stopped:.2} s after a clean stop, {dead:.1} s after a sudden death"
    );
}
