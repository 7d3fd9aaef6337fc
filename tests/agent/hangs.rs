//! Disks that stop answering, and stopping the agent while it has work that must not be cut short.

use std::{fs, path::Path, process::Command, thread};

use berth_shared::proto::*;
use support::{
    agent::{
        inventory::is_intact,
        node::{TestNode, await_phase},
        requests::{MIB, pool_spec, prepare_request},
    },
    process::harness_variable,
    wait::{eventually, until},
};
use tonic::Code;

/// The pool that is to hang, and a healthy one.
fn two_pools(node: &TestNode) -> [Pool; 2] {
    let specs = vec![pool_spec(&node.disk("hung", "ext4", 128)), pool_spec(&node.tmpfs("well", 32))];
    node.configure(specs, &[]).try_into().unwrap()
}

#[test]
fn calls_to_a_frozen_disk_are_bounded_fail_and_do_nothing_after_the_thaw() {
    let node = TestNode::start();
    let [hung, well] = two_pools(&node);
    let volumes: Vec<_> = (0..60).map(|n| node.volume(&hung, &format!("v{n}"))).collect();
    let frozen = node.freeze("hung");
    thread::scope(|scope| {
        let calls: Vec<_> = volumes.iter().map(|volume| scope.spawn(|| node.clean(volume).map(drop))).collect();
        // A claim's volume in one pool does not wait for its volume in another.
        node.wipe(&node.volume(&well, "v0"));
        for call in calls {
            let refusal = call.join().unwrap().unwrap_err();
            assert!(refusal.message().contains("does not answer"), "{refusal}");
        }
    });
    assert_eq!(node.await_pool(PoolState::Hung).id, hung.id);
    assert!(node.threads() < 40, "{} threads", node.threads());
    assert!(node.metrics().lines().any(|line| line.starts_with("berth_agent_pool_hung{") && line.ends_with(" 1")));
    assert_eq!(node.prepare(prepare_request(&hung, "new", MIB)).unwrap_err().code(), Code::FailedPrecondition);

    let measured = node.sized_volume(&well, "measured", 8);
    node.sh("head -c 4M /dev/zero >well/volumes/pvc-measured/data/file");
    let used = || node.info().volumes.into_iter().find(|volume| volume.id == measured.id).unwrap().used_bytes;
    until("the healthy disk is measured", used, |used| *used >= Some(4 * MIB));

    drop(frozen);
    assert_eq!(node.await_pool(PoolState::Ready).volume_count, 60);
    node.wipe(&volumes[0]);
    assert!(volumes[1..].iter().all(is_intact), "a call that had failed was carried out later");
}

#[test]
fn a_device_that_hangs_under_its_filesystem_is_reported_with_no_call_and_recovers() {
    let node = TestNode::start();
    node.disk("under", "ext4", 64);
    node.sh(
        "truncate -s 32M under/disk.img; mkfs.ext4 -q under/disk.img; mkdir disk; mount -o loop under/disk.img disk",
    );
    let volume = node.volume(&node.offer(&node.path("disk")), "a");
    let frozen = node.freeze("under");
    // The loop device's one worker gets stuck on this write, and reads queue behind it.
    let mut tenant = Command::new("sync").arg(Path::new(&volume.path).join("precious")).spawn().unwrap();
    node.await_pool(PoolState::Hung);
    drop(frozen);
    assert!(tenant.wait().unwrap().success());
    node.await_pool(PoolState::Ready);
    node.wipe(&volume);
}

#[test]
fn an_agent_that_is_stuck_on_a_disk_serves_the_others_until_it_can_stop() {
    let mut node = TestNode::start();
    let [_, well] = two_pools(&node);
    let frozen = node.freeze("hung");
    node.await_pool(PoolState::Hung);
    node.ask_to_stop();
    ["a", "b", "c"].into_iter().for_each(|claim| node.wipe(&node.volume(&well, claim)));
    drop(frozen);
    assert!(node.await_exit());
}

#[test]
fn a_stop_waits_for_resize2fs_and_starts_no_other() {
    let mut node = TestNode::start();
    let (programs, real) = (node.path("bin").display().to_string(), node.sh("command -v resize2fs"));
    node.sh("mkdir bin; mkfifo bin/go");
    fs::write(
        node.path("bin/resize2fs"),
        format!("#!/bin/sh\ntouch {programs}/began\ncat {programs}/go\nexec {real} \"$@\""),
    )
    .unwrap();
    node.sh("chmod +x bin/resize2fs");
    node.environment.push(("PATH", format!("{programs}:{}", harness_variable("PATH"))));
    node.restart();
    let pool = node
        .configure(vec![PoolSpec { layout: Layout::Image.into(), ..pool_spec(&node.tmpfs("disk", 64)) }], &[])
        .remove(0);
    let [growing, other] = ["a", "b"].map(|claim| node.sized_volume(&pool, claim, 8));
    node.sh(&format!("mkfs.ext4 -q {}", growing.path));

    thread::scope(|scope| {
        let growth = scope.spawn(|| node.expand(&growing, 32 * MIB, true));
        eventually("resize2fs has begun", || node.path("bin/began").exists());
        node.ask_to_stop();
        let refusal = until("it refuses more", || node.expand(&other, 8 * MIB, true), Result::is_err);
        let wipe = node.clean(&other).map(|mut wipe| await_phase(&mut wipe, CleanPhase::Done));
        node.sh(": >bin/go");
        assert!(refusal.unwrap_err().message().contains("stopping") && wipe.is_ok());
        growth.join().unwrap().unwrap();
    });
    assert!(node.await_exit());
    node.sh(&format!("mkdir pod; mount {} pod; head -c 16M /dev/zero >pod/file", growing.path));
}
