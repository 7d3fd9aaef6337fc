//! Writing a LocalStorage's status.

use berth_api::LocalStorage;
use berth_core::{decide::storage_status, errors::ApiError};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use crate::context::Context;

/// `class_problem` says why the StorageClass is not as it should be.
pub async fn apply(context: &Context, storage: &LocalStorage, class_problem: Option<String>) -> Result<(), ApiError> {
    let status = storage_status::decide(&context.state.read(), storage, class_problem, context.clock.timestamp());
    if storage.status.as_ref() != Some(&status) {
        let api = context.kubernetes.all::<LocalStorage>();
        let patch = Patch::Merge(json!({"metadata": {"uid": storage.metadata.uid}, "status": status}));
        context.kubernetes.send(api.patch_status(&storage.name_any(), &PatchParams::default(), &patch)).await?;
    }
    Ok(())
}
