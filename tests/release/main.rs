//! What programs that were written against a release rely on, as far as it can be checked with no root and no cluster.

mod crd;
mod events;
mod flags;
mod protocol;
mod rust_items;
mod schema;
mod values;

use std::{env, process::Command};

/// The output of one of the workspace's programs, which cargo has built into the folder above this test's.
#[track_caller]
fn output(program: &str, arguments: &[&str]) -> String {
    let path = env::current_exe().unwrap().ancestors().nth(2).unwrap().join(program);
    let output = Command::new(path).args(arguments).env_clear().output().expect("run this with `make test-unit`");
    assert!(output.status.success(), "{program} {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
