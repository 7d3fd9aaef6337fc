//! Devices' records, enrolments, residue and checkpoints.

use std::{fs, path::PathBuf, process::Command};

use berth_shared::proto::*;
use serde_json::Value;

use super::{
    golden::releases,
    partitions::{partition, take_turn},
    stored::*,
};
use crate::{
    node::{MIB, NAME, reach, request},
    rack::{Rack, is_free, method},
    support::{attempt, block_on, http_get, run, until},
};

/// What becomes of each device. These are also the names of their links and claims.
const FATES: [&str; 10] =
    ["raw", "formatted", "prepared", "imported", "residue", "used", "enrolled", "enrolling", "job-done", "job-failed"];

/// A partition behind each link.
fn rack(links: &[&str], mib: u64) -> Rack {
    let rack = Rack::new(&vec![mib + 4; links.len()]);
    rack.sh("rm links/*");
    links.iter().enumerate().for_each(|(n, link)| rack.link(link, &partition(&rack.loops[n], n, mib)));
    rack
}

fn device(rack: &Rack, link: &str) -> Pool {
    rack.info().devices.into_iter().find(|device| device.path.ends_with(&format!("/{link}"))).unwrap()
}

fn claim(rack: &Rack, link: &str, change: impl FnOnce(&mut PrepareRequest)) -> Volume {
    let mut request = PrepareRequest { block: true, ..request(&device(rack, link), link, MIB) };
    change(&mut request);
    rack.commit(&rack.prepare(request).unwrap(), &format!("pv-{link}")).unwrap()
}

/// Writes in the middle, where no signature is.
fn fill(rack: &Rack, links: &[&str]) {
    for link in links {
        rack.sh(&format!("printf precious | dd of=links/{link} bs=1M seek=2 conv=fsync status=none"));
    }
}

fn content(rack: &Rack, link: &str) -> String {
    rack.sh(&format!("tr -d '\\0' <links/{link}"))
}

fn job(rack: &Rack, volume: &Volume) -> Command {
    let mut command = rack.command();
    command.args(["wipe", "--device", &volume.pool_id, "--volume", &volume.id, "--pv-uid", &volume.pv_uid]);
    command
}

fn checkpoint(rack: &Rack, volume: &Volume) -> PathBuf {
    rack.dir.path().join(format!("state/devices/{}/{}/progress.json", volume.pool_id, volume.id))
}

fn declare_with(rack: &Rack, cleanup: Cleanup, enrol_tokens: Vec<String>) {
    let path = rack.path("links/*").display().to_string();
    let devices = vec![DeviceSpec { storage: "raw".into(), path, cleanup: Some(cleanup) }];
    let request = ConfigureRequest { node: NAME.into(), devices, enrol_tokens, ..Default::default() };
    block_on(rack.client().configure(request)).unwrap();
}

fn record() -> String {
    let mut rack = rack(&FATES, 4);
    fill(&rack, &["used", "enrolled", "enrolling"]);
    rack.declare(&[], &[]);
    claim(&rack, "raw", |request| request.cleanup = Some(Cleanup { passes: 2, ..method(CleanupMethod::Shred) }));
    claim(&rack, "formatted", |request| {
        (request.block, request.fs_type, request.cleanup) =
            (false, "ext4".into(), Some(method(CleanupMethod::Discard)));
    });
    let cleanup = Some(method(CleanupMethod::Signatures));
    rack.prepare(PrepareRequest { cleanup, ..request(&device(&rack, "prepared"), "prepared", MIB) }).unwrap();
    let pool_id = device(&rack, "imported").id;
    let PrepareRequest { volume_id: id, claim: owner, .. } = request(&Pool::default(), "imported", MIB);
    let named =
        Volume { id, pool_id, claim: owner, pv_uid: "pv-imported".into(), size_bytes: 4 * MIB, ..Default::default() };
    rack.declare(&[&named], &[]);
    import(&rack, &named.pool_id, "imported", "");
    let weakly_wiped = claim(&rack, "residue", |request| request.cleanup = Some(method(CleanupMethod::Signatures)));
    reach(&mut rack.clean(&weakly_wiped).unwrap(), CleanPhase::Done);

    let token = |link| device(&rack, link).device.unwrap().enrol_token;
    rack.declare(&[], &[&token("enrolled")]);
    until("it is enrolled", || device(&rack, "enrolled"), is_free);
    // This agent has no script, so the wipes that need one get no further.
    declare_with(&rack, scrub(), vec![token("enrolling")]);
    until("its wipe has begun", || device(&rack, "enrolling").volume_count, |count| *count == 1);

    let [done, failed] = [("job-done", Cleanup::default()), ("job-failed", scrub())].map(|(link, cleanup)| {
        let volume = claim(&rack, link, |_| {});
        reach(&mut rack.clean_by(&volume, Cleanup { by_job: true, ..cleanup }).unwrap(), CleanPhase::Job);
        volume
    });
    rack.node.kill();
    run(&mut job(&rack, &done));
    attempt(&mut job(&rack, &failed)).unwrap_err();
    pack(&mut rack.node)
}

