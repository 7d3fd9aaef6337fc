//! An agent with loop devices behind the links `links/*`.

use std::{ops::Deref, os::unix::fs::symlink};

use berth_shared::proto::{clean_request::Condition, *};
use tonic::{Status, Streaming};

use crate::{
    loops::Loop,
    node::{MIB, NAME, Node, request},
    support::{block_on, until},
};

pub struct Rack {
    // The agent goes first, so that it never sees a link to a name that another test has taken.
    pub node: Node,
    pub loops: Vec<Loop>,
    _files: tempfile::TempDir,
}

impl Deref for Rack {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

pub fn method(method: CleanupMethod) -> Cleanup {
    Cleanup { method: method.into(), ..Default::default() }
}

impl Rack {
    /// Devices of these sizes, as `links/0`, `links/1` and so on.
    pub fn new(mibs: &[u64]) -> Self {
        Self::on(Node::start(), mibs)
    }

    pub fn on(node: Node, mibs: &[u64]) -> Self {
        let files = tempfile::tempdir_in("/var/tmp").unwrap();
        node.sh("mkdir links");
        let loops: Vec<_> =
            mibs.iter().enumerate().map(|(n, mib)| Loop::new(&files.path().join(n.to_string()), *mib)).collect();
        let rack = Self { node, loops, _files: files };
        rack.loops.iter().enumerate().for_each(|(n, device)| rack.link(&n.to_string(), &device.node));
        rack
    }

    pub fn link(&self, name: &str, node: &str) {
        symlink(node, self.path("links").join(name)).unwrap();
    }

    /// Offers all links. PersistentVolumes name these volumes, and an admin has given these tokens.
    pub fn declare(&self, named: &[&Volume], enrol_tokens: &[&str]) -> Vec<Pool> {
        self.send(self.declaration(named, enrol_tokens)).devices
    }

    /// Offers all links, for a LocalStorage that wipes like this.
    pub fn declare_with(&self, cleanup: Cleanup) -> Vec<Pool> {
        let mut declaration = self.declaration(&[], &[]);
        declaration.devices[0].cleanup = Some(cleanup);
        self.send(declaration).devices
    }

    pub fn declaration(&self, named: &[&Volume], enrol_tokens: &[&str]) -> ConfigureRequest {
        let expected = |volume: &&Volume| ExpectedDevice {
            id: volume.pool_id.clone(),
            volume: Some((*volume).clone()),
            block: volume.block,
            ..Default::default()
        };
        ConfigureRequest {
            node: NAME.into(),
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
    pub fn occupy(&self, n: usize, claim: &str) -> Volume {
        let prepared =
            self.prepare(PrepareRequest { block: true, ..request(&self.await_free(n), claim, MIB) }).unwrap();
        let volume = self.commit(&prepared, &format!("pv-{claim}")).unwrap();
        self.loops[n].mark();
        volume
    }
}

impl Node {
    pub fn clean_by(&self, volume: &Volume, cleanup: Cleanup) -> Result<Streaming<CleanResponse>, Status> {
        let (pool_id, volume_id, condition) =
            (volume.pool_id.clone(), volume.id.clone(), Some(Condition::PvUid(volume.pv_uid.clone())));
        let request = CleanRequest {
            node: NAME.into(),
            pool_id,
            volume_id,
            condition,
            cleanup: Some(cleanup),
            keep_stronger_method: false,
        };
        block_on(self.client().clean(request)).map(|stream| stream.into_inner())
    }
}

pub fn is_free(device: &Pool) -> bool {
    device.takes_volumes() && device.device.as_ref().is_some_and(|device| device.available_bytes > 0)
}
