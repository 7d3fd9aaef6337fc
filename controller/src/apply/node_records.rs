//! Reading and writing the ConfigMap `berth-nodes`.

use std::{sync::Arc, time::Duration};

use berth_api::names::{PART_OF, node_records::NAME};
use berth_core::{
    decide::node_records,
    objects::{NodeRecordChanges, NodeRecords},
};
use berth_shared::{retry::Backoff, text};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use serde_json::json;

use super::{outcome::Error, requests};
use crate::{context::Context, durable_step::DurableStep, runtime::work_queue::Trigger};

/// The task that keeps the ConfigMap current.
pub async fn run(context: Arc<Context>, mut trigger: Trigger<()>) {
    let mut backoff = Backoff::up_to(Duration::from_secs(30));
    loop {
        let (seen, changes) = {
            let state = context.state.read();
            (state.node_records.clone(), node_records::decide(&state))
        };
        if changes.is_empty() {
            if trigger.try_finish() {
                return;
            }
            continue;
        }
        if let Err(error) = write(&context, &seen, changes).await {
            tracing::warn!("{}", text::chain(&error));
        }
        trigger.wait_at_most(backoff.next_delay()).await;
    }
}

/// A live read.
pub async fn read(Context { kubernetes, settings, .. }: &Context) -> Result<NodeRecords, Error> {
    let found = kubernetes.get(&kubernetes.within::<ConfigMap>(&settings.namespace), NAME).await;
    let found = found.map_err(|error| Error::Api("read the ConfigMap berth-nodes", error))?;
    Ok(found.map(NodeRecords::from_object).unwrap_or_default())
}

/// Returns whether the write took effect. It does not if the ConfigMap is no longer the one that was `seen`.
pub async fn write(context: &Context, seen: &NodeRecords, changes: NodeRecordChanges) -> Result<bool, Error> {
    let api = context.kubernetes.within::<ConfigMap>(&context.settings.namespace);
    let step = DurableStep::WriteNodeRecords;
    if let Some(version) = &seen.resource_version {
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version}, "data": changes}));
        return requests::write(context, step, api.patch(NAME, &PatchParams::default(), &patch)).await;
    }
    let labels = Some([(PART_OF.0.into(), PART_OF.1.into())].into());
    let object = ConfigMap {
        metadata: ObjectMeta { name: Some(NAME.into()), labels, ..Default::default() },
        data: Some(changes.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()),
        ..Default::default()
    };
    requests::write(context, step, api.create(&PostParams::default(), &object.into())).await
}
