//! What users do with claims.

use berth_controller::api::names;
use berth_shared::bytes::Bytes;
use serde_json::{Value, json};

use crate::{
    api::{object::Object, request::Part},
    cluster::Cluster,
    manifests,
    objects::{claim_key, claims, pod_key},
};

/// Creates a claim of the usual size, with `changes` merged in. Returns `None` if the name is taken.
pub fn new_claim(cluster: &mut Cluster, name: &str, changes: &Value) -> Option<String> {
    let mut claim = manifests::claim(cluster.claim_size);
    json_patch::merge(&mut claim, changes);
    let claim = cluster.api.create(&claim_key(name), claim).ok()?;
    Some(format!("{name} {}", claim.uid()))
}

pub fn create_claim(cluster: &mut Cluster) -> Option<String> {
    let name = cluster.random_claim_name();
    let changes = if cluster.random.u8(..8) == 0 { keep() } else { json!({}) };
    Some(format!("{} {changes}", new_claim(cluster, &name, &changes)?))
}

pub fn delete_claim(cluster: &mut Cluster) -> Option<String> {
    let claim = cluster.random.choice(claims(&cluster.api))?;
    cluster.api.delete(&pod_key(&claim)).ok();
    cluster.api.delete(&claim_key(claim.name())).unwrap();
    Some(format!("{} {}", claim.name(), claim.uid()))
}

pub fn expand_claim(cluster: &mut Cluster) -> Option<String> {
    let claim = cluster.random.choice(claims(&cluster.api)).filter(|claim| claim.phase() == "Bound")?;
    let size = Bytes(claim.bytes("/spec/resources/requests/storage")) + cluster.claim_size;
    let patch = json!({"spec": {"resources": {"requests": {"storage": size.to_quantity()}}}});
    cluster.api.patch(&claim_key(claim.name()), Part::AllButStatus, &patch).unwrap();
    Some(format!("{} {}", claim.name(), claim.uid()))
}

pub fn keep_claim(cluster: &mut Cluster) -> Option<String> {
    let claim = cluster.random.choice(claims(&cluster.api))?;
    cluster.api.patch(&claim_key(claim.name()), Part::AllButStatus, &keep()).unwrap();
    Some(format!("{} {}", claim.name(), claim.uid()))
}

fn keep() -> Value {
    json!({"metadata": {"annotations": {names::KEEP: "true"}}})
}
