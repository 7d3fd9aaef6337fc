//! Running the programs that examine and change devices.

use std::{
    io,
    process::{Command, Stdio},
};

/// The standard output of a program that succeeded and had no complaint. It may contain arbitrary bytes from a device.
pub fn output_of(command: &mut Command) -> io::Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .stdin(Stdio::null())
        .output()
        .map_err(|error| io::Error::other(format!("cannot run {program}: {error}")))?;
    if !output.status.success() || !output.stderr.is_empty() {
        return Err(io::Error::other(format!(
            "{program}: {} ({})",
            String::from_utf8_lossy(&output.stderr).trim(),
            output.status
        )));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