#[test]
fn devices_keep_their_owners_tokens_and_wipes_and_are_grown_and_wiped() {
    let _turn = take_turn();
    for release in releases() {
        let (stored, mut rack) = (Stored::new(&release, "devices", record), rack(&FATES, 4));
        fill(&rack, &Vec::from_iter(FATES.into_iter().filter(|link| *link != "prepared")));
        allow_script(&mut rack.node);
        let wipes = stored.restore(&mut rack.node);
        declare_with(&rack, method(CleanupMethod::Signatures), Vec::new());
        stored.assert_understood(&rack);
        // The release offered this device under any method, with what a weak wipe had left on it.
        rack.declare(&[], &[]);
        assert_eq!(device(&rack, "residue").state(), PoolState::LeftAlone);

        let volumes = ["raw", "formatted", "imported"].map(|claim| volume(&rack, claim));
        for (n, volume) in [0, 1, 3].into_iter().zip(&volumes) {
            assert_eq!(rack.sh(&format!("tr -d '\\0' <{}", volume.path)), "precious");
            partition(&rack.loops[n], n, 6);
            let grown = until("it grows", || rack.expand(volume, 6 * MIB, false), Result::is_ok).unwrap();
            assert_eq!(grown.volume.unwrap().size_bytes, 6 * MIB);
        }
        let prepared = rack.commit(&volume(&rack, "prepared"), "pv").unwrap();
        stored.assert_rewritten_whole(&rack, "record.json");

        let failed = volume(&rack, "job-failed");
        let saved: Value = serde_json::from_slice(&fs::read(checkpoint(&rack, &failed)).unwrap()).unwrap();
        assert_eq!(reach(&mut rack.clean(&failed).unwrap(), CleanPhase::Job).detail, saved["failure"]);
        drop(wipes);
        run(&mut job(&rack, &failed));
        await_no_wipes(&rack);
        assert_eq!(rack.sh("wc -l <../scrubbed"), "2");
        assert_eq!(content(&rack, "job-done"), "precious", "a wipe that a Job has completed is not repeated");

        for volume in volumes.iter().chain([&prepared]) {
            reach(&mut rack.clean(volume).unwrap(), CleanPhase::Done);
        }
        assert_eq!(["raw", "formatted", "imported"].map(|link| content(&rack, link)), [""; 3]);
        assert_eq!(rack.volumes(), []);
    }
}

/// Large enough that its wipe lasts until a checkpoint.
const SHREDDED_MIB: u64 = 128;

fn record_checkpoint() -> String {
    let mut rack = rack(&["shredded"], SHREDDED_MIB);
    rack.declare(&[], &[]);
    let volume = claim(&rack, "shredded", |_| {});
    rack.clean_by(&volume, Cleanup { passes: 100, ..method(CleanupMethod::Shred) }).unwrap();
    let saved =
        || serde_json::from_slice::<Value>(&fs::read(checkpoint(&rack, &volume)).ok()?).ok()?["wipedBytes"].as_u64();
    until("three passes are saved", saved, |bytes| *bytes >= Some(3 * volume.size_bytes));
    pack(&mut rack.node)
}

#[test]
fn a_wipe_resumes_from_its_checkpoint() {
    let _turn = take_turn();
    for release in releases() {
        let (stored, mut rack) =
            (Stored::new(&release, "checkpoint", record_checkpoint), rack(&["shredded"], SHREDDED_MIB));
        let wipes = stored.restore(&mut rack.node);
        rack.declare(&[], &[]);
        stored.assert_understood(&rack);
        let mut wipe = rack.clean(&volume(&rack, "shredded")).unwrap();
        drop(wipes);

        // The metric counts only what this agent has written.
        let written = || {
            let metrics = http_get(("127.0.0.1", rack.port + 2), "/metrics");
            metrics.lines().find_map(|line| line.strip_prefix("berth_agent_wiped_bytes_total ")?.parse::<u64>().ok())
        };
        let lead = || {
            let progress = block_on(wipe.message()).unwrap().expect("the wipe has started over");
            let done =
                if progress.phase() == CleanPhase::Done { 101 * SHREDDED_MIB * MIB } else { progress.wiped_bytes };
            done.saturating_sub(written().unwrap())
        };
        until("it is further than it has written", lead, |lead| *lead >= 2 * SHREDDED_MIB * MIB);
    }
}
