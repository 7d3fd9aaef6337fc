//! `kubectl berth drain`, for a disk and for a node.

use serde_json::json;
use support::{
    cluster::{
        api::{BERTH_PODS, annotate, await_gone, delete, get, node_url},
        fixture::Fixture,
        moves::MOVES,
        nodes::{harness, kubectl, on_node},
        objects,
        plugin::expect,
        writer::Writer,
    },
    wait::until,
};

#[test]
fn a_disks_volumes_go_to_another_disk_of_its_node() {
    let fixture = Fixture::exclusive("drain-disk");
    fixture.finally(|| delete(MOVES));
    fixture.finally(|| annotate(&node_url("node-1"), "cordon", None));
    let pools = ["a", "b"].map(|pool| format!("{}/{pool}", fixture.disk()));
    fixture.storage_on_disks(&[32, 32], json!({"localPath": pools}));
    let (pv, writer) = super::writer_on_first_node(&fixture);
    let old = pv.annotation("pool-path");

    expect(&format!("drain node-1 {old} --yes --keep-source-for 0s"), 0, "can be removed");
    let moved = fixture.await_bound("data");
    fixture.await_running("db-0");
    writer.await_writing_on("node-1");
    assert!(moved.annotation("pool-path") != old && moved.is_intact());
    until("the old disk is empty", || fixture.volumes_in("node-1", &old), Vec::is_empty);
    expect(&format!("drain node-1 {old} --yes"), 0, "has no volumes, and can be removed");
    expect(&format!("move -n {} data --to node-1 --pool {old} --yes", fixture.name), 1, "cordoned");
}

#[test]
fn a_node_is_drained_before_or_after_its_pods_and_what_cannot_move_is_named() {
    let fixture = Fixture::exclusive("drain-node");
    fixture.finally(|| delete(MOVES));
    let node = fixture.add_node();
    fixture.storage(4, json!({}));
    let claims = ["early", "late", "idle", "bare"];
    claims.iter().for_each(|claim| drop(fixture.volume_on(&node, claim)));
    let early = Writer::start(&fixture, "early", &node, &["early"]);
    let late = Writer::start(&fixture, "late", &node, &["late"]);
    fixture.add_pod(objects::pod("bare", &["bare"]));
    fixture.await_running("bare");

    // After `kubectl drain`, a pod waits for a node that has its volume.
    kubectl(&["drain", &node, "--pod-selector=writer=late"]);
    until("it waits", || get(&late.pod_url()), |pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable");
    let words = format!("drain {node} --keep-source-for 0s");
    expect(&format!("{words} --dry-run"), 3, "nothing would create its pod bare");
    assert!(claims.iter().all(|claim| fixture.await_bound(claim).node() == node));
    expect(&format!("{words} --yes"), 3, "cannot be removed yet");
    early.await_writing_on(&fixture.await_bound("early").node());
    late.await_writing_on(&fixture.await_bound("late").node());

    delete(&fixture.url("pods/bare"));
    await_gone(&fixture.url("pods/bare"));
    expect(&format!("{words} --yes"), 0, "can be removed");
    until("the node is empty", || on_node(&node, &format!("ls {}/volumes", fixture.pool())), String::is_empty);
    support::process::run(&mut harness(&["remove-node", &node]));
    delete(&format!("{BERTH_PODS}?fieldSelector=spec.nodeName={node}&gracePeriodSeconds=0"));
    fixture.provision_and_reclaim("node-1", "after");
    assert!(claims.iter().all(|claim| fixture.await_bound(claim).is_intact()));
}
