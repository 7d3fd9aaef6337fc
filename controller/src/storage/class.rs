//! Making the StorageClass match its LocalStorage, without ever overwriting someone else's.

use berth_shared::crash;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{
    Resource, ResourceExt,
    api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions},
};
use serde_json::json;

use crate::{
    api::{
        LocalStorage,
        names::{PROVISIONER, STORAGE, k8s},
    },
    kubernetes::{ApiError, Kubernetes},
    model::Class,
    world::World,
};

#[derive(Debug, PartialEq)]
pub enum Step {
    Nothing,
    Create,
    Update(Class),
    /// Berth made the class for an earlier LocalStorage of this name. Deleting a class affects no volume.
    Replace(Class),
    Conflict(String),
}

fn wanted(storage: &LocalStorage) -> StorageClass {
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
        reclaim_policy: Some(format!("{:?}", spec.reclaim_policy)),
        volume_binding_mode: Some(format!("{:?}", spec.volume_binding_mode)),
        allow_volume_expansion: Some(spec.allow_volume_expansion),
        mount_options: Some(spec.mount_options.clone()),
        ..Default::default()
    }
}

pub fn decide(storage: &LocalStorage, world: &World) -> Step {
    let (name, wanted) = (storage.class_name(), Class::from_object(wanted(storage)));
    let Some(class) = world.classes.get(&name) else { return Step::Create };
    let conflict = |why: String| Step::Conflict(format!("StorageClass {name} {why}"));
    if class.provisioner != PROVISIONER {
        return conflict(format!(
            "belongs to the provisioner {}: delete it, or use another class name",
            class.provisioner
        ));
    }
    if let Some((_, other)) = world.storage_of(&name).filter(|_| class.storage != wanted.storage) {
        return conflict(format!("belongs to LocalStorage {}: use another class name", other.name_any()));
    }
    let other_owner = class.storage.as_ref().filter(|_| class.storage != wanted.storage);
    if let Some(unreadable) = other_owner.and_then(|owner| world.unreadable::<LocalStorage>(owner)) {
        return conflict(format!("belongs to another LocalStorage. {unreadable}"));
    }
    if class.owner.is_some() && class.owner != wanted.owner {
        return Step::Replace(class.clone());
    }
    if !class.suits(storage) {
        let (policy, mode) = (&class.reclaim_policy, &class.binding_mode);
        return conflict(format!("has {policy} and {mode}, which cannot change: delete it, and Berth makes it anew"));
    }
    let mutable =
        |class: &Class| (class.storage.clone(), class.mount_options.clone(), class.is_default, class.expandable);
    if mutable(class) == mutable(&wanted) { Step::Nothing } else { Step::Update(class.clone()) }
}

pub async fn apply(kubernetes: &Kubernetes, storage: &LocalStorage, step: &Step) -> Result<(), ApiError> {
    let (api, name, wanted) = (kubernetes.all::<StorageClass>(), storage.class_name(), wanted(storage));
    match step {
        Step::Nothing | Step::Conflict(_) => return Ok(()),
        Step::Update(class) => {
            let metadata =
                json!({"resourceVersion": class.resource_version, "annotations": wanted.metadata.annotations});
            let patch = Patch::Merge(
                json!({"metadata": metadata, "mountOptions": wanted.mount_options, "allowVolumeExpansion": wanted.allow_volume_expansion}),
            );
            return kubernetes.send(api.patch(&name, &PatchParams::default(), &patch)).await.map(drop);
        }
        Step::Replace(class) => {
            let same =
                Preconditions { uid: Some(class.uid.clone()), resource_version: Some(class.resource_version.clone()) };
            kubernetes.send(api.delete(&name, &DeleteParams::default().preconditions(same))).await?;
            crash::point("delete the old class");
        }
        Step::Create => {}
    }
    kubernetes.send(api.create(&PostParams::default(), &wanted.into())).await.map(|_| crash::point("create the class"))
}
