//! The agent dies at each of its crash points in turn, in the life of a volume of each layout.

use std::{fs, os::unix::fs::FileExt, path::Path};

use berth_shared::proto::{clean_request::Condition, *};

use crate::{
    loops::MARKER,
    node::{MIB, NAME, Node, adoption, request, spec},
    rack::{Rack, is_free},
    support::{block_on, until},
};

/// Repeats a step until it succeeds, as the controller would. A dead agent is started again, and `crashed` set.
fn insist<T>(node: &mut Node, crashed: &mut bool, mut step: impl FnMut(&Node) -> Option<T>) -> T {
    let once = || {
        if node.has_crashed() {
            *crashed = true;
            node.restart();
        }
        step(node)
    };
    let (mut once, mut result) = (once, None);
    until("the step succeeds", || once().map(|done| result = Some(done)), Option::is_some);
    result.unwrap()
}

fn inventory(node: &Node, declaration: &ConfigureRequest) -> Option<Info> {
    block_on(node.client().configure(declaration.clone())).ok()?;
    block_on(node.client().get_info(GetInfoRequest::default())).ok().map(|info| info.into_inner())
}

/// Returns whether the agent died on the way.
fn live(node: &mut Node, declaration: &ConfigureRequest) -> bool {
    let crashed = &mut false;
    let pool = insist(node, crashed, |node| {
        let Info { pools, devices, .. } = inventory(node, declaration)?;
        let token = devices.first().and_then(|pool| Some(pool.device.as_ref()?.enrol_token.clone()));
        inventory(node, &ConfigureRequest { enrol_tokens: token.into_iter().collect(), ..declaration.clone() })?;
        pools.into_iter().find(Pool::takes_volumes).or(devices.into_iter().find(is_free))
    });
    let is_raw = matches!(pool.layout(), Layout::Device | Layout::Image);
    let prepared = insist(node, crashed, |node| {
        inventory(node, declaration)?;
        node.prepare(PrepareRequest { block: is_raw, ..request(&pool, "a", MIB) }).ok()
    });
    let volume = insist(node, crashed, |node| node.commit(&prepared, "first").ok());
    let file = if is_raw { volume.path.clone() } else { format!("{}/file", volume.path) };
    let read = || {
        let mut start = vec![0; MARKER.len()];
        fs::File::open(&file).and_then(|file| file.read_exact_at(&mut start, 0)).is_ok() && start == MARKER.as_bytes()
    };
    assert!(!read(), "the last tenant's bytes are there");
    fs::write(&file, MARKER).and_then(|()| fs::File::open(&file)?.sync_all()).unwrap();

    let size = if pool.is_whole() { volume.size_bytes } else { 2 * MIB };
    insist(node, crashed, |node| node.expand(&volume, size, false).ok());
    insist(node, crashed, |node| block_on(node.client().commit(adoption(&volume, "first", "second"))).ok());
    let info = insist(node, crashed, |node| inventory(node, declaration));
    let found: Vec<_> =
        info.volumes.iter().map(|volume| (volume.state(), volume.size_bytes, &*volume.pv_uid)).collect();
    assert_eq!(found, [(VolumeState::Committed, size, "second")]);
    assert!(read(), "the data is lost");

    insist(node, crashed, |node| {
        inventory(node, declaration)?;
        let mut wipe = node.clean_if(&volume, Some(Condition::PvUid("second".into()))).ok()?;
        std::iter::from_fn(|| block_on(wipe.message()).ok()?).find(|progress| progress.phase() == CleanPhase::Done)
    });
    assert_eq!(insist(node, crashed, |node| inventory(node, declaration)).volumes, []);
    assert!(!Path::new(&volume.path).exists());
    assert_eq!(node.sh("find .. -name 'pvc-*'; losetup --list | grep -F \"$PWD\" || true"), "");
    *crashed || node.has_crashed()
}

/// `reset` makes the pool or device new again.
fn crash_everywhere(node: &mut Node, declaration: ConfigureRequest, reset: impl Fn(&Node)) {
    let declaration = ConfigureRequest { node: NAME.into(), ..declaration };
    let crashes = |point: &usize| {
        node.kill();
        node.sh("rm -rf ../state");
        reset(node);
        node.start_doomed(*point);
        live(node, &declaration)
    };
    let points = (1..).take_while(crashes).count();
    println!("{points} crash points");
    assert!(points > 20, "only {points} crash points: is this a release build?");
}

fn in_a_pool(layout: Layout) {
    let mut node = Node::start();
    let pools = vec![PoolSpec { layout: layout.into(), ..spec(&node.tmpfs("disk", 16)) }];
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
    let mut rack = Rack::new(&[2]);
    let path = rack.path("links/*").display().to_string();
    let devices = vec![DeviceSpec { storage: "raw".into(), path, cleanup: None }];
    let device = &rack.loops[0];
    crash_everywhere(&mut rack.node, ConfigureRequest { devices, ..Default::default() }, |_| device.mark());
    assert!(device.is_zeroed());
}
