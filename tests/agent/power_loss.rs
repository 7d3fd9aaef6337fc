//! The node loses power at each of the agent's crash points: what was not flushed is lost.

use std::path::Path;

use berth_shared::{
    ids::PoolId,
    proto::{clean_request::Condition, *},
};
use support::{
    agent::{
        devices::DeviceFixture,
        lifecycle::{Lifecycle, run_lifecycle},
        node::TestNode,
        requests::{MIB, NODE_NAME, pool_config, pool_spec},
    },
    loop_device::on_loop_filesystem,
    runtime::block_on,
    wait::eventually,
};

/// The pool's disk and the agent's state folder, which are each a loop filesystem.
const MOUNTS: [(&str, &str); 2] = [("disk", "disk"), ("state", "../state")];

pub fn cut_power(node: &mut TestNode) {
    node.kill();
    MOUNTS.iter().for_each(|(_, at)| drop(node.sh(&on_loop_filesystem("xfs_io -x -c shutdown", at))));
    node.detach_images();
    for (disk, at) in MOUNTS {
        node.unmount(at);
        eventually("the disk is released", || node.sh(&format!("losetup --associated ../{disk}.img")).is_empty());
        node.mount(disk, at);
    }
    node.sh("rm -rf ../run");
}

pub fn equip(node: &mut TestNode, fs_type: &str) {
    node.kill();
    node.disk("disk", fs_type, if fs_type == "xfs" { 300 } else { 32 });
    node.sh("truncate -s 16M ../state.img; mkfs.ext4 -q ../state.img");
    node.mount("state", "../state");
}

/// Cuts the power at each crash point in turn, and in a last life after each call that succeeded.
fn cut_everywhere(node: &mut TestNode, reset: impl Fn(&TestNode), lifecycle: impl Fn(&mut Lifecycle) -> bool) {
    let begin = |node: &mut TestNode| {
        node.kill();
        node.sh("rm -rf ../state/* disk/*");
        reset(node);
        node.sh("sync -f disk ../state");
    };
    let crashes = |point: &usize| {
        begin(node);
        node.start_with_crash_point(*point);
        lifecycle(&mut Lifecycle::new(node, cut_power))
    };
    let points = (1..).take_while(crashes).count();
    println!("{points} losses of power");
    assert!(points > 20, "only {points} crash points: is this a release build?");
    begin(node);
    node.restart();
    lifecycle(&mut Lifecycle { fails_after_each_step: true, ..Lifecycle::new(node, cut_power) });
}

fn in_a_pool(layout: Layout, fs_type: &str) {
    let mut node = TestNode::start();
    equip(&mut node, fs_type);
    let config = pool_config(vec![PoolSpec { layout: layout.into(), ..pool_spec(&node.path("disk")) }], &[]);
    cut_everywhere(&mut node, |_| (), |lifecycle| run_lifecycle(lifecycle, &config));
}

#[test]
fn a_directory_on_ext4_survives_a_loss_of_power_at_any_point() {
    in_a_pool(Layout::Directory, "ext4");
}

#[test]
fn a_directory_on_xfs_survives_a_loss_of_power_at_any_point() {
    in_a_pool(Layout::Directory, "xfs");
}

#[test]
fn an_image_on_ext4_survives_a_loss_of_power_at_any_point() {
    in_a_pool(Layout::Image, "ext4");
}

#[test]
fn an_image_on_xfs_survives_a_loss_of_power_at_any_point() {
    in_a_pool(Layout::Image, "xfs");
}

#[test]
fn a_dedicated_disk_survives_a_loss_of_power_at_any_point() {
    in_a_pool(Layout::Dedicated, "ext4");
}

#[test]
fn a_devices_records_survive_a_loss_of_power_at_any_point() {
    let mut fixture = DeviceFixture::new(&[2]);
    equip(&mut fixture.node, "ext4");
    let (config, device) = (fixture.device_config(&[], &[]), &fixture.loops[0]);
    cut_everywhere(&mut fixture.node, |_| device.mark(), |lifecycle| run_lifecycle(lifecycle, &config));
    assert!(device.is_zeroed());
}

/// Imports what is at `path` on the disk, and wipes it. With no path, the disk itself is the volume.
fn import_and_wipe(lifecycle: &mut Lifecycle, path: &str) -> bool {
    let (top, id) = (lifecycle.node.path("disk"), "pvc-old");
    let layout = if path.is_empty() { Layout::Dedicated } else { Layout::Directory };
    let unnamed = pool_config(vec![PoolSpec { layout: layout.into(), ..pool_spec(&top) }], &[]);
    let pool = match path {
        "" => Pool {
            id: PoolId::for_import(&id.parse().unwrap()).to_string(),
            path: top.display().to_string(),
            ..Default::default()
        },
        _ => lifecycle.retry_step(&unnamed, |_, info| info.pools.into_iter().find(Pool::takes_volumes)),
    };
    let named = pool_config(unnamed.pools.clone(), &[&pool]);
    let import = ImportRequest {
        node: NODE_NAME.into(),
        pool_id: pool.id.clone(),
        volume_id: id.into(),
        pv_uid: "pv".into(),
        claim: Some(Claim { namespace: "db".into(), name: "data".into(), uid: "old".into() }),
        size_bytes: MIB,
        path: path.into(),
        ..Default::default()
    };
    lifecycle.retry_step(&named, |node, _| block_on(node.client().import(import.clone())).ok());
    let volume = lifecycle.retry_step(&named, |_, info| Some(info.volumes)).remove(0);
    assert_eq!((volume.state(), Path::new(&volume.path)), (VolumeState::Committed, &*top.join(path)));
    assert_eq!(lifecycle.node.sh(&format!("cat {}/deep/file", volume.path)), "precious");

    lifecycle.wipe(&named, &volume, Condition::PvUid("pv".into()));
    lifecycle.retry_step(&unnamed, |_, info| info.pools.into_iter().find(Pool::takes_volumes));
    assert_eq!(lifecycle.node.sh("find disk ../state -name 'pvc-*' -o -name deep -o -name old"), "");
    lifecycle.has_crashed()
}

#[test]
fn imports_survive_a_loss_of_power_at_any_point() {
    for path in ["old", ""] {
        let mut node = TestNode::start();
        equip(&mut node, "ext4");
        let fill =
            |node: &TestNode| _ = node.sh(&format!("mkdir -p disk/{path}/deep; echo precious >disk/{path}/deep/file"));
        cut_everywhere(&mut node, fill, |lifecycle| import_and_wipe(lifecycle, path));
    }
}
