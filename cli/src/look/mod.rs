//! The commands that change nothing.

mod checks;
pub mod pools;
pub mod status;
pub mod uninstall;
pub mod volumes;
pub mod why;
pub mod wipes;
