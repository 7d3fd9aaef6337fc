//! A node's files as a golden file, and what every scenario checks of an agent that starts on them.

use std::{fs, fs::File, path::Path};

use berth_shared::proto::{volume::Quota, *};
use serde_json::{Value, json};

use crate::{
    agent::{node::TestNode, requests::NODE_NAME},
    file_tree,
    golden::{Release, regressions},
    runtime::block_on,
    wait::until,
};

/// Stands for the scratch folder.
const SCRATCH: &str = "${NODE}";

pub struct GoldenNode<'a> {
    release: &'a Release,
    name: String,
    tree: String,
}

fn scratch(node: &TestNode) -> &str {
    node.dir.path().to_str().unwrap()
}

/// Stops the agent, and returns its state and all below its root.
pub fn pack(node: &mut TestNode) -> String {
    node.kill();
    file_tree::pack(node.dir.path(), &["root", "state"]).replace(scratch(node), SCRATCH)
}

/// No wipe works on a volume while its folder is locked.
pub fn hold_wipe(folder: &Path) -> File {
    let folder = File::open(folder).unwrap();
    folder.lock().unwrap();
    folder
}

/// Gives the agent the cleanup script `scrub`, from its next start on. It notes its targets in `../scrubbed`.
pub fn allow_script(node: &mut TestNode) {
    let command = json!(["sh", "-c", "echo $LOCAL_PV_FILESYSTEM$LOCAL_PV_BLKDEVICE >>$0/scrubbed", node.dir.path()]);
    node.environment.push(("BERTH_CLEANUP_SCRIPTS", json!({"scrub": command}).to_string()));
}

pub fn scrub() -> Cleanup {
    Cleanup {
        method: CleanupMethod::Script.into(),
        script: "scrub".into(),
        stall_timeout_seconds: 600,
        ..Default::default()
    }
}

pub fn import(node: &TestNode, pool_id: &str, claim: &str, path: &str) {
    let request = ImportRequest {
        node: NODE_NAME.into(),
        pool_id: pool_id.into(),
        volume_id: format!("pvc-{claim}"),
        pv_uid: format!("pv-{claim}"),
        claim: Some(Claim { namespace: "db".into(), name: format!("data-{claim}"), uid: claim.into() }),
        size_bytes: 1 << 20,
        path: path.into(),
        ..Default::default()
    };
    block_on(node.client().import(request)).unwrap();
}

#[track_caller]
pub fn volume(node: &TestNode, claim: &str) -> Volume {
    node.info().volumes.into_iter().find(|volume| volume.id == format!("pvc-{claim}")).expect(claim)
}

#[track_caller]
pub fn await_no_wipes(node: &TestNode) {
    until("the wipes are complete", || node.volumes(), |all| all.iter().all(|v| v.state() != VolumeState::Wiping));
}

/// Those parts of GetInfo that follow from the files.
fn describe(info: &Info) -> Value {
    let pool = |pool: &Pool| {
        let filesystem = pool.filesystem.as_ref().map(|fs| {
            json!({"reservedPercent": fs.reserved_bytes * 100 / fs.size_bytes, "overcommitted": fs.available_bytes > fs.size_bytes})
        });
        let device = pool.device.as_ref().map(|device| {
            json!({"identity": device.identity, "availableBytes": device.available_bytes, "enrolToken": device.enrol_token})
        });
        json!({
            "id": pool.id, "path": pool.path, "storage": pool.storage, "state": pool.state().as_str_name(),
            "layout": pool.layout().as_str_name(), "allocatedBytes": pool.allocated_bytes,
            "sizesEnforced": pool.sizes_enforced, "filesystem": filesystem, "device": device,
        })
    };
    let volume = |volume: &Volume| {
        let claim = volume.claim.as_ref().map(|claim| format!("{}/{} {}", claim.namespace, claim.name, claim.uid));
        let quota = volume.quota.map(|quota| match quota {
            Quota::ProjectId(id) => json!({"projectId": id}),
            Quota::QgroupId(id) => json!({"qgroupId": id}),
        });
        json!({
            "id": volume.id, "poolId": volume.pool_id, "state": volume.state().as_str_name(), "claim": claim,
            "sizeBytes": volume.size_bytes, "pvUid": volume.pv_uid, "path": volume.path, "quota": quota,
            "layout": volume.layout().as_str_name(), "sizeEnforced": volume.size_enforced, "block": volume.block,
            "fsType": volume.fs_type,
        })
    };
    json!({
        "capabilities": info.capabilities,
        "pools": Vec::from_iter(info.pools.iter().chain(&info.devices).map(pool)),
        "volumes": Vec::from_iter(info.volumes.iter().map(volume)),
    })
}

impl<'a> GoldenNode<'a> {
    pub fn new(release: &'a Release, scenario: &str, record: impl FnOnce() -> String) -> Self {
        let name = format!("agent/{scenario}");
        Self { release, tree: release.file(&format!("{name}.txt"), record), name }
    }

    /// Restarts the agent on these files. The wipes among them go on once the result is dropped.
    #[must_use]
    pub fn restore(&self, node: &mut TestNode) -> Vec<File> {
        node.kill();
        node.sh("rm -r ../state");
        file_tree::unpack(node.dir.path(), &self.tree.replace(SCRATCH, scratch(node)));
        let wiping = file_tree::entries(&self.tree).filter_map(|(head, _)| head[0].strip_suffix("/wiping.json"));
        let held = wiping.map(|folder| hold_wipe(&node.dir.path().join(folder))).collect();
        node.restart();
        held
    }

    /// Asserts that the agent says of the files all that the release's agent said.
    #[track_caller]
    pub fn assert_understood(&self, node: &TestNode) {
        let (file, now) = (format!("{}.info.json", self.name), format!("{:#}", describe(&node.info())));
        let now = now.replace(scratch(node), SCRATCH);
        let [old, new] =
            [self.release.file(&file, || now.clone()), now].map(|json| serde_json::from_str(&json).unwrap());
        self.release.assert_unbroken(&file, &regressions("info", &old, &new));
    }

    /// Asserts that the files of this name, which the agent has written anew, have lost nothing but their old sizes.
    #[track_caller]
    pub fn assert_rewritten_whole(&self, node: &TestNode, name: &str) {
        let files = Vec::from_iter(file_tree::entries(&self.tree).filter(|(head, _)| head[0].ends_with(name)));
        assert!(!files.is_empty(), "there is no {name}");
        for (head, text) in files {
            let now = fs::read_to_string(node.dir.path().join(head[0])).unwrap().replace(scratch(node), SCRATCH);
            let [mut old, new] = [text, &now].map(|json| serde_json::from_str::<Value>(json).unwrap());
            old.as_object_mut().unwrap().remove("sizeBytes");
            self.release.assert_unbroken(&format!("{}.txt", self.name), &regressions(head[0], &old, &new));
        }
    }
}
