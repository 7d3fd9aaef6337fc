//! Copying images and devices.

use std::{fs::OpenOptions, os::unix::fs::MetadataExt, path::Path};

use berth_shared::proto::*;
use support::{
    agent::{
        devices::DeviceFixture,
        inventory::is_free,
        mover::{TestMove, start_peer},
        node::{TestNode, await_phase},
        requests::{MIB, cleanup_with, pool_spec, prepare_request},
    },
    wait::until,
};

fn image_pool(node: &TestNode, name: &str) -> PoolSpec {
    PoolSpec { layout: Layout::Image.into(), ..pool_spec(&node.disk(name, "ext4", 96)) }
}

fn checksum(node: &TestNode, path: &str, mib: u64) -> String {
    node.sh(&format!("dd if={path} bs=1M count={mib} iflag=direct status=none | md5sum"))
}

#[test]
fn a_mounted_image_arrives_whole_and_stays_preallocated() {
    let source = TestNode::start();
    let destination = start_peer(&source);
    let [from, to] = [&source, &destination].map(|node| node.configure(vec![image_pool(node, "disk")], &[]).remove(0));
    let the_move = TestMove::new(&source.sized_volume(&from, "a", 32), &to);
    let path = &the_move.volume.path;
    source.sh(&format!(
        "mkfs.ext4 -q {path}; mkdir pod; mount {path} pod; head -c 8M /dev/urandom >pod/old; sync -f pod"
    ));
    the_move.prepare(&source, &destination).unwrap();
    let first = the_move.pass(&source, &destination, Pass::Live);
    assert!((8 * MIB..16 * MIB).contains(&first.received_bytes), "zeroes are sent: {first:?}");

    the_move.seal(&source, false).unwrap();
    assert!(!Path::new(path).exists());
    until(
        "it names the user",
        || the_move.fill(&source, &destination, Pass::Last).unwrap(),
        |report| !report.in_use_by.is_empty(),
    );
    let sums = source.sh("cd pod; head -c 1M /dev/urandom >new; md5sum old new");
    source.unmount("pod");
    until(
        "it is complete",
        || the_move.fill(&source, &destination, Pass::Last).map(|_| the_move.copy(&destination).filling()).unwrap(),
        |state| *state == Filling::Complete,
    );
    let copy = the_move.cut_over(&source, &destination);
    assert_eq!(
        destination.sh(&format!("e2fsck -fn {0} >&2; mkdir pod; mount {0} pod; cd pod; md5sum old new", copy.path)),
        sums
    );
    assert!(destination.path("disk/volumes/pvc-a/data/image").metadata().unwrap().blocks() * 512 >= 32 * MIB);
    destination.unmount("pod");
    await_phase(&mut source.clean(&the_move.volume).unwrap(), CleanPhase::Done);
    assert_eq!(source.sh("ls disk/volumes; losetup --list | grep -F \"$PWD/disk\" || true"), "");
}

#[test]
fn an_image_changes_disks_on_its_node_and_its_link_follows() {
    let node = TestNode::start();
    let pools = node.configure(vec![image_pool(&node, "a"), image_pool(&node, "b")], &[]);
    let the_move = TestMove::new(&node.sized_volume(&pools[0], "a", 8), &pools[1]);
    let path = &the_move.volume.path;
    node.sh(&format!("dd if=/dev/urandom of={path} bs=1M count=8 conv=fsync status=none"));
    let expected = checksum(&node, path, 8);
    the_move.prepare(&node, &node).unwrap();
    assert_eq!(the_move.cut_over(&node, &node).path, *path);
    await_phase(&mut node.clean(&the_move.volume).unwrap(), CleanPhase::Done);
    assert_eq!(node.sh(&format!("ls {}/volumes", pools[0].path)), "");
    until("it has its link", || Path::new(path).exists(), |exists| *exists);
    assert_eq!(checksum(&node, path, 8), expected);
    assert!(
        node.sh(&format!("losetup --noheadings --output=BACK-FILE $(realpath {path})")).starts_with(&pools[1].path)
    );
}

#[test]
fn a_device_arrives_on_a_larger_one_whose_old_bytes_do_not_show_through() {
    let source = DeviceFixture::new(&[8]);
    let destination = DeviceFixture::on(start_peer(&source), &[12]);
    source.configure_devices(&[], &[]);
    let weak = cleanup_with(CleanupMethod::Signatures);
    destination.configure_cleanup(weak.clone());
    let last_tenant = destination.marked_volume(0, "last");
    await_phase(&mut destination.clean_with(&last_tenant, weak).unwrap(), CleanPhase::Done);
    assert!(destination.loops[0].markers() > 0);

    let prepared =
        source.prepare(PrepareRequest { block: true, ..prepare_request(&source.await_free(0), "a", MIB) }).unwrap();
    let the_move = TestMove::new(&source.commit(&prepared, "pv-a").unwrap(), &destination.await_free(0));
    source.loops[0].sh("dd if=/dev/urandom of=$DEVICE bs=1M count=2 conv=fsync status=none");
    the_move.prepare(&source, &destination).unwrap();
    the_move.pass(&source, &destination, Pass::Live);

    // A raw user's last writes can be in the page cache only.
    let user = OpenOptions::new().write(true).open(&the_move.volume.path).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&user, b"late", 7 * MIB).unwrap();
    drop(user);
    let copy = the_move.cut_over(&source, &destination);
    assert_eq!(checksum(&destination, &copy.path, 8), checksum(&source, &source.loops[0].node, 8));
    assert!(!Path::new(&the_move.volume.path).exists());
}

#[test]
fn a_partial_copy_on_a_device_is_wiped_before_the_device_is_offered() {
    let source = DeviceFixture::new(&[8]);
    let mut destination = DeviceFixture::on(start_peer(&source), &[8]);
    source.configure_devices(&[], &[]);
    destination.configure_devices(&[], &[]);
    let the_move = TestMove::new(&source.marked_volume(0, "a"), &destination.await_free(0));
    the_move.prepare(&source, &destination).unwrap();
    the_move.pass(&source, &destination, Pass::Live);
    assert_eq!(destination.loops[0].markers(), 3);

    destination.node.restart();
    assert!(!is_free(&destination.configure_devices(&[], &[])[0]));
    let rollback = Some(clean_request::Condition::OnlyIfUncommitted(true));
    assert!(destination.clean_if(&the_move.copy(&destination), rollback).is_err());
    the_move.wipe_copy(&destination);
    destination.await_free(0);
    assert!(destination.loops[0].is_zeroed());
}

#[test]
fn a_device_that_is_smaller_or_has_other_sectors_is_refused() {
    let source = DeviceFixture::new(&[8]);
    let destination = DeviceFixture::on(start_peer(&source), &[4, 8]);
    destination.loops[1].sh("losetup --sector-size 4096 $DEVICE");
    source.configure_devices(&[], &[]);
    destination.configure_devices(&[], &[]);
    let volume = source.marked_volume(0, "a");
    let refusal = |n| TestMove::new(&volume, &destination.await_free(n)).prepare(&source, &destination).unwrap_err();
    assert_eq!(refusal(0).code(), tonic::Code::ResourceExhausted);
    assert!(refusal(1).message().contains("sectors of 4096 bytes"), "{}", refusal(1));
    assert_eq!(destination.volumes(), []);
}
