//! File access that follows no link and crosses no mount.

mod dir;
pub mod remove;
pub mod versioned;
pub mod walk;

pub use dir::{Dir, file_type, is_temporary, stat_of};
