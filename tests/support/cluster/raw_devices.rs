//! Loop devices that one node has as links, and pods that use them raw.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::{
    cluster::{
        api::{PVS, STORAGES, await_gone, delete, list, send},
        fixture::Fixture,
        nodes::{DEVICE_NODE, node_file},
        objects::{self, claim, merged},
        pv::Pv,
    },
    loop_device::{LoopDevice, MARKER},
    process::harness_variable,
    wait::until,
};

pub struct RawDevices<'a> {
    fixture: &'a Fixture,
    pub loops: Vec<LoopDevice>,
}

impl<'a> RawDevices<'a> {
    /// Devices of these sizes, as the links `0`, `1` and so on.
    pub fn new(fixture: &'a Fixture, mibs: &[u64]) -> Self {
        std::fs::create_dir(node_file(&fixture.disk())).unwrap();
        let file = |n| PathBuf::from(format!("{}/{}-{n}", harness_variable("BERTH_CLUSTER"), fixture.name));
        let raw_devices =
            Self { fixture, loops: mibs.iter().enumerate().map(|(n, mib)| LoopDevice::new(&file(n), *mib)).collect() };
        raw_devices.link_all();
        raw_devices
    }

    pub fn link(&self, name: &str, node: &str) {
        let link = node_file(&self.fixture.disk()).join(name);
        std::fs::remove_file(&link).ok();
        std::os::unix::fs::symlink(node, link).unwrap();
    }

    pub fn link_all(&self) {
        self.loops.iter().enumerate().for_each(|(n, device)| self.link(&n.to_string(), &device.node));
    }

    /// Creates the fixture's LocalStorage for all links, and waits until it has a device to offer.
    #[track_caller]
    pub fn offer(&self, spec: Value) {
        let devices = json!({
            "localPath": null,
            "capacity": null,
            "devices": [format!("{}/*", self.fixture.disk())],
            "volumes": {"layout": "Device"},
            "nodeSelector": {"kubernetes.io/hostname": DEVICE_NODE},
        });
        let mut storage = self.fixture.storage_object(&self.fixture.name, json!({}));
        storage["spec"] = merged(merged(storage["spec"].take(), devices), spec);
        self.fixture.create_owned(STORAGES, storage);
        self.fixture.await_status("a device is offered", |status| status["nodes"]["ready"] == 1);
    }

    /// A claim for a raw device, and a pod of the same name that has it at `/raw`.
    pub fn add_claim_and_pod(&self, name: &str, size: &str) -> Value {
        let claim = self
            .fixture
            .add_claim(merged(claim(name, &self.fixture.name, size), json!({"spec": {"volumeMode": "Block"}})));
        self.add_pod(name);
        claim
    }

    pub fn add_pod(&self, name: &str) {
        let mut pod = objects::pod(name, &[name]);
        pod["spec"]["containers"][0] =
            json!({"name": "main", "image": objects::IMAGE, "volumeDevices": [{"name": name, "devicePath": "/raw"}]});
        self.fixture.add_pod(pod);
    }

    /// A running pod that has written its name and the marker at the start, middle and end of its device.
    #[track_caller]
    pub fn start_writer(&self, name: &str, size: &str) -> Pv {
        self.add_claim_and_pod(name, size);
        self.fixture.await_running(name);
        let sectors = "n=$(blockdev --getsz /raw); for at in 0 $((n / 2)) $((n - 1))";
        self.fixture.exec(
            name,
            &format!("{sectors}; do echo \"{name} {MARKER}\" | dd of=/raw seek=$at conv=fsync 2>/dev/null; done"),
        );
        self.fixture.await_bound(name)
    }

    /// The names that a pod reads on its device, and how many bytes there are not zero.
    #[track_caller]
    pub fn read(&self, pod: &str) -> (String, usize) {
        self.fixture.await_running(pod);
        let count = self.fixture.exec(pod, "tr -d '\\0' </raw | wc -c").parse().unwrap();
        (self.fixture.exec(pod, "head -c 512 /raw | tr -d '\\0' | cut -d ' ' -f 1"), count)
    }

    pub fn delete_pod_and_claim(&self, name: &str) {
        delete(&self.fixture.url(&format!("pods/{name}")));
        delete(&self.fixture.claim_url(name));
    }

    /// Lets a tenant go, and checks that the next one reads only zeroes on the same device.
    #[track_caller]
    pub fn assert_next_tenant_reads_zeroes(&self, old: &Pv, name: &str) {
        self.add_claim_and_pod(name, "1Mi");
        await_gone(&old.url());
        assert_eq!(self.read(name), (String::new(), 0));
        assert_eq!(self.fixture.await_bound(name).annotation("pool-id"), old.annotation("pool-id"));
    }
}

impl Drop for RawDevices<'_> {
    fn drop(&mut self) {
        for kind in ["pods", "persistentvolumeclaims"] {
            send("DELETE", &self.fixture.url(kind), &Value::Null).ok();
        }
        if !std::thread::panicking() {
            let left =
                || list(PVS).into_iter().filter(|pv| pv["spec"]["storageClassName"] == self.fixture.name).count();
            until("the devices are wiped", left, |left| *left == 0);
        }
        // The links go before the devices, whose names another test may get.
        std::fs::remove_dir_all(node_file(&self.fixture.disk())).ok();
    }
}
