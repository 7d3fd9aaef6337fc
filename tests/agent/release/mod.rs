//! The agent on the files that each release wrote. A scenario's `record` runs only while a release is recorded.

mod devices;
#[path = "../../golden.rs"]
mod golden;
mod limits;
#[path = "../../partitions.rs"]
mod partitions;
mod pools;
mod stored;
#[path = "../../tree.rs"]
mod tree;
