//! The agent dies at each of its crash points in turn, in the life of a volume of each layout.

use berth_shared::proto::*;
use support::agent::{
    devices::DeviceFixture,
    lifecycle::{Lifecycle, run_lifecycle},
    node::TestNode,
    requests::{NODE_NAME, pool_spec},
};

/// `reset` makes the pool or device new again.
fn crash_everywhere(node: &mut TestNode, config: ConfigureRequest, reset: impl Fn(&TestNode)) {
    let config = ConfigureRequest { node: NODE_NAME.into(), ..config };
    let crashes = |point: &usize| {
        node.kill();
        node.sh("rm -rf ../state");
        reset(node);
        node.start_with_crash_point(*point);
        run_lifecycle(&mut Lifecycle::new(node, |_| ()), &config)
    };
    let points = (1..).take_while(crashes).count();
    println!("{points} crash points");
    assert!(points > 20, "only {points} crash points: is this a release build?");
}

fn in_a_pool(layout: Layout) {
    let mut node = TestNode::start();
    let pools = vec![PoolSpec { layout: layout.into(), ..pool_spec(&node.tmpfs("disk", 16)) }];
    crash_everywhere(&mut node, ConfigureRequest { pools, ..Default::default() }, |node| _ = node.sh("rm -rf disk/*"));
}

#[test]
fn a_directory_survives_a_crash_at_any_point() {
    in_a_pool(Layout::Directory);
}

#[test]
fn an_image_survives_a_crash_at_any_point() {
    in_a_pool(Layout::Image);
}

#[test]
fn a_dedicated_disk_survives_a_crash_at_any_point() {
    in_a_pool(Layout::Dedicated);
}

#[test]
fn an_enrolled_device_survives_a_crash_at_any_point() {
    let mut fixture = DeviceFixture::new(&[2]);
    let path = fixture.path("links/*").display().to_string();
    let devices = vec![DeviceSpec { storage: "raw".into(), path, cleanup: None }];
    let device = &fixture.loops[0];
    crash_everywhere(&mut fixture.node, ConfigureRequest { devices, ..Default::default() }, |_| device.mark());
    assert!(device.is_zeroed());
}
