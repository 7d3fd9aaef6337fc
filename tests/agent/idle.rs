//! Images that nothing uses must not keep their disk busy.

use std::fs;

use berth_shared::proto::*;
use support::{
    agent::{
        node::TestNode,
        requests::{pool_config, pool_spec},
    },
    loop_device::on_loop_filesystem,
    wait::{eventually, until},
};

/// A pool of images on a loop filesystem, with a volume that has data.
fn image_on(node: &TestNode, fs_type: &str) -> (ConfigureRequest, Volume) {
    let specs = vec![PoolSpec { layout: Layout::Image.into(), ..pool_spec(&node.disk("disk", fs_type, 320)) }];
    let pool = node.configure(specs.clone(), &[]).remove(0);
    let volume = node.sized_volume(&pool, "a", 8);
    node.sh(&format!("mkfs.ext4 -q {0}; mkdir pod; mount {0} pod; echo precious >pod/file; sync -f pod", volume.path));
    let named = pool_config(specs, &[&pool]);
    node.send(named.clone());
    (named, volume)
}

fn is_linked(volume: &Volume) -> bool {
    fs::read_link(&volume.path).is_ok()
}

fn assert_usable(node: &TestNode, volume: &Volume) {
    eventually("it has its link again", || is_linked(volume));
    assert_eq!(node.sh(&format!("mount {} pod; cat pod/file", volume.path)), "precious");
}

/// A loop device goes away only when its filesystem is really released.
fn await_released(node: &TestNode) {
    until("the filesystem is released", || node.sh("losetup --associated ../disk.img"), String::is_empty);
}

#[test]
fn an_idle_image_is_detached_once_nothing_uses_it_and_attached_again_when_it_is_wanted() {
    let node = TestNode::start();
    let (named, volume) = image_on(&node, "ext4");
    node.send(ConfigureRequest { idle_volumes: vec![volume.id.clone()], ..named.clone() });
    assert!(is_linked(&volume), "it is in use");
    node.unmount("pod");
    until("it is detached", || node.info().volumes, |volumes| volumes[0].unlinked);
    node.unmount("disk");
    await_released(&node);

    node.mount("disk", "disk");
    node.await_pool(PoolState::Ready);
    assert!(!is_linked(&volume));
    node.send(named);
    assert_usable(&node, &volume);
}

#[test]
fn an_idle_image_is_detached_although_its_record_or_its_pools_id_is_damaged() {
    for file in ["berth-pool.json", "volumes/pvc-a/record.json"] {
        let mut node = TestNode::start();
        let (named, volume) = image_on(&node, "ext4");
        node.unmount("pod");
        node.sh(&format!("echo junk >disk/{file}"));
        node.restart();
        node.send(named.clone());
        assert!(is_linked(&volume), "a pod can still start");
        node.send(ConfigureRequest { idle_volumes: vec![volume.id.clone()], ..named });
        eventually("it is detached", || !is_linked(&volume));
        node.unmount("disk");
        await_released(&node);
    }
}

#[test]
fn a_disk_that_was_unmounted_under_its_image_is_released_when_the_pod_ends() {
    let mut node = TestNode::start();
    let (named, volume) = image_on(&node, "ext4");
    // An image that an earlier agent's container attached keeps no mount of the host busy. Here the disk is moved out
    // of the agent's sight instead.
    node.kill();
    node.sh("mkdir ../away; mount --move disk ../away");
    node.restart();
    assert_eq!(node.send(named).pools[0].state(), PoolState::Missing);
    node.unmount("pod");
    node.unmount("../away");
    await_released(&node);
    assert!(!is_linked(&volume));
    node.mount("disk", "disk");
    assert_usable(&node, &volume);
}

#[test]
fn a_pool_of_images_recovers_from_an_io_error_by_a_remount() {
    for fs_type in ["xfs", "ext4"] {
        let node = TestNode::start();
        let (_, volume) = image_on(&node, fs_type);
        node.unmount("pod");
        node.sh(&on_loop_filesystem("xfs_io -x -c shutdown", "disk"));
        node.unmount("disk");
        await_released(&node);
        node.mount("disk", "disk");
        node.await_pool(PoolState::Ready);
        assert_usable(&node, &volume);
    }
}
