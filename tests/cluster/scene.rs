//! One test's own namespace, LocalStorage and disks, which are removed when it ends.

use std::{
    cell::RefCell,
    process::Command,
    sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
    time::{SystemTime, UNIX_EPOCH},
};

use serde_json::{Value, json};

use crate::{
    api::{self, PVS, STORAGES, create, get, harness, on_node, send, text},
    bay::NODE,
    objects::{self, Pv, with},
    support::{attempt, eventually, run, until},
};

/// Tests run side by side, but for those that disturb Berth or the nodes.
static CLUSTER: RwLock<()> = RwLock::new(());

pub struct Scene {
    /// Of the namespace, the LocalStorage and its class.
    pub name: String,
    undo: RefCell<Vec<Box<dyn FnOnce()>>>,
    _turn: (Option<RwLockReadGuard<'static, ()>>, Option<RwLockWriteGuard<'static, ()>>),
}

impl Scene {
    pub fn shared(name: &str) -> Self {
        Self::new(name, (Some(CLUSTER.read().unwrap_or_else(PoisonError::into_inner)), None))
    }

    pub fn alone(name: &str) -> Self {
        Self::new(name, (None, Some(CLUSTER.write().unwrap_or_else(PoisonError::into_inner))))
    }

    fn new(name: &str, turn: (Option<RwLockReadGuard<'static, ()>>, Option<RwLockWriteGuard<'static, ()>>)) -> Self {
        let name = format!("{name}-{:x}", SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() % 0x10000);
        create("/api/v1/namespaces", json!({"metadata": {"name": name}}));
        let scene = Self { name, undo: RefCell::default(), _turn: turn };
        eventually("the namespace takes pods", || !get(&scene.url("serviceaccounts/default")).is_null());
        scene
    }

    /// Runs when the test ends, however it ends, the last added first.
    pub fn finally(&self, undo: impl FnOnce() + 'static) {
        self.undo.borrow_mut().push(Box::new(undo));
    }

    pub fn finally_run(&self, mut command: Command) {
        self.finally(move || drop(attempt(&mut command)));
    }

    /// Unmounts what is then at this path of a node.
    pub fn finally_unmount(&self, node: &str, at: &str) {
        let mut unmount = harness(&["node", node, "sh", "-c", &crate::disk::tear_down_mount(at)]);
        self.finally(move || drop(until("the disk is unmounted", || attempt(&mut unmount), Result::is_ok)));
    }

    pub fn url(&self, rest: &str) -> String {
        format!("/api/v1/namespaces/{}/{rest}", self.name)
    }

    pub fn claim_url(&self, name: &str) -> String {
        self.url(&format!("persistentvolumeclaims/{name}"))
    }

    pub fn storage_url(&self) -> String {
        format!("{STORAGES}/{}", self.name)
    }

    /// The path of the default pool.
    pub fn pool(&self) -> String {
        format!("/var/lib/berth/pools/{}", self.name)
    }

    /// Creates a cluster-wide object that is deleted when the test ends.
    #[track_caller]
    pub fn own(&self, collection: &str, object: Value) -> Value {
        let url = format!("{collection}/{}", text(&object["metadata"]["name"]));
        self.finally(move || drop(send("DELETE", &url, &Value::Null)));
        create(collection, object)
    }

    /// A LocalStorage with the default pool, unless `spec` says otherwise.
    pub fn storage_object(&self, name: &str, spec: Value) -> Value {
        // The machine's own disk may be fuller than the default reserve allows.
        let spec = with(json!({"localPath": [self.pool()], "capacity": {"reservePercent": 0}}), spec);
        json!({"apiVersion": "storage.berth.dev/v1", "kind": "LocalStorage", "metadata": {"name": name}, "spec": spec})
    }

    /// Creates the LocalStorage and waits until so many nodes serve it.
    #[track_caller]
    pub fn storage(&self, nodes: u64, spec: Value) {
        self.own(STORAGES, self.storage_object(&self.name, spec));
        self.await_status("its nodes are ready", |status| status["nodes"]["ready"] == nodes);
    }

    #[track_caller]
    pub fn await_status(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        until(what, || get(&self.storage_url())["status"].clone(), holds)
    }

    /// Where a test mounts its disks on a node.
    pub fn disk(&self) -> String {
        format!("/mnt/{}", self.name)
    }

    pub fn disk_pool(&self) -> String {
        format!("{}/pool", self.disk())
    }

    /// Creates the LocalStorage on a disk of so many MiB on each node from the first on.
    #[track_caller]
    pub fn storage_on_disks(&self, mibs: &[u64], spec: Value) {
        let disk = self.disk();
        for (node, mib) in (1..).map(|n| format!("node-{n}")).zip(mibs) {
            self.finally_unmount(&node, &disk);
            on_node(&node, &format!("mkdir {disk}; mount -t tmpfs -o size={mib}M none {disk}"));
        }
        self.storage(mibs.len() as u64, with(json!({"localPath": [self.disk_pool()]}), spec));
    }

    #[track_caller]
    pub fn add_pod(&self, pod: Value) {
        create(&self.url("pods"), pod);
    }

    /// Where a pod runs, once it does.
    #[track_caller]
    pub fn node_of(&self, pod: &str) -> String {
        text(&self.await_running(pod)["spec"]["nodeName"])
    }

    #[track_caller]
    pub fn add_claim(&self, claim: Value) -> Value {
        create(&self.url("persistentvolumeclaims"), claim)
    }

