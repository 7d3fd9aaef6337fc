//! File access that follows no link and crosses no mount.

mod dir;
pub mod remove;
pub mod versioned;
pub mod walk;

pub use dir::{Dir, is_temporary};
