use berth_shared::proto::{self, PoolState};
use proptest::prelude::*;

use super::*;

fn id() -> VolumeId {
    "pvc-claim".parse().unwrap()
}

fn site(pool: &str) -> Site {
    Site { node: "node".into(), pool: pool.parse().unwrap() }
}

fn claim_ref() -> ClaimRef {
    ClaimRef { namespace: "db".into(), name: "data".into(), uid: "claim".parse().unwrap() }
}

fn claim(bound: bool) -> Claim {
    Claim { volume_name: bound.then(|| id().to_string()), ..Claim::example(claim_ref()) }
}

fn released() -> Pv {
    Pv { phase: Phase::Released, ..Pv::example(claim_ref(), site("a")) }
}

fn volume(pool: &str, state: VolumeState) -> proto::Volume {
    let pv_uid = if state == VolumeState::Prepared { "" } else { "pv" }.into();
    let (id, claim) = (id().to_string(), Some(claim_ref().to_proto()));
    let layout = proto::Layout::Directory.into();
    proto::Volume { id, layout, pool_id: pool.into(), state: state.into(), claim, pv_uid, ..Default::default() }
}

fn world_with(state: PoolState, claim: Option<Claim>, pv: Option<Pv>, volumes: Vec<proto::Volume>) -> World {
    let mut world = World::default();
    world.set_node("node".into(), Some(Default::default()));
    let pools = ["a", "b"].map(|id| proto::Pool { id: id.into(), state: state.into(), ..Default::default() });
    world.set_inventory("node", proto::Info { pools: pools.into(), volumes, ..Default::default() });
    world.set_pv(id(), pv);
    world.set_claim(claim_ref().uid, claim);
    world
}

fn action(claim: Option<Claim>, pv: Option<Pv>, volumes: Vec<proto::Volume>) -> Action {
    decide(&world_with(PoolState::Ready, claim, pv, volumes), &id(), Now::default())
}

fn committed() -> Vec<proto::Volume> {
    vec![volume("a", VolumeState::Committed)]
}

#[test]
fn a_released_volume_is_reclaimed() {
    assert_eq!(action(None, Some(released()), committed()), Action::Reclaim(released(), site("a")));
}

#[test]
fn the_wipe_is_delayed_however_stale_the_inventory() {
    let cleanup = serde_json::from_value::<CleanupSpec>(serde_json::json!({"delay": "1h"})).unwrap();
    let pv = Pv { cleanup: Some(cleanup.into()), ..released() };
    for volumes in [committed(), vec![volume("a", VolumeState::Prepared)], Vec::new()] {
        assert!(matches!(action(None, Some(pv.clone()), volumes), Action::Delay(..)));
    }
    assert_eq!(action(None, Some(pv.clone()), vec![volume("a", VolumeState::Wiping)]), Action::Reclaim(pv, site("a")));
}

#[test]
fn a_committed_volume_without_a_pv_is_an_orphan_and_stays() {
    let world = world_with(PoolState::Ready, None, None, committed());
    assert!(
        matches!(decide(&world, &id(), Now::default()), Action::Wait(notice) if notice.reason == Reason::VolumeOrphaned)
    );
    assert!(world.orphans.contains(&id()));
}

#[test]
fn an_uncommitted_volume_is_rolled_back_only_when_nothing_can_want_it() {
    let prepared = || vec![volume("b", VolumeState::Prepared)];
    assert_eq!(action(None, None, prepared()), Action::RollBack(site("b"), claim_ref()));
    assert_eq!(action(Some(claim(false)), None, prepared()), Action::Provision(claim(false)));
    assert_eq!(action(Some(claim(true)), None, prepared()), Action::Nothing);
    let elsewhere = Pv::example(claim_ref(), site("a"));
    let both = [prepared(), committed()].concat();
    assert_eq!(action(Some(claim(true)), Some(elsewhere), both), Action::RollBack(site("b"), claim_ref()));
}

#[test]
fn a_commit_that_a_crash_cut_off_is_made_up_for() {
    let pv = Pv::example(claim_ref(), site("a"));
    let prepared = vec![volume("a", VolumeState::Prepared)];
    assert_eq!(action(Some(claim(true)), Some(pv.clone()), prepared), Action::Commit(pv, site("a")));
}

