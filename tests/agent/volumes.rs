//! Prepare, Commit and the records.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use berth_shared::proto::{clean_request::Condition, watch_response::Update, *};
use support::{
    agent::{
        inventory::{is_intact, volume_folder, without_usage},
        node::{TestNode, await_phase},
        requests::{MIB, adopt_request, pool_spec, prepare_request},
    },
    runtime::block_on,
    wait::until,
};
use tonic::Code;

#[test]
fn a_volume_has_its_path_only_once_it_is_committed() {
    let node = TestNode::start();
    let pool = node.offer(&node.tmpfs("disk", 16));
    let permissions = Some(Permissions { mode: 0o2750, uid: 999, gid: 998 });
    let volume = node.prepare(PrepareRequest { permissions, ..prepare_request(&pool, "a", MIB) }).unwrap();
    assert!(!Path::new(&volume.path).exists());

    node.commit(&volume, "pv").unwrap();
    let data = fs::metadata(&volume.path).unwrap();
    assert_eq!((data.mode() & 0o7777, data.uid(), data.gid()), (0o2750, 999, 998));
    assert_eq!(fs::metadata(volume_folder(&volume)).unwrap().mode() & 0o7777, 0o700);
}

#[test]
fn repeating_a_call_returns_the_same_volume_also_after_a_restart() {
    let mut node = TestNode::start();
    let pool = node.offer(&node.tmpfs("disk", 16));
    let volume = node.volume(&pool, "a");
    node.restart();
    assert_eq!(node.volumes(), std::slice::from_ref(&volume));
    assert_eq!(node.prepare(prepare_request(&pool, "a", MIB)).unwrap(), volume);
    assert_eq!(node.commit(&volume, &volume.pv_uid).unwrap(), volume);
    assert_eq!(node.prepare(prepare_request(&pool, "a", 2 * MIB)).unwrap_err().code(), Code::AlreadyExists);
    assert_eq!(node.info().pools[0].allocated_bytes, MIB);
    assert!(is_intact(&volume));
}

#[test]
fn only_the_recorded_owner_can_wipe_a_volume() {
    let node = TestNode::start();
    let pool = node.offer(&node.tmpfs("disk", 16));
    let volume = node.volume(&pool, "a");
    assert_eq!(node.commit(&volume, "other").unwrap_err().code(), Code::Aborted);
    for (condition, code) in [
        (Some(Condition::PvUid("other".into())), Code::Aborted),
        (Some(Condition::OnlyIfUncommitted(true)), Code::Aborted),
        (Some(Condition::OnlyIfUncommitted(false)), Code::InvalidArgument),
        (Some(Condition::PvUid(String::new())), Code::InvalidArgument),
        (None, Code::InvalidArgument),
    ] {
        assert_eq!(node.clean_if(&volume, condition).unwrap_err().code(), code);
    }
    assert!(is_intact(&volume));
    node.wipe(&volume);
    node.wipe(&volume);
}

#[test]
fn an_adoption_swaps_the_owner_only_if_it_is_the_expected_one() {
    let node = TestNode::start();
    let volume = node.volume(&node.offer(&node.tmpfs("disk", 16)), "a");
    let adopt = |previous, new| block_on(node.client().commit(adopt_request(&volume, previous, new))).map(|_| ());
    assert_eq!(adopt("stale", "second").unwrap_err().code(), Code::Aborted);
    adopt("pv-a", "second").and_then(|()| adopt("pv-a", "second")).unwrap();
    assert_eq!(adopt("pv-a", "third").unwrap_err().code(), Code::Aborted);
    assert_eq!(node.clean(&volume).unwrap_err().code(), Code::Aborted);
    assert!(is_intact(&volume) && node.volumes()[0].claim.as_ref().unwrap().name == "adopter");
}

#[test]
fn a_volume_that_was_rolled_back_cannot_be_committed() {
    let node = TestNode::start();
    let volume = node.prepare(prepare_request(&node.offer(&node.tmpfs("disk", 16)), "a", MIB)).unwrap();
    await_phase(&mut node.clean_if(&volume, Some(Condition::OnlyIfUncommitted(true))).unwrap(), CleanPhase::Done);
    assert_eq!(node.commit(&volume, "pv").unwrap_err().code(), Code::NotFound);
    assert!(!volume_folder(&volume).exists());
}

#[test]
fn what_a_crash_left_between_two_steps_is_finished_at_the_next_start() {
    let mut node = TestNode::start();
    let pool = node.offer(&node.tmpfs("disk", 16));
    let [unpublished, _, _] = ["a", "b", "c"].map(|claim| node.volume(&pool, claim));
    node.kill();
    node.sh("cd disk/volumes
        mv pvc-a/data pvc-a/staged
        mv pvc-b/record.json pvc-b/wiping.json
        mv pvc-c/record.json pvc-c/wiping.json; rm -r pvc-c/data
        mkdir -p pvc-d/staged pvc-e; echo '{' >pvc-d/.berth-new.record.json");
    node.restart();
    until("only one volume is left", || node.sh("ls disk/volumes"), |names| names == "pvc-a");
    until("it alone is listed", || node.volumes(), |volumes| volumes == std::slice::from_ref(&unpublished));
    assert!(is_intact(&unpublished));
}

#[test]
fn a_bad_record_freezes_that_volume_alone_until_it_is_mended() {
    let mut node = TestNode::start();
    let pool = node.offer(&node.tmpfs("disk", 16));
    let [newer, torn, missing, healthy, device] = ["a", "b", "c", "d", "e"].map(|claim| node.volume(&pool, claim));
    node.sh("cd disk/volumes
        sed -i 's/\"version\": 1/\"version\": 3/' pvc-a/record.json
        truncate -s 20 pvc-b/record.json
        sed -i 's/Directory/Device/' pvc-e/record.json
        mv pvc-c/record.json ../saved");
    node.restart();
    for volume in [&newer, &torn, &missing, &device] {
        assert_eq!(node.clean(volume).unwrap_err().code(), Code::DataLoss);
        assert_eq!(node.clean_if(volume, Some(Condition::OnlyIfUncommitted(true))).unwrap_err().code(), Code::DataLoss);
        assert!(is_intact(volume));
    }
    let frozen = node.volumes().remove(0);
    assert_eq!((frozen.state(), frozen.size_bytes), (VolumeState::Frozen, MIB));
    assert!(frozen.problem.contains("version 3"), "{frozen:?}");
    node.wipe(&healthy);

    node.sh("mv disk/saved disk/volumes/pvc-c/record.json");
    until("it thaws", || node.volumes(), |volumes| volumes.contains(&missing));
}

#[test]
fn a_watch_sends_a_snapshot_and_then_single_changes() {
    let node = TestNode::start();
    let pool = node.configure(["disk", "other"].map(|name| pool_spec(&node.tmpfs(name, 16))).into(), &[]).remove(0);
    let old = node.volume(&pool, "a");
    let mut watch = block_on(node.client().watch(WatchRequest {})).unwrap().into_inner();
    let mut next = || block_on(watch.message()).unwrap().unwrap().update.unwrap();
    assert!(matches!(next(), Update::Snapshot(info) if without_usage(info.volumes.clone()) == [old]));

    let new = node.prepare(prepare_request(&pool, "b", MIB)).unwrap();
    until(
        "the new volume is sent",
        &mut next,
        |update| matches!(update, Update::Change(c) if c.changed == [new.clone()] && c.pools.keys().eq(&[0])),
    );
}
