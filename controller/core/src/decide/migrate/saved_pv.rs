//! The PV that a move saves before it deletes it, and the one that it creates from that.

use berth_api::{
    Direction, MovedVolume,
    names::{self, k8s},
};
use berth_shared::ids::Uid;
use k8s_openapi::{
    api::core::v1::{LocalVolumeSource, PersistentVolume},
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta},
};
use kube::ResourceExt;
use serde_json::json;

use crate::{
    decide::pv_manifest::node_affinity,
    objects::{AgentVolume, Move, Pv},
    state::ClusterState,
};

/// The PV as JSON, without what the API server sets.
pub fn save(live: &PersistentVolume) -> String {
    let ObjectMeta { name, labels, annotations, mut finalizers, owner_references, .. } = live.metadata.clone();
    // Kubernetes removes its own once the claim is gone, and gives it to each new PV.
    finalizers.iter_mut().for_each(|finalizers| finalizers.retain(|finalizer| finalizer != k8s::PV_PROTECTION));
    let metadata = ObjectMeta { name, labels, annotations, finalizers, owner_references, ..Default::default() };
    json!(PersistentVolume { metadata, spec: live.spec.clone(), status: None }).to_string()
}

pub fn load(volume: &MovedVolume) -> Option<PersistentVolume> {
    serde_json::from_str(volume.saved_persistent_volume.as_ref()?).ok()
}

/// The saved PV as the controller kept it while it existed.
pub fn as_cached(volume: &MovedVolume) -> Option<Pv> {
    let mut saved = load(volume)?;
    saved.metadata.uid = Some(volume.persistent_volume_uid.to_string());
    saved.metadata.resource_version = Some(String::new());
    Pv::from_object(saved)
}

/// The saved PV, changed to name the copy at the destination.
pub fn redirect(state: &ClusterState, volume: &MovedVolume, copy: &AgentVolume) -> Result<String, String> {
    let destination = &volume.destination;
    let node = state.nodes.get(&destination.node).ok_or("the destination's Node is gone")?;
    let hostname = state.nodes.unique_hostname(node).map_err(|why| format!("node {}: {why}", destination.node))?;
    let pool = state.agents.last_known_pool(&copy.location).ok_or("the destination's pool is gone")?;
    let copy = copy.to_proto(&volume.id);
    let mut pv = load(volume).ok_or("the saved PersistentVolume cannot be read")?;

    let annotations = pv.annotations_mut();
    for outdated in [names::IMPORT, names::IMPORTED_FROM, names::ADOPTED_FROM, names::DEVICE_IDENTIFIERS] {
        annotations.remove(outdated);
    }
    annotations.insert(names::NODE.into(), destination.node.clone());
    annotations.insert(names::POOL_ID.into(), destination.pool_id.to_string());
    annotations.insert(names::POOL_PATH.into(), pool.path.clone());
    annotations.insert(names::SIZE_ENFORCED.into(), copy.size_enforced.to_string());
    if let Some(device) = pool.device.as_ref().filter(|device| !device.identifiers.is_empty()) {
        annotations.insert(names::DEVICE_IDENTIFIERS.into(), json!(device.identifiers).to_string());
    }
    if let Some(label) = pv.labels_mut().get_mut(k8s::HOSTNAME) {
        label.clone_from(hostname);
    }

    let spec = pv.spec.get_or_insert_default();
    let properties = copy.layout().properties();
    if properties.takes_whole_disk && !properties.volume_is_device {
        let size = berth_shared::bytes::Bytes(copy.size_bytes);
        spec.capacity = Some([("storage".into(), Quantity(size.to_quantity()))].into());
    }
    spec.host_path = None;
    spec.local =
        Some(LocalVolumeSource { path: copy.path, fs_type: spec.local.take().and_then(|local| local.fs_type) });
    spec.node_affinity = Some(node_affinity(hostname));
    Ok(json!(pv).to_string())
}

/// The PV to create after the decision. Its annotations tell the volume's reconciler what to commit or unseal.
pub fn manifest(the_move: &Move, volume: &MovedVolume) -> Option<PersistentVolume> {
    let mut pv = load(volume)?;
    let annotations = pv.annotations_mut();
    annotations.insert(names::MOVED_BY.into(), the_move.uid.to_string());
    annotations.remove(names::REPLACES);
    if the_move.decision() == Some(Direction::Back) {
        annotations.insert(names::REPLACES.into(), volume.persistent_volume_uid.to_string());
    }
    Some(pv)
}

pub fn has_uid(pv: &PersistentVolume, uid: &Uid) -> bool {
    pv.metadata.uid.as_deref() == Some(uid.as_str())
}
