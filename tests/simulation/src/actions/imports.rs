//! Another provisioner's volumes, and the writes of `kubectl berth import`.

use std::{fs, sync::LazyLock};

use berth_controller::api::names::{self, import, k8s};
use berth_shared::bytes::Bytes;
use rustix::fs::{XattrFlags, setxattr};
use serde_json::json;

use crate::{
    api::{object::Object, request::Part},
    cluster::{Cluster, scratch_dir},
    manifests,
    objects::{STORAGE, claim_key, is_damaged, node_of, pv_key, pvs},
};

/// An import is not checked against the pool's free space, so these volumes are too small to count.
const SIZE: Bytes = Bytes(4096);

/// The agent marks an imported directory with an extended attribute that only root can set. Without root, each import
/// fails, and must say why.
pub fn can_import() -> bool {
    static CAN_MARK: LazyLock<bool> =
        LazyLock::new(|| setxattr(scratch_dir().path(), "trusted.probe", b"", XattrFlags::empty()).is_ok());
    *CAN_MARK
}

pub fn make_foreign_volume(cluster: &mut Cluster) -> Option<String> {
    let key = claim_key(&cluster.random_claim_name());
    let claim = cluster.api.create(&key, manifests::claim(SIZE)).ok()?;
    let name = format!("other-{}", claim.uid());
    cluster.api.patch(&key, Part::AllButStatus, &json!({"spec": {"volumeName": name}})).unwrap();
    let node = cluster.random_node();
    let path = node.disk.pool.join(&name);
    fs::create_dir(node.disk.locate(&path)).unwrap();
    let pv = manifests::foreign_pv(node.name, &path, SIZE, &claim);
    cluster.api.create(&pv_key(&name), pv).unwrap();
    Some(format!("{name} for {}", claim.name()))
}

pub fn import(cluster: &mut Cluster) -> Option<String> {
    let mut foreign = pvs(&cluster.api);
    foreign.retain(|pv| pv.annotation(k8s::PROVISIONED_BY) == Some(manifests::OTHER_PROVISIONER));
    let pv = cluster.random.choice(foreign).filter(|pv| !pv.is_deleting() && !is_damaged(pv))?;
    let node = cluster.nodes.iter().find(|node| node.name == node_of(&pv)).unwrap();
    let annotations = json!({
        k8s::PROVISIONED_BY: names::PROVISIONER,
        names::IMPORT: import::WANTED,
        names::STORAGE: STORAGE,
        names::NODE: node.name,
        names::POOL_ID: node.disk.pool_id()?,
        names::POOL_PATH: node.disk.pool,
        names::LAYOUT: "Directory",
        names::SIZE_ENFORCED: "false",
    });
    let patch = json!({"metadata": {"annotations": annotations, "finalizers": [k8s::PV_PROTECTION, names::FINALIZER]}});
    cluster.api.patch(&pv_key(pv.name()), Part::AllButStatus, &patch).unwrap();
    Some(pv.name().into())
}

pub fn undo(cluster: &mut Cluster) -> Option<String> {
    let mut imported = pvs(&cluster.api);
    imported.retain(|pv| matches!(pv.annotation(names::IMPORT), Some(import::WANTED | import::DONE)));
    let pv = cluster.random.choice(imported).filter(|pv| pv.phase() == "Bound" && !pv.is_deleting())?;
    let patch = json!({"metadata": {"annotations": {names::IMPORT: import::UNWANTED}}});
    cluster.api.patch(&pv_key(pv.name()), Part::AllButStatus, &patch).unwrap();
    Some(pv.name().into())
}
