//! The ways to wipe a device: in the agent, by a script, and by a Job.

use std::{fs, process::Command};

use berth_shared::proto::*;
use serde_json::json;

use crate::{
    node::{Node, folder, reach},
    rack::{Rack, method},
    support::{attempt, block_on, eventually, http_get, run, until},
};

fn metrics(node: &Node) -> String {
    http_get(("127.0.0.1", node.port + 2), "/metrics")
}

fn script(name: &str) -> Cleanup {
    Cleanup { script: name.into(), stall_timeout_seconds: 2, ..method(CleanupMethod::Script) }
}

/// An agent with scripts, each given as shell text. Its scratch folder is their `$0`.
fn with_scripts(scripts: &[(&str, &str)]) -> Node {
    let mut node = Node::start();
    let commands = scripts.iter().map(|(name, text)| (name.to_string(), json!(["sh", "-ec", text, node.dir.path()])));
    let commands = serde_json::Value::from_iter(commands).to_string();
    node.environment.push(("BERTH_CLEANUP_SCRIPTS", commands));
    node.restart();
    node
}

#[test]
fn each_method_keeps_its_guarantee_and_leaves_the_device_free() {
    // Not a whole number of strides or of writes.
    let rack = Rack::new(&[70]);
    for (way, markers_left) in [
        (CleanupMethod::Auto, 0),
        (CleanupMethod::Shred, 0),
        (CleanupMethod::Discard, 0),
        (CleanupMethod::Signatures, 1),
    ] {
        rack.declare_with(method(way));
        let volume = rack.occupy(0, "a");
        rack.loops[0].sh("mkswap --quiet $DEVICE");
        reach(&mut rack.clean_by(&volume, method(way)).unwrap(), CleanPhase::Done);
        assert_eq!((rack.loops[0].markers(), rack.loops[0].is_zeroed()), (markers_left, markers_left == 0), "{way:?}");
        rack.await_free(0);
    }
    let metrics = metrics(&rack);
    assert!(
        metrics.contains(r#"berth_agent_wipes_total{mode="Block",runner="process",method="Shred",size="1Gi"} 1"#),
        "{metrics}"
    );
    assert!(metrics.contains(&format!("berth_agent_wiped_bytes_total {}\n", (6 * 70) << 20)), "{metrics}");
}

#[test]
fn a_device_that_cannot_offload_zeroing_is_written_and_one_that_cannot_discard_says_so() {
    let node = Node::start();
    // A loop device on ramfs can do neither.
    node.sh("mkdir ram; mount -t ramfs none ram");
    let mut rack = Rack::on(node, &[]);
    rack.loops.push(crate::loops::Loop::new(&rack.path("ram/disk"), 10));
    rack.link("0", &rack.loops[0].node);
    rack.declare(&[], &[]);
    let volume = rack.occupy(0, "a");
    let failure = reach(&mut rack.clean_by(&volume, method(CleanupMethod::Discard)).unwrap(), CleanPhase::Failed);
    assert!(failure.detail.contains("cannot discard"), "{failure:?}");
    reach(&mut rack.clean_by(&volume, method(CleanupMethod::Auto)).unwrap(), CleanPhase::Done);
    assert!(rack.loops[0].is_zeroed());
    // The agent's files go before the device that lies among them.
    rack.node.kill();
    rack.loops.clear();
}

#[test]
fn a_wipe_that_is_killed_resumes_from_its_checkpoint_once_the_controller_has_spoken() {
    let mut rack = Rack::new(&[256]);
    rack.declare(&[], &[]);
    let volume = rack.occupy(0, "a");
    let slow = Cleanup { passes: 100, ..method(CleanupMethod::Shred) };
    let mut wipe = rack.clean_by(&volume, slow.clone()).unwrap();
    let progress =
        until("it reports", || block_on(wipe.message()).unwrap().unwrap(), |progress| progress.wiped_bytes > 0);
    assert_eq!(progress.total_bytes, 101 * volume.size_bytes);
    let checkpoint = rack.dir.path().join(format!("state/devices/{}/{}/progress.json", volume.pool_id, volume.id));
    eventually("it has a checkpoint", || checkpoint.exists());
    rack.node.kill();

    // As if it had come to the last pass, which is the only way that this test can end soon.
    let mut saved: serde_json::Value = serde_json::from_slice(&fs::read(&checkpoint).unwrap()).unwrap();
    assert!(saved["wipedBytes"].as_u64().unwrap() > 0);
    saved["wipedBytes"] = json!(100 * volume.size_bytes);
    fs::write(&checkpoint, saved.to_string()).unwrap();
    rack.node.restart();
    until("it waits", || rack.info().volumes.remove(0).problem, |problem| problem.contains("has not yet said"));
    assert!(!rack.loops[0].is_zeroed());
    rack.declare(&[], &[]);
    rack.await_free(0);
    assert!(rack.loops[0].is_zeroed());
    until(
        "it has counted one pass",
        || metrics(&rack),
        |metrics| metrics.contains(&format!("wiped_bytes_total {}\n", volume.size_bytes)),
    );
}

#[test]
fn a_script_gets_its_target_a_clean_environment_and_a_low_priority() {
    let node = with_scripts(&[
        ("device", "env >$0/device; ionice >>$0/device; mkfs.ext4 -q -F $LOCAL_PV_BLKDEVICE"),
        ("files", "cat $LOCAL_PV_FILESYSTEM/precious >$0/files; env >>$0/files"),
    ]);
    let volume = node.volume(&node.offer(&node.tmpfs("disk", 16)), "precious-a");
    reach(&mut node.clean_by(&volume, script("files")).unwrap(), CleanPhase::Done);
    assert!(node.sh("cat ../files").starts_with("precious-a") && !folder(&volume).exists());

    let rack = Rack::on(node, &[16]);
    rack.declare_with(script("device"));
    reach(&mut rack.clean_by(&rack.occupy(0, "a"), script("device")).unwrap(), CleanPhase::Done);
    let seen = rack.sh("cat ../device");
    assert!(
        seen.contains(&format!("LOCAL_PV_BLKDEVICE={}\n", rack.loops[0].node)) && seen.ends_with("best-effort: prio 7"),
        "{seen}"
    );
    assert!(!seen.contains("BERTH") && !seen.contains("HOME"), "{seen}");
    rack.await_free(0);
}

#[test]
fn a_script_that_fails_hangs_or_floods_harms_nothing_and_is_reported() {
    let node = with_scripts(&[
        ("fails", "printf 'no \\033[2Jluck' >&2; exit 3"),
        ("hangs", "sleep 600 & echo $! >>$0/pids; trap '' TERM; while :; do sleep 0.2; done"),
        ("floods", "head -c 1G /dev/zero; printf 'the end'; exit 1"),
        ("escapes", "setsid sleep 600 & echo $! >>$0/escaped; sleep 0.5"),
    ]);
    let mut rack = Rack::on(node, &[16; 5]);
    rack.declare(&[], &[]);
    let reports = [
        ("fails", "(exit status: 3); its 11 bytes of output end with: no \\u{1b}[2Jluck"),
        ("hangs", "no progress for 2s"),
        ("floods", "1073741831 bytes"),
        ("escapes", "left a process running"),
        ("unknown", "agent.cleanupScripts"),
    ];
    let details = reports.iter().enumerate().map(|(n, (name, _))| {
        let volume = rack.occupy(n, name);
        let detail = reach(&mut rack.clean_by(&volume, script(name)).unwrap(), CleanPhase::Failed).detail;
        // From its next attempt on it only fails, so that no script outlives the test.
        rack.clean_by(&volume, script("unknown")).unwrap();
        detail
    });
    let details: Vec<_> = details.collect();
    rack.sh("kill $(cat ../escaped)");
    for ((_, words), detail) in reports.iter().zip(&details) {
        assert!(detail.contains(words), "{detail}");
    }
    assert!(details[2].ends_with("the end"), "{}", details[2]);
    until(
        "the hung script's children are dead",
        || rack.sh("ps -o stat= -p $(paste -sd, ../pids) | grep -v Z || true"),
        String::is_empty,
    );
    assert!(
        rack.loops.iter().all(|device| device.markers() == 3) && !rack.info().devices.iter().any(crate::rack::is_free)
    );
    assert!(
        metrics(&rack).contains(r#"berth_agent_wipe_failures_total{mode="Block",runner="process",method="Script""#)
    );
    assert!(rack.node.stop());
}

#[test]
fn a_silent_script_that_is_still_doing_io_has_not_stalled() {
    let busy = "for n in $(seq 12); do blkdiscard --zeroout --force $LOCAL_PV_BLKDEVICE 2>/dev/null; sleep 0.4; done";
    let rack = Rack::on(with_scripts(&[("busy", busy)]), &[16]);
    rack.declare_with(script("busy"));
    reach(&mut rack.clean_by(&rack.occupy(0, "a"), script("busy")).unwrap(), CleanPhase::Done);
    assert!(rack.loops[0].is_zeroed() && !metrics(&rack).contains("wipe_failures_total{"));
}

#[test]
fn a_job_wipes_only_what_the_agent_has_left_to_it_and_only_once() {
    let rack = Rack::new(&[16]);
    rack.declare(&[], &[]);
    let volume = rack.occupy(0, "a");
    let job = |pv_uid: &str| -> Command {
        let mut command = rack.command();
        command.args(["wipe", "--device", &volume.pool_id, "--volume", &volume.id, "--pv-uid", pv_uid]);
        command
    };
    assert!(attempt(&mut job(&volume.pv_uid)).unwrap_err().contains("has not left"));
    let mut wipe = rack.clean_by(&volume, Cleanup { by_job: true, ..method(CleanupMethod::Auto) }).unwrap();
    reach(&mut wipe, CleanPhase::Job);
    assert!(attempt(&mut job("other")).unwrap_err().contains("another PersistentVolume"));
    assert_eq!(rack.loops[0].markers(), 3);

    run(&mut job(&volume.pv_uid));
    reach(&mut wipe, CleanPhase::Done);
    assert!(rack.loops[0].is_zeroed());
    until("it is counted", || metrics(&rack), |metrics| metrics.contains(r#"runner="job""#));
    rack.occupy(0, "b");
    run(&mut job(&volume.pv_uid));
    assert_eq!(rack.loops[0].markers(), 3);
}
