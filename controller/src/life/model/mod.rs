//! A seeded model test. Two leaders make the real decisions from stale caches and call real agents, while people act,
//! processes die, and calls are lost or arrive twice. The promises are checked after every step.
//!
//! `BERTH_MODEL_SEEDS=FIRST..END` runs other seeds. A failure prints its seed and its steps.

mod host;
mod leader;
mod people;
mod promises;
mod store;

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::fs::MetadataExt,
    time::{Duration, Instant},
};

use berth_shared::{
    bytes::Bytes,
    ids::{Uid, VolumeId},
    proto,
};
use fastrand::Rng;
use host::{Call, Host};
use k8s_openapi::jiff::Timestamp;
use leader::Leader;
use serde_json::{from_value, json};
use store::Store;
use tempfile::TempDir;

use super::{
    clock::Now,
    decide::{Action, decide},
};
use crate::{api::names::PROVISIONER, model::Class};

/// Of both `cleanup` and `lostNodes`.
const DELAY: Duration = Duration::from_secs(600);
const WINDOW: Duration = Duration::from_secs(1 << 30);
const STEPS: usize = 1200;

struct Model {
    random: Rng,
    store: Store,
    hosts: Vec<Host>,
    leaders: [Leader; 2],
    /// Calls that will arrive late, or again.
    late_calls: Vec<(String, Call)>,
    is_calm: bool,
    /// A bit for each deed that never happens in this run. A long outage, say, needs one in which no Node returns.
    spared: u64,
    started: Instant,
    elapsed: Duration,
    /// Of each pool, and of a claim.
    capacity: u64,
    unit: Bytes,
    /// The volumes that tenants have written to, by host and ID, with the UID in their record.
    data: BTreeMap<(usize, String), String>,
    wiped: usize,
    /// The UIDs under which data may be destroyed.
    given_up: BTreeSet<String>,
    /// The volumes that someone has kept, restored or adopted, which may therefore end as orphans.
    excused: BTreeSet<VolumeId>,
    released_since: BTreeMap<Uid, Duration>,
    gone_since: BTreeMap<String, Duration>,
    acted_on: BTreeSet<String>,
    log: Vec<String>,
    scratch: TempDir,
}

impl Model {
    fn new(seed: u64) -> Self {
        // Flushes cost nothing in memory.
        let scratch = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let mut model = Self {
            random: Rng::with_seed(seed),
            store: Store::default(),
            hosts: ["a", "b"].map(|name| Host::new(scratch.path(), name)).into(),
            leaders: Default::default(),
            late_calls: Vec::new(),
            is_calm: true,
            spared: Rng::with_seed(!seed).u64(..),
            started: Instant::now(),
            elapsed: Duration::ZERO,
            capacity: 0,
            unit: Bytes::ZERO,
            data: BTreeMap::new(),
            wiped: 0,
            given_up: BTreeSet::new(),
            excused: BTreeSet::new(),
            released_since: BTreeMap::new(),
            gone_since: BTreeMap::new(),
            acted_on: BTreeSet::new(),
            log: vec![format!("seed {seed}")],
            scratch,
        };
        ["a", "b"].into_iter().for_each(|name| model.register(name));
        model.store.commit();
        (0..2).for_each(|leader| model.start_leader(leader));
        let filesystem = model.hosts[0].info().pools.remove(0).filesystem.unwrap();
        (model.capacity, model.unit) = (filesystem.size_bytes, Bytes(filesystem.available_bytes / 9 * 2));
        model
    }

    fn start_leader(&mut self, n: usize) {
        let mut leader = Leader::default();
        let owner = self.scratch.path().metadata().unwrap();
        let spec = json!({
            "localPath": ["/each/agent/has/its/own"],
            "requireMount": false,
            "storageClass": {"volumeBindingMode": "Immediate"},
            "volumes": {"uid": owner.uid(), "gid": owner.gid(), "quota": "Disabled"},
            "capacity": {"reservePercent": 0},
            "cleanup": {"delay": "10m"},
            "lostNodes": {"action": "Delete", "delay": "10m", "window": "99999h"},
        });
        leader.world.set_storage("fast".into(), from_value(json!({"metadata": {"name": "fast"}, "spec": spec})).ok());
        let class = Class {
            provisioner: PROVISIONER.into(),
            storage: Some("fast".into()),
            reclaim_policy: "Delete".into(),
            binding_mode: "Immediate".into(),
            ..Class::default()
        };
        leader.world.set_class("fast".into(), Some(class));
        self.leaders[n] = leader;
        self.catch_up(n);
    }

    fn catch_up(&mut self, leader: usize) {
        (0..4).for_each(|kind| self.leaders[leader].watch(&self.store, kind, usize::MAX));
        (0..self.hosts.len()).for_each(|host| self.greet(leader, host));
    }

    fn greet(&mut self, leader: usize, host: usize) {
        let (world, host) = (&mut self.leaders[leader].world, &mut self.hosts[host]);
        let mut declaration = world.declaration(&host.name);
        declaration.pools.iter_mut().for_each(|pool| pool.path = host.pool().display().to_string());
        host.call(Call::Configure(declaration), false);
        world.set_inventory(&host.name, host.info());
    }

