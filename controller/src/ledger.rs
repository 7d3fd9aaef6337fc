//! Reading and writing the ledger, and keeping what it says of Nodes and disks current.

use std::{sync::Arc, time::Duration};

use berth_shared::{crash, retry::Backoff, text};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use serde_json::json;

use crate::{
    api::names::{self, ledger::NAME},
    context::Context,
    kubernetes::ApiError,
    model::{Ledger, LedgerChanges},
    workers::Bell,
};

pub async fn read(Context { kubernetes, options, .. }: &Context) -> Result<Ledger, ApiError> {
    let found = kubernetes.get(&kubernetes.within::<ConfigMap>(&options.namespace), NAME).await?;
    Ok(found.map(Ledger::from_object).unwrap_or_default())
}

/// Fails if the ledger is no longer the one that was `seen`.
pub async fn write(context: &Context, seen: &Ledger, changes: LedgerChanges) -> Result<(), ApiError> {
    let (kubernetes, api) = (&context.kubernetes, context.kubernetes.within::<ConfigMap>(&context.options.namespace));
    if let Some(version) = &seen.resource_version {
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version}, "data": changes}));
        kubernetes.send(api.patch(NAME, &PatchParams::default(), &patch)).await?;
    } else {
        let labels = Some([(names::PART_OF.0.into(), names::PART_OF.1.into())].into());
        let object = ConfigMap {
            metadata: ObjectMeta { name: Some(NAME.into()), labels, ..Default::default() },
            data: Some(changes.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()),
            ..Default::default()
        };
        kubernetes.send(api.create(&PostParams::default(), &object.into())).await?;
    }
    crash::point("write the ledger");
    Ok(())
}

pub async fn keep_current(context: Arc<Context>, mut bell: Bell<()>) {
    let mut backoff = Backoff::up_to(Duration::from_secs(30));
    loop {
        let (seen, changes) = {
            let world = context.cache.read();
            (world.ledger.clone(), world.ledger_changes())
        };
        if changes.is_empty() {
            if bell.finish() {
                return;
            }
            continue;
        }
        if let Some(error) = write(&context, &seen, changes).await.err().filter(|error| !error.is_stale()) {
            tracing::warn!(error = text::chain(&error), "cannot update the ConfigMap {NAME}");
        }
        bell.wait_at_most(backoff.next_delay()).await;
    }
}
