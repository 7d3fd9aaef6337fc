//! Running commands in the test cluster and on its nodes.

use std::{path::PathBuf, process::Command};

use crate::process::{harness_variable, run};

/// The node that gets the loop devices.
pub const DEVICE_NODE: &str = "node-3";

/// The harness's `cluster` command.
pub fn harness(arguments: &[&str]) -> Command {
    let mut command = Command::new(format!("{}/tests/harness/cluster", harness_variable("BERTH_REPO")));
    command.args(arguments);
    command
}

#[track_caller]
pub fn on_node(node: &str, script: &str) -> String {
    run(&mut harness(&["node", node, "sh", "-ec", script]))
}

#[track_caller]
pub fn kubectl(arguments: &[&str]) -> String {
    run(harness(&["run", "kubectl"]).args(arguments))
}

/// A file of a node, as the machine that runs the tests has it.
pub fn node_file(path: &str) -> PathBuf {
    format!("{}/{DEVICE_NODE}/root{path}", harness_variable("BERTH_CLUSTER")).into()
}

/// A script that unmounts all that is at `path` when a test ends. It first detaches the images that a test leaves there.
pub fn unmount_script(path: &str) -> String {
    let images = format!(
        "losetup -nO NAME,BACK-MAJ:MIN | awk -v disk=$(mountpoint -d {path}) '$2 == disk && $1 ~ /loop[0-9][0-9][0-9][0-9]$/ {{print $1}}'"
    );
    format!("while mountpoint -q {path}; do umount {path} || {{ {images} | xargs -r losetup --detach; exit 1; }}; done")
}
