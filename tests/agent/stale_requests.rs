//! An old instruction about a device must not outlive its reason.

use berth_shared::proto::{clean_request::Condition, *};

use crate::{
    node::{MIB, NAME, reach, request},
    rack::{Rack, is_free, method},
    support::block_on,
};

fn token(device: &Pool) -> String {
    device.device.as_ref().unwrap().enrol_token.clone()
}

/// A device that is free after a wipe which has left a marker on it.
fn weakly_wiped() -> Rack {
    let rack = Rack::new(&[8]);
    rack.declare_with(method(CleanupMethod::Signatures));
    let volume = rack.occupy(0, "a");
    reach(&mut rack.clean_by(&volume, method(CleanupMethod::Signatures)).unwrap(), CleanPhase::Done);
    rack.await_free(0);
    assert_eq!(rack.loops[0].markers(), 1);
    rack
}

#[test]
fn what_a_weak_wipe_left_is_zeroed_before_a_stronger_class_offers_the_device() {
    let rack = weakly_wiped();
    rack.declare_with(method(CleanupMethod::Auto));
    rack.await_free(0);
    assert!(rack.loops[0].is_zeroed());
}

#[test]
fn a_device_that_was_written_to_after_its_weak_wipe_needs_an_enrolment() {
    let rack = weakly_wiped();
    rack.loops[0].mark();
    let device = rack.declare_with(method(CleanupMethod::Auto)).remove(0);
    assert!(device.state() == PoolState::LeftAlone && !token(&device).is_empty(), "{device:?}");
    assert_eq!(rack.loops[0].markers(), 3);
}

#[test]
fn a_purge_keeps_the_recorded_method_if_that_is_stronger() {
    let rack = Rack::new(&[8]);
    rack.declare(&[], &[]);
    let volume = rack.occupy(0, "a");
    let purge = CleanRequest {
        node: NAME.into(),
        pool_id: volume.pool_id,
        volume_id: volume.id,
        condition: Some(Condition::PvUid(volume.pv_uid)),
        cleanup: Some(method(CleanupMethod::Signatures)),
        keep_stronger_method: true,
    };
    reach(&mut block_on(rack.client().clean(purge)).unwrap().into_inner(), CleanPhase::Done);
    assert!(rack.loops[0].is_zeroed());
}

#[test]
fn an_enrolment_that_finds_its_device_in_use_lapses_for_good() {
    let mut rack = Rack::new(&[8]);
    rack.loops[0].mark();
    let given = token(&rack.declare(&[], &[])[0]);
    let user = rack.loops[0].sh("losetup --find --show --read-only $DEVICE");
    assert!(rack.declare(&[], &[&given])[0].problem.contains("in use"));
    rack.sh(&format!("losetup --detach {user}"));
    rack.node.restart();
    let released =
        crate::support::until("it is released", || rack.declare(&[], &[&given]).remove(0), |d| !token(d).is_empty());
    assert!(token(&released) != given && rack.loops[0].markers() == 3);

    rack.declare(&[], &[&given, &token(&released)]);
    rack.await_free(0);
    assert!(rack.loops[0].is_zeroed());
}

#[test]
fn a_record_is_dropped_only_when_another_node_surely_has_the_disk() {
    let rack = Rack::new(&[8]);
    rack.declare(&[], &[]);
    let orphan = rack.occupy(0, "a");
    let named_elsewhere = |same_disk| {
        let expected_devices = vec![ExpectedDevice { id: orphan.pool_id.clone(), same_disk, ..Default::default() }];
        rack.send(ConfigureRequest { expected_devices, ..rack.declaration(&[], &[]) })
    };
    assert_eq!(named_elsewhere(false).volumes.len(), 1);
    let dropped = named_elsewhere(true);
    assert!(dropped.volumes.is_empty() && !is_free(&dropped.devices[0]));
    assert!(rack.prepare(PrepareRequest { block: true, ..request(&dropped.devices[0], "b", MIB) }).is_err());
}
