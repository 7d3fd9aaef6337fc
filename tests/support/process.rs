//! Running programs, and reading what the harness passes to the tests.

use std::process::Command;

/// A program's standard output, or if it fails its exit status and all its output.
pub fn try_run(command: &mut Command) -> Result<String, String> {
    let output = command.output().map_err(|error| format!("{command:?}: {error}"))?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    match output.status.success() {
        true => Ok(text(&output.stdout)),
        false => Err(format!("{command:?}: {}: {}{}", output.status, text(&output.stdout), text(&output.stderr))),
    }
}

#[track_caller]
pub fn run(command: &mut Command) -> String {
    try_run(command).unwrap()
}

#[track_caller]
pub fn harness_variable(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: run these tests with `make test`"))
}
