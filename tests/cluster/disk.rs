//! A disk with a filesystem, which any node can mount.

use serde_json::{Value, json};

use crate::{
    api::{harness, on_node},
    scene::Scene,
    support::{attempt, from_harness},
};

pub struct Disk<'a> {
    scene: &'a Scene,
    pub file: String,
}

impl<'a> Disk<'a> {
    pub fn new(scene: &'a Scene, name: &str, mib: u64) -> Self {
        let file = format!("{}/{}-{name}.img", from_harness("BERTH_CLUSTER"), scene.name);
        on_node("node-1", &format!("truncate -s {mib}M {file}; mkfs.ext4 -q {file}"));
        Self { scene, file }
    }

    pub fn mount(&self, node: &str, at: &str) {
        self.scene.finally_run(harness(&["node", node, "umount", "--lazy", at]));
        on_node(node, &format!("mkdir -p {at}; mount -o loop {} {at}", self.file));
    }
}

/// As if the disk were pulled out.
pub fn unmount(node: &str, at: &str) {
    attempt(&mut harness(&["node", node, "umount", "--lazy", at])).unwrap();
}

/// The spec of a LocalStorage of a layout that has its pool or its devices at `path`.
pub fn spec(layout: &str, path: &str) -> Value {
    let volumes = json!({"layout": layout});
    match layout {
        "Device" => json!({"volumes": volumes, "localPath": null, "capacity": null, "devices": [path]}),
        "Dedicated" => json!({"volumes": volumes, "localPath": [path], "capacity": null}),
        _ => json!({"volumes": volumes, "localPath": [path]}),
    }
}
