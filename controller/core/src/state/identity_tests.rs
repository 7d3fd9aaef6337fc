use berth_api::Layout;
use berth_shared::{
    bytes::Bytes,
    proto::{self, PoolState},
};

use super::{
    ClusterState,
    identity::SameDisk,
    loss::{self, Loss},
    space, update,
};
use crate::{
    decide::{agent_config, node_records},
    objects::{ClaimRef, NodeRecords, Phase, PoolLocation, Pv},
};

const WWN: &str = "wwid:naa.5000c500a1b2c3d4";
const GCE: &str = "wwid:nvme.1ae0-6e766d655f63617264-6e766d655f63617264-00000001";

fn device(identity: &str, serial: &str) -> proto::Pool {
    let identifiers = [("serial".into(), serial.into())].into();
    let device = proto::Device { identity: identity.into(), identifiers, available_bytes: 9, ..Default::default() };
    proto::Pool { id: "dev-1".into(), state: PoolState::Ready.into(), device: Some(device), ..Default::default() }
}

fn missing() -> proto::Pool {
    proto::Pool { id: "dev-1".into(), state: PoolState::Missing.into(), ..Default::default() }
}

fn show(state: &mut ClusterState, node: &str, pool: proto::Pool) {
    let capabilities = vec![proto::DEVICE_IDENTIFIERS.into()];
    update::connected_inventory(state, node, proto::Info { devices: vec![pool], capabilities, ..Default::default() });
}

fn pv() -> Pv {
    let claim = ClaimRef { namespace: "db".into(), name: "c".into(), uid: "c".parse().unwrap() };
    Pv {
        layout: Some(Layout::Device),
        ..Pv::example(claim, PoolLocation { node: "a".into(), pool: "dev-1".parse().unwrap() })
    }
}

/// A PersistentVolume on node `a` names the ID of the device that node `b` shows.
fn state_with(on_a: Option<proto::Pool>, on_b: proto::Pool) -> ClusterState {
    let mut state = ClusterState::default();
    ["a", "b"].into_iter().for_each(|node| update::node(&mut state, node.into(), Some(Default::default())));
    on_a.into_iter().for_each(|pool| show(&mut state, "a", pool));
    show(&mut state, "b", on_b);
    update::pv(&mut state, pv().id, Some(pv()));
    state
}

/// What `b` is told, which must agree with whether its device is offered.
fn told(state: &ClusterState) -> SameDisk {
    let told = agent_config::decide(state, "b").expected_devices.pop();
    assert_eq!(space::available(state, "b", &state.agents["b"].pools[0]) == Bytes::ZERO, told.is_some());
    told.map_or(SameDisk::No, |told| if told.same_disk { SameDisk::Yes } else { SameDisk::Perhaps })
}

#[test]
fn a_record_is_dropped_only_for_a_disk_that_has_surely_moved_or_is_shared() {
    for (on_a, on_b, same) in [
        (Some(missing()), device("serial:1", "1"), SameDisk::Yes),
        (Some(device("dm:mpath-36", "1")), device("dm:mpath-36", "1"), SameDisk::Yes),
        (None, device(WWN, "1"), SameDisk::Yes),
        (None, device("serial:1", "1"), SameDisk::Perhaps),
        (Some(device("serial:1", "1")), device("serial:1", "1"), SameDisk::No),
        (Some(device(WWN, "1")), device(WWN, "2"), SameDisk::No),
        (Some(missing()), device("wwid:naa.0000000000000000", "1"), SameDisk::No),
    ] {
        assert_eq!(told(&state_with(on_a.clone(), on_b.clone())), same, "{on_a:?} {on_b:?}");
    }
}

#[test]
fn an_agent_that_would_drop_its_record_on_a_doubt_is_not_told_of_the_doubt() {
    let mut state = state_with(None, missing());
    let orphaned = proto::Pool { volume_count: 1, ..device("serial:1", "1") };
    update::connected_inventory(&mut state, "b", proto::Info { devices: vec![orphaned], ..Default::default() });
    assert_eq!(agent_config::decide(&state, "b").expected_devices, []);
}

#[test]
fn a_deleted_node_blocks_no_disk_whose_identity_is_a_constant_or_was_seen_twice() {
    for identity in [GCE, "serial:1"] {
        let mut state = state_with(Some(device(identity, "1")), device(identity, "1"));
        let entries = node_records::decide(&state).into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        update::node_records(&mut state, Some(NodeRecords { entries, ..Default::default() }));
        show(&mut state, "a", missing());
        assert_eq!(loss::of(&state, &pv()), Some(Loss::Disk), "{identity}");
        update::node(&mut state, "a".into(), None);
        update::agent_absent(&mut state, "a");
        assert_eq!(told(&state), SameDisk::No, "{identity}");
    }
}

#[test]
fn only_a_bound_pv_can_stand_in_for_a_lost_record() {
    let uid = |phase| {
        let mut state = state_with(Some(device("serial:1", "1")), missing());
        update::pv(&mut state, pv().id, Some(Pv { phase, ..pv() }));
        agent_config::decide(&state, "a").expected_devices.remove(0).volume.unwrap().pv_uid
    };
    assert_eq!([uid(Phase::Bound), uid(Phase::Released)], ["pv", ""]);
}
