//! Growing the filesystem on a device that is not mounted.

use std::{io, os::unix::process::CommandExt, path::Path, process::Command};

use super::content::signatures;
use crate::heartbeat;

/// e2fsck's exit code when it has made safe repairs.
const REPAIRED: i32 = 1;

/// Both programs open the device exclusively, so no mount can overlap with them.
pub fn grow_unmounted_filesystem(node: &Path) -> io::Result<()> {
    match signatures(node)?.as_slice() {
        // The kubelet has yet to format it.
        [] => return Ok(()),
        [only] if only.kind == "ext4" => {}
        _ => return Err(io::Error::other("only ext4 can grow while it is unmounted")),
    }
    run(Command::new("e2fsck").args(["-f", "-p"]).arg(node), REPAIRED)?;
    run(Command::new("resize2fs").arg(node), 0)
}

/// Interrupting these programs can damage the filesystem. So the agent waits for them before it stops, and a signal to
/// its process group does not reach them.
fn run(command: &mut Command, highest_good_code: i32) -> io::Result<()> {
    let output = heartbeat::pause(|| command.process_group(0).output())?;
    if output.status.code().is_some_and(|code| code <= highest_good_code) {
        return Ok(());
    }
    let printed = [output.stderr, output.stdout].concat();
    let printed = String::from_utf8_lossy(&printed);
    Err(io::Error::other(format!("{} ({}): {}", command.get_program().display(), output.status, printed.trim())))
}
