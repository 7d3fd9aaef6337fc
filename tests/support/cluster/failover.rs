//! Stopping the leader, and timing its replacement.

use crate::{
    cluster::{
        api::{BERTH_PODS, await_gone, delete, get},
        berth::{await_berth, leader, signal},
        fixture::Fixture,
        objects::claim_on,
    },
    timing::seconds,
};

/// The seconds until another leader has bound a claim: after a clean stop, and after a death that nothing announces.
pub fn time_failovers(fixture: &Fixture, round: usize) -> [f64; 2] {
    ["SIGTERM", "SIGSTOP"].map(|way| {
        await_berth();
        let (old, claim) = (leader(), format!("{}-{round}", way.to_lowercase()));
        signal(&get(&format!("{BERTH_PODS}/{old}")), way);
        let took = seconds(|| {
            fixture.add_claim(claim_on("node-1", &claim, &fixture.name));
            fixture.await_bound(&claim)
        });
        assert!(way == "SIGTERM" || leader() != old);
        delete(&format!("{BERTH_PODS}/{old}?gracePeriodSeconds=1"));
        await_gone(&format!("{BERTH_PODS}/{old}"));
        took
    })
}
