//! The agent dies at each of its crash points in turn, in the life of a volume of each layout.

use std::{fs, os::unix::fs::FileExt, path::Path};

use berth_shared::proto::{clean_request::Condition, *};

use crate::{
    loops::MARKER,
    node::{MIB, NAME, Node, adoption, request, spec},
    rack::{Rack, is_free},
    support::{block_on, eventually},
};

/// One volume's life on an agent that may die at any step.
pub struct Life<'a> {
    pub node: &'a mut Node,
    /// What happens to the node between the agent's death and its next start.
    pub aftermath: fn(&mut Node),
    pub fails_after_each_step: bool,
    pub crashed: bool,
}

impl<'a> Life<'a> {
    pub fn new(node: &'a mut Node, aftermath: fn(&mut Node)) -> Self {
        Self { node, aftermath, fails_after_each_step: false, crashed: false }
    }

    pub fn has_crashed(&mut self) -> bool {
        self.crashed || self.node.has_crashed()
    }

    fn recover(&mut self) {
        (self.aftermath)(self.node);
        self.node.restart();
    }

    /// Configures the agent and makes a step until that succeeds, as the controller would. A dead agent is started again.
    pub fn insist<T>(&mut self, declaration: &ConfigureRequest, mut step: impl FnMut(&Node, Info) -> Option<T>) -> T {
        let mut result = None;
        eventually("the step succeeds", || {
            if self.node.has_crashed() {
                self.crashed = true;
                self.recover();
            }
            result = inventory(self.node, declaration).and_then(|info| step(self.node, info));
            result.is_some()
        });
        if self.fails_after_each_step {
            self.recover();
        }
        result.unwrap()
    }

    pub fn wipe(&mut self, declaration: &ConfigureRequest, volume: &Volume, condition: Condition) {
        self.insist(declaration, |node, _| {
            let mut wipe = node.clean_if(volume, Some(condition.clone())).ok()?;
            std::iter::from_fn(|| block_on(wipe.message()).ok()?).find(|progress| progress.phase() == CleanPhase::Done)
        });
        assert_eq!(self.insist(declaration, |_, info| Some(info.volumes)), []);
    }
}

fn inventory(node: &Node, declaration: &ConfigureRequest) -> Option<Info> {
    block_on(node.client().configure(declaration.clone())).ok()?;
    block_on(node.client().get_info(GetInfoRequest::default())).ok().map(|info| info.into_inner())
}

/// Returns whether the agent died on the way.
pub fn live(life: &mut Life, declaration: &ConfigureRequest) -> bool {
    let pool = life.insist(declaration, |node, Info { pools, devices, .. }| {
        let token = devices.first().and_then(|pool| Some(pool.device.as_ref()?.enrol_token.clone()));
        let enrol_tokens = token.into_iter().filter(|token| !token.is_empty()).collect();
        inventory(node, &ConfigureRequest { enrol_tokens, ..declaration.clone() })?;
        pools.into_iter().find(Pool::takes_volumes).or(devices.into_iter().find(is_free))
    });
    let is_raw = matches!(pool.layout(), Layout::Device | Layout::Image);
    let prepare = PrepareRequest { block: is_raw, ..request(&pool, "a", MIB) };
    let prepared = life.insist(declaration, |node, _| node.prepare(prepare.clone()).ok());
    let volume = life.insist(declaration, |node, _| node.commit(&prepared, "first").ok());
    let file = if is_raw { volume.path.clone() } else { format!("{}/file", volume.path) };
    let read = || {
        let mut start = vec![0; MARKER.len()];
        fs::File::open(&file).and_then(|file| file.read_exact_at(&mut start, 0)).is_ok() && start == MARKER.as_bytes()
    };
    let has_path = |_: &Node, _| Path::new(&volume.path).exists().then_some(());
    life.insist(declaration, |node, info| {
        has_path(node, info)?;
        assert!(!read(), "the last tenant's bytes are there");
        Some(fs::write(&file, MARKER).and_then(|()| fs::File::open(&file)?.sync_all()))
    })
    .unwrap();

    let size = if pool.is_whole() { volume.size_bytes } else { 2 * MIB };
    life.insist(declaration, |node, _| node.expand(&volume, size, false).ok());
    life.insist(declaration, |node, _| block_on(node.client().commit(adoption(&volume, "first", "second"))).ok());
    let (volumes, has_data) =
        life.insist(declaration, |node, info| has_path(node, info.clone()).map(|()| (info.volumes, read())));
    let found: Vec<_> = volumes.iter().map(|volume| (volume.state(), volume.size_bytes, &*volume.pv_uid)).collect();
    assert_eq!(found, [(VolumeState::Committed, size, "second")]);
    assert!(has_data, "the data is lost");

    life.wipe(declaration, &volume, Condition::PvUid("second".into()));
    assert!(!Path::new(&volume.path).exists());
    assert_eq!(life.node.sh("find .. -name 'pvc-*'; losetup --list | grep -F \"$PWD\" || true"), "");
    life.has_crashed()
}

/// `reset` makes the pool or device new again.
fn crash_everywhere(node: &mut Node, declaration: ConfigureRequest, reset: impl Fn(&Node)) {
    let declaration = ConfigureRequest { node: NAME.into(), ..declaration };
    let crashes = |point: &usize| {
        node.kill();
        node.sh("rm -rf ../state");
        reset(node);
        node.start_doomed(*point);
        live(&mut Life::new(node, |_| ()), &declaration)
    };
    let points = (1..).take_while(crashes).count();
    println!("{points} crash points");
    assert!(points > 20, "only {points} crash points: is this a release build?");
}

fn in_a_pool(layout: Layout) {
    let mut node = Node::start();
    let pools = vec![PoolSpec { layout: layout.into(), ..spec(&node.tmpfs("disk", 16)) }];
    crash_everywhere(&mut node, ConfigureRequest { pools, ..Default::default() }, |node| _ = node.sh("rm -rf disk/*"));
}

#[test]
fn a_directory_survives_a_crash_at_any_point() {
    in_a_pool(Layout::Directory);
}

#[test]
fn an_image_survives_a_crash_at_any_point() {
    in_a_pool(Layout::Image);
}

#[test]
fn a_dedicated_disk_survives_a_crash_at_any_point() {
    in_a_pool(Layout::Dedicated);
}

#[test]
fn an_enrolled_device_survives_a_crash_at_any_point() {
    let mut rack = Rack::new(&[2]);
    let path = rack.path("links/*").display().to_string();
    let devices = vec![DeviceSpec { storage: "raw".into(), path, cleanup: None }];
    let device = &rack.loops[0];
    crash_everywhere(&mut rack.node, ConfigureRequest { devices, ..Default::default() }, |_| device.mark());
    assert!(device.is_zeroed());
}
