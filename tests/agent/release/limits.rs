//! Directories with quotas. The harness would take a module named `quotas` for one that needs its guest.

use berth_shared::proto::*;
use support::{
    agent::{
        golden_node::{GoldenNode, pack, volume},
        inventory::is_intact,
        node::TestNode,
        requests::{MIB, pool_spec},
    },
    golden::releases,
};

fn record(mut node: TestNode, mode: QuotaMode) -> String {
    let pool = node.configure(vec![PoolSpec { quota: mode.into(), ..pool_spec(&node.path("disk")) }], &[]);
    assert!(node.volume(&pool[0], "limited").size_enforced);
    pack(&mut node)
}

fn with_btrfs() -> TestNode {
    let node = TestNode::start();
    node.disk("disk", "btrfs", 256);
    node.sh("btrfs quota enable disk; btrfs quota rescan -w disk");
    node
}

#[test]
fn a_quota_group_stops_a_writer_until_its_volume_grows() {
    for release in releases() {
        let (golden, mut node) =
            (GoldenNode::new(&release, "quota-group", || record(with_btrfs(), QuotaMode::Required)), with_btrfs());
        // A filesystem's first subvolume always has the same ID.
        node.sh("mkdir -p disk/volumes/pvc-limited; btrfs subvolume create disk/volumes/pvc-limited/data");
        drop(golden.restore(&mut node));
        golden.assert_understood(&node);
        let volume = volume(&node, "limited");
        let fits = |name| node.sh(&format!("fallocate -l 4M {}/{name} && echo yes || true", volume.path)) == "yes";
        assert!(!fits("first"));
        node.expand(&volume, 16 * MIB, false).unwrap();
        assert!(fits("second") && is_intact(&volume));
        golden.assert_rewritten_whole(&node, "record.json");
        node.wipe(&volume);
    }
}

/// Only recording needs a kernel with project quotas. The files are opened as on a disk that is mounted without them.
#[test]
fn a_volume_keeps_its_project_as_it_grows() {
    let with_xfs = || {
        let node = TestNode::start();
        node.sh("truncate -s 320M ../disk.img; mkfs.xfs -q ../disk.img; mkdir disk; mount -o loop,prjquota ../disk.img disk");
        node
    };
    for release in releases() {
        let (golden, mut node) =
            (GoldenNode::new(&release, "quota-project", || record(with_xfs(), QuotaMode::Auto)), TestNode::start());
        node.tmpfs("disk", 100);
        drop(golden.restore(&mut node));
        golden.assert_understood(&node);
        let volume = volume(&node, "limited");
        assert_eq!(node.expand(&volume, 16 * MIB, false).unwrap().volume.unwrap().size_bytes, 16 * MIB);
        assert!(is_intact(&volume));
        golden.assert_rewritten_whole(&node, "record.json");
        node.wipe(&volume);
    }
}
