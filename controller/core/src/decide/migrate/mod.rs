//! Moving the volumes of a claim's pods, as a `LocalVolumeMove` asks. Each stage is one file.
//!
//! 1. [`pin`] ties the move to its claim and to the volume's generation.
//! 2. [`plan`] chooses the destination.
//! 3. [`copy`] has the destination filled while the pods run.
//! 4. [`gate`] checks that the pods may stop.
//! 5. [`cutover`] removes the PVs, seals the source, evicts the pods, copies the rest, and decides: forward or back.
//! 6. [`finish`] creates the PVs anew, and has the claims bound.
//!
//! The volume's own reconciler then commits or unseals (`moved_pv`), and wipes the copy that is left (`discard`).

pub mod copy;
pub mod cutover;
pub mod finish;
pub mod gate;
pub mod pin;
pub mod plan;
mod progress;
mod saved_pv;
pub mod stage;
pub mod status;
pub mod transfer;