    #[track_caller]
    pub fn await_bound(&self, claim: &str) -> Pv {
        let bound =
            until(&format!("{claim} is bound"), || get(&self.claim_url(claim)), |c| c["status"]["phase"] == "Bound");
        Pv(get(&format!("{PVS}/{}", text(&bound["spec"]["volumeName"]))))
    }

    /// A bound volume with data in it.
    #[track_caller]
    pub fn volume_on(&self, node: &str, claim: &str) -> Pv {
        self.add_claim(objects::claim_on(node, claim, &self.name));
        self.await_bound(claim).fill()
    }

    /// Takes a volume through its whole life. Berth has then had its turn on all that happened before.
    #[track_caller]
    pub fn cycle(&self, node: &str, claim: &str) {
        let pv = self.volume_on(node, claim);
        self.reclaim(claim, &pv);
    }

    /// Deletes a claim and checks that its data has gone by the time its PersistentVolume has.
    #[track_caller]
    pub fn reclaim(&self, claim: &str, pv: &Pv) {
        api::delete(&self.claim_url(claim));
        api::await_gone(&pv.url());
        assert!(pv.is_wiped());
    }

    #[track_caller]
    pub fn await_running(&self, pod: &str) -> Value {
        let runs = |pod: &Value| pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null();
        until(&format!("{pod} runs"), || get(&self.url(&format!("pods/{pod}"))), runs)
    }

    #[track_caller]
    pub fn exec(&self, pod: &str, script: &str) -> String {
        api::kubectl(&["exec", "-n", &self.name, pod, "--", "sh", "-ec", script])
    }

    /// Cuts the power of the node that has the devices. The scene's pods go too, as if they were to be replaced.
    pub fn power_off(&self) {
        self.finally(|| {
            attempt(&mut harness(&["on", NODE])).ok();
            api::await_berth();
        });
        run(&mut harness(&["off", NODE]));
        api::delete(&self.url("pods?gracePeriodSeconds=0"));
    }

    /// Asks for a volume on a node to be bound to a claim of this scene.
    pub fn adopt(&self, node: &str, volume: &Pv, claim: &str, token: &str) {
        let (url, key) = (api::node_url(node), format!("adopt.storage.berth.dev/{}", volume.name()));
        api::annotate(&url, &key, Some(&format!("{}/{claim}@{token}", self.name)));
        self.finally(move || drop(send("PATCH", &url, &json!({"metadata": {"annotations": {key: null}}}))));
    }

    /// Adopts a volume for a new claim, and returns its new PersistentVolume once the record has that one's UID.
    #[track_caller]
    pub fn readopt(&self, node: &str, volume: &Pv, claim: &str) -> Pv {
        self.adopt(node, volume, claim, &volume.uid());
        let is_new = |pv: &Value| pv["metadata"]["annotations"]["storage.berth.dev/adopted-from"] == volume.uid();
        let new = until("it has a new PV", || get(&volume.url()), is_new);
        self.add_claim(objects::claim(claim, &text(&new["spec"]["storageClassName"]), "1Mi"));
        let adopted = self.await_bound(claim);
        assert_eq!(adopted.name(), volume.name());
        adopted.await_recorded();
        adopted
    }

    /// A node beside the three, which is removed when the test ends.
    pub fn add_node(&self) -> String {
        let node = run(&mut harness(&["add-node"]));
        let name = node.clone();
        self.finally(move || {
            attempt(&mut harness(&["remove-node", &name])).ok();
            api::delete(&format!("{}?fieldSelector=spec.nodeName={name}&gracePeriodSeconds=0", api::BERTH_PODS));
            api::await_berth();
        });
        node
    }

    /// Forgets which nodes were acted on, now and when the test ends.
    pub fn clear_ledger(&self) {
        let clear = || drop(send("DELETE", api::LEDGER, &Value::Null));
        clear();
        self.finally(clear);
    }

    /// A StatefulSet whose one pod, `db-0`, prefers a node and has the claim `data-db-0` at `/data`.
    pub fn add_stateful_set(&self, class: &str, node: &str) {
        let mut pod = objects::preferring(node, objects::pod("db", &["data"]));
        pod["spec"]["volumes"].take();
        let labels = json!({"app": "db"});
        let spec = json!({
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod["spec"]},
            "volumeClaimTemplates": [objects::claim("data", class, "16Mi")],
        });
        create(
            &format!("/apis/apps/v1/namespaces/{}/statefulsets", self.name),
            json!({"metadata": {"name": "db"}, "spec": spec}),
        );
    }

    /// The names in the folder of volumes of a pool.
    pub fn volumes_in(&self, node: &str, pool: &str) -> Vec<String> {
        on_node(node, &format!("ls {pool}/volumes")).lines().map(Into::into).collect()
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        let remove = |url: &str| drop(send("DELETE", url, &Value::Null));
        for kind in ["statefulsets", "deployments", "replicasets"] {
            remove(&format!("/apis/apps/v1/namespaces/{}/{kind}", self.name));
        }
        remove(&self.url("pods"));
        remove(&self.url("persistentvolumeclaims"));
        remove(&format!("/api/v1/namespaces/{}", self.name));
        // One that fails must not stop the rest, nor abort a test that is already failing.
        let undone =
            self.undo.take().into_iter().rev().map(|undo| std::panic::catch_unwind(std::panic::AssertUnwindSafe(undo)));
        let failures = undone.filter(Result::is_err).count();
        assert!(failures == 0 || std::thread::panicking(), "cannot put the cluster back as it was");
    }
}
