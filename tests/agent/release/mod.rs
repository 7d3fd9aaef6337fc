//! The agent on the files that each release wrote. A scenario's `record` runs only while a release is recorded.

mod devices;
mod limits;
mod pools;