    /// No request, and no cache, lags by minutes.
    fn pass_time(&mut self, time: Duration) {
        self.late_calls.clear();
        for leader in 0..2 {
            self.leaders[leader].tasks.clear();
            self.catch_up(leader);
            self.volume_ids(leader).iter().for_each(|id| _ = self.now(leader, id));
        }
        self.gone_since.retain(|node, _| !self.store.now.nodes.contains_key(node));
        self.elapsed += time;
    }

    fn call(&mut self, node: &str, call: &Call) -> Option<proto::Volume> {
        let fate = if self.is_calm { u8::MAX } else { self.random.u8(..24) };
        self.late_calls.extend((fate < 3).then(|| (node.into(), call.clone())));
        let host = self.hosts.iter_mut().find(|host| host.name == node).filter(|_| fate != 0)?;
        host.call(call.clone(), fate == 3).filter(|_| fate != 4)
    }

    fn volume_ids(&self, leader: usize) -> BTreeSet<VolumeId> {
        let world = &self.leaders[leader].world;
        let stored = world.agents.values().flat_map(|agent| &agent.volumes);
        stored.chain(world.pvs.keys()).chain(&world.pending).chain(self.leaders[leader].tasks.keys()).cloned().collect()
    }

    fn now(&mut self, leader: usize, id: &VolumeId) -> Now {
        let Leader { world, clocks, .. } = &mut self.leaders[leader];
        clocks.entry(id.clone()).or_default().read(
            world,
            id,
            self.started + self.elapsed,
            Timestamp::UNIX_EPOCH + self.elapsed,
        )
    }

    fn decide(&mut self, leader: usize, id: &VolumeId) -> Action {
        let now = self.now(leader, id);
        decide(&self.leaders[leader].world, id, now)
    }

    /// Makes the next request of a volume's task, deciding first if it has none.
    fn work(&mut self, leader: usize, id: &VolumeId) {
        let mut steps = self.leaders[leader].tasks.remove(id).unwrap_or_else(|| {
            let action = self.decide(leader, id);
            let name: String = format!("{action:?}").chars().take(24).collect();
            let steps = leader::steps(&mut self.leaders[leader].world, leader, id, action);
            self.log.extend((!steps.is_empty()).then(|| format!("leader {leader} decides for {id}: {name}")));
            steps.into()
        });
        if let Some(step) = steps.pop_front() {
            let goes_on = step(self);
            self.log.push(format!("leader {leader} makes a request for {id}: {goes_on}, {} left", steps.len()));
            self.leaders[leader].tasks.extend((goes_on && !steps.is_empty()).then(|| (id.clone(), steps)));
        }
    }

    fn step(&mut self) {
        // The second leader is one that has yet to notice that it is deposed.
        let leader = usize::from(self.random.u8(..4) == 0);
        match self.random.u8(..100) {
            0..8 => {
                let deed = self.act();
                self.log.extend(deed);
            }
            8..19 => self.store.bind(),
            19..29 => self.leaders[leader].watch(&self.store, self.random.usize(..4), self.random.usize(1..9)),
            29..33 => {
                let host = self.random.usize(..2);
                self.greet(leader, host)
            }
            33..41 => self.catch_up(0),
            41 if self.random.bool() => self.start_leader(leader),
            42 | 43 if !self.late_calls.is_empty() => {
                let (node, call) = self.late_calls.swap_remove(self.random.usize(..self.late_calls.len()));
                self.log.push(format!("a late call: {call:?}"));
                self.call(&node, &call);
            }
            _ => {
                let ids = self.volume_ids(leader);
                self.random.choice(ids).into_iter().for_each(|id| self.work(leader, &id))
            }
        }
        self.store.commit();
        self.check_safety();
    }

    fn come_to_rest(&mut self) {
        self.is_calm = true;
        for n in 0..self.hosts.len() {
            let name = self.hosts[n].name.clone();
            (!self.hosts[n].is_mounted).then(|| self.hosts[n].remount());
            (!self.store.now.nodes.contains_key(&name)).then(|| self.register(&name));
        }
        for _ in 0..12 {
            self.store.bind();
            self.store.commit();
            self.check_safety();
            self.pass_time(DELAY);
            for id in self.volume_ids(0) {
                while {
                    self.work(0, &id);
                    self.store.commit();
                    self.check_safety();
                    self.leaders[0].tasks.contains_key(&id)
                } {}
            }
        }
        self.catch_up(0);
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}\nin {}", self.log.join("\n"), self.log[0]);
        }
    }
}

#[test]
fn the_promises_hold_whatever_happens() {
    let seeds = std::env::var("BERTH_MODEL_SEEDS").unwrap_or("0..40".into());
    let (first, end) = seeds.split_once("..").expect("BERTH_MODEL_SEEDS is FIRST..END");
    let mut wiped = 0;
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let mut model = Model::new(seed);
        model.is_calm = false;
        (0..STEPS).for_each(|_| model.step());
        model.come_to_rest();
        model.check_rest();
        wiped += model.wiped;
    }
    assert!(wiped > 0, "no volume lived to its end");
    println!("{wiped} volumes with data were wiped");
}
