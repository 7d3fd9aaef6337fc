//! `kubectl berth drain`, for a disk and for a node.

use serde_json::json;
use support::{
    cluster::{
        api::{BERTH_PODS, PVS, annotate, await_gone, delete, get, list, node_url, patch},
        disk::Disk,
        fixture::Fixture,
        moves::MOVES,
        nodes::{harness, kubectl, on_node},
        objects,
        plugin::{expect, items},
        provisioners::add_foreign_pv,
        pv::Pv,
        writer::Writer,
    },
    wait::{eventually, until},
};

#[test]
fn a_disks_volumes_go_to_another_disk_of_its_node() {
    let fixture = Fixture::exclusive("drain-disk");
    fixture.finally(|| delete(MOVES));
    fixture.finally(|| annotate(&node_url("node-1"), "cordon", None));
    let [old, new] = ["old", "new"].map(|disk| format!("{}-{disk}", fixture.disk()));
    Disk::new(&fixture, "old", 64).mount("node-1", &old);
    Disk::new(&fixture, "new", 32).mount("node-1", &new);
    let [first, second, other] = [format!("{old}/a"), format!("{old}/b"), format!("{new}/a")];
    fixture.storage(1, json!({"localPath": [first]}));
    let (_, writer) = super::writer_on_first_node(&fixture);
    patch(&fixture.storage_url(), json!({"spec": {"localPath": [second]}}));
    fixture.await_status("the change is seen", |status| status["observedGeneration"] == 2);
    let has_pool =
        |path: &str| items("pools --node node-1").iter().any(|pool| pool["path"] == path && pool["state"] == "Ready");
    eventually("the second pool is there", || has_pool(&second));
    fixture.volume_on("node-1", "neighbour");
    patch(&fixture.storage_url(), json!({"spec": {"localPath": [first, second, other]}}));
    eventually("the other disk is there", || has_pool(&other));

    // One pool stands for its whole disk.
    expect(&format!("drain node-1 {first} --yes --keep-source-for 0s"), 0, "can be removed");
    writer.await_writing_on("node-1");
    for moved in ["data", "neighbour"].map(|claim| fixture.await_bound(claim)) {
        assert!(moved.annotation("pool-path") == other && moved.is_intact());
    }
    until("the old disk is empty", || on_node("node-1", &format!("find {old} -name 'pvc-*'")), String::is_empty);
    expect(&format!("drain node-1 {old} --yes"), 0, "has no volumes, and can be removed");
    expect(&format!("move -n {} data --to node-1 --pool {second} --yes", fixture.name), 1, "cordoned");
}

#[test]
fn a_node_is_drained_before_or_after_its_pods_and_what_cannot_move_is_named() {
    let fixture = Fixture::exclusive("drain-node");
    fixture.finally(|| delete(MOVES));
    delete(MOVES);
    let node = fixture.add_node();
    // An earlier test may have lost a node of this name.
    for pv in
        list(PVS).into_iter().map(Pv).filter(|pv| pv.0["metadata"]["annotations"]["storage.berth.dev/node"] == node)
    {
        annotate(&pv.url(), "abandoned", Some(&pv.uid()));
        await_gone(&pv.url());
    }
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
    expect(&format!("{words} --hold --yes"), 3, "is held: cut it over");
    expect(&format!("{words} --cancel"), 0, "cancelled");
    assert!(list(MOVES).is_empty() && claims.iter().all(|claim| fixture.await_bound(claim).node() == node));
    expect(&format!("{words} --hold --yes"), 3, "cannot be removed yet");
    expect(&format!("{words} --cutover --yes"), 3, "cannot be removed yet");
    early.await_writing_on(&fixture.await_bound("early").node());
    late.await_writing_on(&fixture.await_bound("late").node());

    let rule = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
    let spec = json!({"local": {"path": "/mnt/other"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}}});
    add_foreign_pv(&fixture, "foreign", "", json!({"spec": spec}));
    expect(&format!("{words} --dry-run"), 3, "not Berth's");
    delete(&fixture.claim_url("foreign"));
    await_gone(&fixture.claim_url("foreign"));

    delete(&fixture.url("pods/bare"));
    await_gone(&fixture.url("pods/bare"));
    expect(&format!("{words} --yes"), 0, "can be removed");
    until("the node is empty", || on_node(&node, &format!("ls {}/volumes", fixture.pool())), String::is_empty);
    support::process::run(&mut harness(&["remove-node", &node]));
    delete(&format!("{BERTH_PODS}?fieldSelector=spec.nodeName={node}&gracePeriodSeconds=0"));
    fixture.provision_and_reclaim("node-1", "after");
    assert!(claims.iter().all(|claim| fixture.await_bound(claim).is_intact()));
}