#[test]
fn a_claim_that_is_annotated_and_deleted_at_once_keeps_its_data() {
    let mut world =
        world_with(PoolState::Ready, Some(Claim { keep: true, ..claim(true) }), Some(released()), committed());
    world.set_claim(claim_ref().uid, None);
    assert_eq!(decide(&world, &id(), Now::default()), Action::RecordKeep(released(), Some(claim_ref().uid)));
}

#[test]
fn a_volume_whose_pv_is_damaged_is_no_orphan_and_is_not_wiped() {
    let damaged = [
        Pv { site: None, ..released() },
        Pv { layout: None, damage: Some(Damage::Annotation(names::LAYOUT)), ..released() },
        Pv { damage: Some(Damage::Object("why".into())), claim: None, deleting: true, ..released() },
        Pv { cleanup: None, ..released() },
        Pv { site: Some((site("mistyped"), "/mnt/pool".into())), ..released() },
    ];
    for pv in damaged {
        let world = world_with(PoolState::Ready, None, Some(pv.clone()), committed());
        assert!(world.orphans.is_empty() && matches!(decide(&world, &id(), Now::default()), Action::Wait(_)), "{pv:?}");
    }
}

#[test]
fn a_volume_of_an_unknown_layout_is_not_taken_for_a_directory() {
    let unknown = proto::Volume { layout: 99, ..volume("a", VolumeState::Committed) };
    assert!(
        matches!(action(None, Some(released()), vec![unknown]), Action::Wait(notice) if notice.message.contains("layout"))
    );
}

#[test]
fn a_purge_that_meets_a_pv_lapses_and_does_not_wait_for_the_pv_to_go() {
    let retained = Pv { reclaim_policy: "Retain".into(), deleting: true, ..released() };
    let mut world = world_with(PoolState::Ready, None, Some(retained), committed());
    let wishes = vec![(id(), crate::model::Wish::Purge { token: "pv".into() })];
    world.set_node("node".into(), Some(crate::model::Node { wishes, ..Default::default() }));
    assert!(matches!(decide(&world, &id(), Now::default()), Action::LapsePurge { .. }));
    world.set_pv(id(), None);
    assert!(matches!(decide(&world, &id(), Now::default()), Action::Purge(..)));
    world.ledger.entries.extend([crate::model::Ledger::lapsed_purge("node", &id(), "pv")]);
    assert!(matches!(decide(&world, &id(), Now::default()), Action::Wait(_)));
    assert_eq!(world.ledger_changes().len(), 0);
    world.set_node("node".into(), Some(Default::default()));
    assert_eq!(Vec::from_iter(world.ledger_changes().into_values()), [None]);
}

#[test]
fn a_policy_that_berth_lacks_gets_a_warning() {
    for (policy, reason) in
        [("Recycle", Reason::VolumeUnsupportedReclaimPolicy), ("New", Reason::VolumeUnknownReclaimPolicy)]
    {
        let action = action(None, Some(Pv { reclaim_policy: policy.into(), ..released() }), committed());
        assert!(matches!(action, Action::Wait(notice) if notice.reason == reason));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4096, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn data_is_wiped_exactly_when_its_owner_gave_it_up(
        phase in prop::sample::select(vec![Phase::Bound, Phase::Released, Phase::Failed, Phase::Other]),
        policy in prop::sample::select(vec!["Delete", "Delete", "Retain", "Recycle", ""]),
        [claim_exists, unclaimed, keep, kept_by_claim, restored, unmounted, frozen] in prop::array::uniform7(prop::bool::weighted(0.2)),
        deleting: bool,
    ) {
        let pv = Pv {
            phase, deleting, keep, kept_by_claim,
            reclaim_policy: policy.into(),
            claim: (!unclaimed).then(claim_ref),
            uid: if restored { "other" } else { "pv" }.parse().unwrap(),
            ..released()
        };
        let pool = if unmounted { PoolState::Missing } else { PoolState::Ready };
        let state = if frozen { VolumeState::Frozen } else { VolumeState::Committed };
        let world = world_with(pool, claim_exists.then(|| claim(true)), Some(pv), vec![volume("a", state)]);
        let given_up = matches!(phase, Phase::Released | Phase::Failed) && policy == "Delete";
        let protected = claim_exists || unclaimed || keep || kept_by_claim || restored || unmounted || frozen;
        prop_assert_eq!(matches!(decide(&world, &id(), Now::default()), Action::Reclaim(..)), given_up && !protected);
    }
}
