//! Writing a LocalStorage's StorageClass.

use berth_api::LocalStorage;
use berth_core::{
    decide::storage_class::{self, Step},
    errors::ApiError,
};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use serde_json::json;

use crate::{clients::kubernetes::Kubernetes, durable_step::DurableStep};

pub async fn apply(kubernetes: &Kubernetes, storage: &LocalStorage, step: &Step) -> Result<(), ApiError> {
    let api = kubernetes.all::<StorageClass>();
    let name = storage.class_name();
    let manifest = storage_class::manifest(storage);
    match step {
        Step::Nothing | Step::Conflict(_) => return Ok(()),
        Step::Update(class) => {
            let patch = Patch::Merge(json!({
                "metadata": {"resourceVersion": class.resource_version, "annotations": manifest.metadata.annotations},
                "mountOptions": manifest.mount_options,
                "allowVolumeExpansion": manifest.allow_volume_expansion,
            }));
            kubernetes.send(api.patch(&name, &PatchParams::default(), &patch)).await?;
            return Ok(());
        }
        Step::Replace(class) => {
            let same =
                Preconditions { uid: Some(class.uid.clone()), resource_version: Some(class.resource_version.clone()) };
            kubernetes.send(api.delete(&name, &DeleteParams::default().preconditions(same))).await?;
            DurableStep::DeleteOldClass.done();
        }
        Step::Create => {}
    }
    kubernetes.send(api.create(&PostParams::default(), &manifest.into())).await?;
    DurableStep::CreateClass.done();
    Ok(())
}
