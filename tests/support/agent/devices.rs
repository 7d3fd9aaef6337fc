//! An agent with loop devices behind the links `links/*`.

use std::{ops::Deref, os::unix::fs::symlink};

use berth_shared::proto::*;

use crate::{
    agent::{
        inventory::is_free,
        node::TestNode,
        requests::{MIB, NODE_NAME, prepare_request},
    },
    loop_device::LoopDevice,
    wait::until,
};

pub struct DeviceFixture {
    // The agent goes first, so that it never sees a link to a name that another test has taken.
    pub node: TestNode,
    pub loops: Vec<LoopDevice>,
    _files: tempfile::TempDir,
}

impl Deref for DeviceFixture {
    type Target = TestNode;

    fn deref(&self) -> &TestNode {
        &self.node
    }
}

impl DeviceFixture {
    /// Devices of these sizes, as `links/0`, `links/1` and so on.
    pub fn new(mibs: &[u64]) -> Self {
        Self::on(TestNode::start(), mibs)
    }

    pub fn on(node: TestNode, mibs: &[u64]) -> Self {
        let files = tempfile::tempdir_in("/var/tmp").unwrap();
        node.sh("mkdir links");
        let loops: Vec<_> =
            mibs.iter().enumerate().map(|(n, mib)| LoopDevice::new(&files.path().join(n.to_string()), *mib)).collect();
        let fixture = Self { node, loops, _files: files };
        fixture.loops.iter().enumerate().for_each(|(n, device)| fixture.link(&n.to_string(), &device.node));
        fixture
    }

    pub fn link(&self, name: &str, node: &str) {
        symlink(node, self.path("links").join(name)).unwrap();
    }

    /// Offers all links. PersistentVolumes name these volumes, and an admin has given these tokens.
    pub fn configure_devices(&self, named: &[&Volume], enrol_tokens: &[&str]) -> Vec<Pool> {
        self.send(self.device_config(named, enrol_tokens)).devices
    }

    /// Offers all links, for a LocalStorage that wipes like this.
    pub fn configure_cleanup(&self, cleanup: Cleanup) -> Vec<Pool> {
        let mut config = self.device_config(&[], &[]);
        config.devices[0].cleanup = Some(cleanup);
        self.send(config).devices
    }

    pub fn device_config(&self, named: &[&Volume], enrol_tokens: &[&str]) -> ConfigureRequest {
        let expected = |volume: &&Volume| ExpectedDevice {
            id: volume.pool_id.clone(),
            volume: Some((*volume).clone()),
            block: volume.block,
            ..Default::default()
        };
        ConfigureRequest {
            node: NODE_NAME.into(),
            devices: vec![DeviceSpec {
                storage: "raw".into(),
                path: self.path("links/*").display().to_string(),
                cleanup: None,
            }],
            expected_devices: named.iter().map(expected).collect(),
            enrol_tokens: enrol_tokens.iter().map(ToString::to_string).collect(),
            ..Default::default()
        }
    }

    #[track_caller]
    pub fn await_free(&self, n: usize) -> Pool {
        until("the device is free", || self.info().devices, |devices| is_free(&devices[n])).remove(n)
    }

    /// A committed volume on the device, with markers on it.
    #[track_caller]
    pub fn marked_volume(&self, n: usize, claim: &str) -> Volume {
        let prepared =
            self.prepare(PrepareRequest { block: true, ..prepare_request(&self.await_free(n), claim, MIB) }).unwrap();
        let volume = self.commit(&prepared, &format!("pv-{claim}")).unwrap();
        self.loops[n].mark();
        volume
    }
}
