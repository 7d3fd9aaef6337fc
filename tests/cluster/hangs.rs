//! A disk that hangs holds up only its own pool.

use serde_json::json;

use crate::{
    api::*,
    bay::{NODE, await_metric},
    disk::{Disk, freeze},
    objects::claim_on,
    plugin,
    scene::Scene,
    support::until,
};

#[test]
fn claims_go_to_the_healthy_disk_also_while_the_agent_is_being_replaced() {
    let scene = Scene::alone("hung");
    let [hung, well] = ["hung", "well"].map(|name| format!("{}/{name}", scene.disk()));
    Disk::new(&scene, "hung", 128).mount(NODE, &hung);
    Disk::new(&scene, "well", 48).mount(NODE, &well);
    scene.storage(1, json!({"localPath": [hung, well], "nodeSelector": {"kubernetes.io/hostname": NODE}}));
    let old = scene.volume_on(NODE, "old");
    assert_eq!(old.annotation("pool-path"), hung);
    scene.finally(await_berth);

    let frozen = freeze(NODE, &hung);
    delete(&scene.claim_url("old"));
    scene.add_claim(claim_on(NODE, "new", &scene.name));
    assert_eq!(scene.await_bound("new").annotation("pool-path"), well);
    scene.await_status("it shows", |status| status["problems"].to_string().contains("does not answer"));
    plugin::expect("status", 3, "does not answer");
    await_metric(&format!(
        r#"berth_agent_pool_hung{{storage="{}",path="{hung}",pool="{}",layout="Directory"}} 1"#,
        scene.name,
        old.annotation("pool-id")
    ));

    let agent = agent_pod(NODE);
    let agent_url = format!("{BERTH_PODS}/{}", text(&agent["metadata"]["name"]));
    delete(&agent_url);
    let logs = || kubectl(&["logs", "-n", "berth-system", &text(&agent["metadata"]["name"])]);
    until("the agent was told to stop", logs, |logs| logs.contains("stopping"));
    scene.cycle(NODE, "meanwhile");

    drop(frozen);
    await_gone(&agent_url);
    await_gone(&old.url());
    scene.await_status("it has recovered", |status| status["problems"] == json!([]));
}

#[test]
fn a_purge_that_was_withdrawn_while_its_disk_was_frozen_wipes_nothing_after_the_thaw() {
    let scene = Scene::alone("frozen-purge");
    let path = format!("{}/pool", scene.disk());
    Disk::new(&scene, "pool", 48).mount(NODE, &path);
    let on_node = json!({"kubernetes.io/hostname": NODE});
    scene
        .storage(1, json!({"localPath": [path], "nodeSelector": on_node, "storageClass": {"reclaimPolicy": "Retain"}}));
    let pv = scene.volume_on(NODE, "data");
    delete(&scene.claim_url("data"));
    delete(&pv.url());
    await_gone(&pv.url());

    let frozen = freeze(NODE, &path);
    plugin::expect(&format!("purge {} --yes --timeout 2s", pv.name()), 1, "the purge was withdrawn");
    drop(frozen);
    // This call comes after the purge's, in the same pool.
    scene.volume_on(NODE, "later");
    assert!(pv.is_intact());
}
