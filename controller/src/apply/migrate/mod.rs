//! Carrying out a move. Each file applies the stage of the same name in `berth_core::decide::migrate`.

pub mod copy;
pub mod cutover;
pub mod finish;
pub mod pin;
pub mod plan;
pub mod requests;
