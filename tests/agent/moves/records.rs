//! What the two agents' records allow at each step of a move.

use std::path::Path;

use berth_shared::proto::*;
use support::agent::{mover::TestMove, requests::prepare_request};

use super::directory_move;

#[test]
fn a_seal_outlives_restarts_and_commits_and_only_a_new_pv_lifts_it() {
    let (mut source, _destination, the_move) = directory_move("ext4", 32, 4);
    let volume = &the_move.volume;
    source.sh(&format!("echo data >{}/file", volume.path));
    the_move.seal(&source, false).unwrap();
    source.restart();
    let pool = source.offer(&source.path("disk"));
    assert!(source.commit(volume, &volume.pv_uid).is_err() && source.expand(volume, 8 << 20, false).is_err());
    assert!(source.prepare(prepare_request(&pool, "a", 1)).is_err());
    let other = TestMove { uid: "other".into(), ..the_move.clone() };
    assert!(
        other.unseal(&source, true).is_err()
            && other.seal(&source, false).is_err()
            && other.export(&source, false).is_err()
    );
    assert_eq!((source.volumes()[0].state(), Path::new(&volume.path).exists()), (VolumeState::Sealed, false));
    // The last release reads version 1 only, and so leaves a sealed volume alone.
    let version = || source.sh("jq .version disk/volumes/pvc-a/record.json");
    assert_eq!(version(), "2");

    the_move.unseal(&source, false).unwrap();
    assert!(the_move.seal(&source, false).is_err(), "a call that arrives late seals it again");
    assert_eq!((version(), source.sh(&format!("cat {}/file", volume.path))), ("1".into(), "data".into()));
}

#[test]
fn after_the_hand_over_either_the_copy_is_committed_or_the_source_is_unsealed() {
    for goes_forward in [true, false] {
        let (source, destination, the_move) = directory_move("ext4", 32, 4);
        the_move.pass(&source, &destination, Pass::Live);
        assert!(the_move.commit(&destination).is_err(), "a copy of a volume in use is committed");
        assert!(destination.commit(&the_move.copy(&destination), "pv-new").is_err());
        the_move.seal(&source, false).unwrap();
        the_move.pass(&source, &destination, Pass::Last);
        the_move.seal(&source, true).unwrap();
        assert!(the_move.unseal(&source, false).is_err());
        if goes_forward {
            the_move.commit(&destination).unwrap();
            assert!(the_move.abandon(&destination).is_err());
        } else {
            the_move.abandon(&destination).unwrap();
            assert!(the_move.commit(&destination).is_err());
            the_move.unseal(&source, true).unwrap();
        }
        let has_path = |volume: &Volume| Path::new(&volume.path).exists();
        assert_eq!((has_path(&the_move.copy(&destination)), has_path(&the_move.volume)), (goes_forward, !goes_forward));
    }
}

#[test]
fn a_copy_that_was_committed_is_never_filled_reused_or_rolled_back() {
    let (source, destination, there) = directory_move("ext4", 32, 4);
    let copy = there.cut_over(&source, &destination);
    assert_eq!((copy.generation, &copy.moves), (1, &vec![there.uid.clone()]));
    assert_eq!(destination.sh("jq .version disk/volumes/pvc-a/record.json"), "1");
    assert!(there.fill_with(ExportResponse::default(), &destination, Pass::Last).is_err());
    assert!(destination.clean_if(&copy, Some(clean_request::Condition::PvUid(there.uid.clone()))).is_err());

    let back = TestMove { uid: "back".into(), ..TestMove::new(&copy, &source.info().pools[0]) };
    assert!(back.prepare(&destination, &source).is_err() && back.fill(&destination, &source, Pass::Live).is_err());
    source.wipe(&there.volume);
    back.prepare(&destination, &source).unwrap();
    let returned = back.cut_over(&destination, &source);
    assert_eq!((returned.generation, returned.moves), (2, vec![there.uid, back.uid]));
}
