//! Moving volumes between nodes and disks, under pods that write.

mod benchmarks;
mod changes;
mod drain;
mod faults;
mod layouts;
mod obstacles;
mod postgresql;
mod restore;

use serde_json::{Value, json};
use support::cluster::{
    fixture::Fixture,
    objects::{claim_on, merged},
    pv::Pv,
    writer::Writer,
};

/// The claim `data` on `node-1`, in the fixture's class, and a writer on it.
#[track_caller]
fn writer_on_first_node(fixture: &Fixture) -> (Pv, Writer<'_>) {
    let pv = fixture.volume_on("node-1", "data");
    (pv, Writer::start(fixture, "db", "node-1", &["data"]))
}

/// A claim of this size that the scheduler has given a node.
fn sized_claim(node: &str, name: &str, class: &str, size: &str) -> Value {
    merged(claim_on(node, name, class), json!({"spec": {"resources": {"requests": {"storage": size}}}}))
}

fn to(node: &str) -> Value {
    json!({"node": node})
}
