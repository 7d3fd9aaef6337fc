//! The ways to wipe a device: one file for each value of `cleanup.method`.

mod buffer;
mod discard;
mod pass;
mod shred;
mod signatures;
mod zero;

use std::io;

use berth_shared::crash;
pub use pass::DeviceWipe;

use crate::volume::cleanup::Method;

/// Wipes from the checkpoint on, and flushes. With the method Script, the script has already run.
pub fn wipe(method: &Method, device: &mut DeviceWipe) -> io::Result<()> {
    match method {
        Method::Auto => zero::wipe(device, 0)?,
        Method::Shred { passes } => shred::wipe(device, *passes)?,
        Method::Discard => discard::wipe(device)?,
        Method::Signatures | Method::Script { .. } => signatures::wipe(device)?,
    }
    device.block.flush()?;
    crash::point("wiped a device");
    Ok(())
}
