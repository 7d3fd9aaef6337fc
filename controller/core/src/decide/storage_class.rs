//! Making the StorageClass match its LocalStorage, without ever overwriting someone else's.

use berth_api::{
    LocalStorage,
    names::{PROVISIONER, STORAGE, k8s},
};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Resource, ResourceExt, core::ObjectMeta};

use crate::{objects::Class, state::ClusterState};

#[derive(Debug, PartialEq)]
pub enum Step {
    Nothing,
    Create,
    Update(Class),
    /// Berth made the class for an earlier LocalStorage of this name. Deleting a class affects no volume.
    Replace(Class),
    /// The class cannot be made to match. This has the cause and the remedy.
    Conflict(String),
}

pub fn manifest(storage: &LocalStorage) -> StorageClass {
    let spec = &storage.spec.storage_class;
    let annotations = [(STORAGE.into(), storage.name_any()), (k8s::DEFAULT_CLASS.into(), spec.is_default.to_string())];
    StorageClass {
        metadata: ObjectMeta {
            name: Some(storage.class_name()),
            annotations: Some(annotations.into()),
            owner_references: storage.owner_ref(&()).map(|owner| vec![owner]),
            ..Default::default()
        },
        provisioner: PROVISIONER.into(),
        reclaim_policy: Some(spec.reclaim_policy.to_string()),
        volume_binding_mode: Some(spec.volume_binding_mode.to_string()),
        allow_volume_expansion: Some(spec.allow_volume_expansion),
        mount_options: Some(spec.mount_options.clone()),
        ..Default::default()
    }
}

pub fn decide(state: &ClusterState, storage: &LocalStorage) -> Step {
    let name = storage.class_name();
    let wanted = Class::from_object(manifest(storage));
    let Some(class) = state.classes.get(&name) else { return Step::Create };
    let conflict = |why: String| Step::Conflict(format!("StorageClass {name} {why}"));
    if class.provisioner != PROVISIONER {
        return conflict(format!(
            "belongs to the provisioner {}: delete it, or use another class name",
            class.provisioner
        ));
    }
    if class.storage != wanted.storage {
        if let Some((_, other)) = state.storage_of(&name) {
            return conflict(format!("belongs to LocalStorage {}: use another class name", other.name_any()));
        }
        if let Some(unreadable) = class.storage.as_ref().and_then(|other| state.unreadable.get::<LocalStorage>(other)) {
            return conflict(format!("belongs to another LocalStorage. {unreadable}"));
        }
    }
    if class.owner.is_some() && class.owner != wanted.owner {
        return Step::Replace(class.clone());
    }
    if !class.matches(storage) {
        let policy = &class.reclaim_policy;
        let mode = class.binding_mode.map_or("an unknown binding mode".into(), |mode| mode.to_string());
        return conflict(format!("has {policy} and {mode}, which cannot change: delete it, and Berth makes it anew"));
    }
    let mutable =
        |class: &Class| (class.storage.clone(), class.mount_options.clone(), class.is_default, class.expandable);
    if mutable(class) == mutable(&wanted) { Step::Nothing } else { Step::Update(class.clone()) }
}
