//! The task of one LocalStorage. It keeps the StorageClass and the status current.

use std::{sync::Arc, time::Duration};

use berth_core::{
    decide::storage_class::{self, Step},
    errors::ApiError,
};
use berth_shared::{retry::Backoff, text};
use tokio::time::sleep;

use super::work_queue::Trigger;
use crate::{apply, context::Context};

/// The pause after each pass, so that a burst of claims causes only a few writes.
const REST: Duration = Duration::from_secs(1);

pub async fn run(context: Arc<Context>, mut trigger: Trigger<String>) {
    let mut backoff = Backoff::up_to(Duration::from_secs(30));
    loop {
        let result = reconcile(&context, &trigger.key).await;
        sleep(REST).await;
        match result {
            Ok(()) if trigger.try_finish() => return,
            Ok(()) => backoff.reset(),
            Err(error) => {
                if !error.is_stale() {
                    let error = text::chain(&error);
                    tracing::warn!(storage = trigger.key, error, "cannot update the class or status");
                }
                trigger.wait_at_most(backoff.next_delay()).await;
            }
        }
    }
}

async fn reconcile(context: &Context, name: &str) -> Result<(), ApiError> {
    let Some(storage) = context.state.read().storages.get(name).cloned() else { return Ok(()) };
    if storage.metadata.deletion_timestamp.is_some() {
        return Ok(());
    }
    let step = storage_class::decide(&context.state.read(), &storage);
    let written = apply::storage_class::apply(&context.kubernetes, &storage, &step).await;
    let class_problem = match (&written, step) {
        (Err(error), _) if error.is_stale() => return written,
        (Err(error), _) => Some(format!("cannot write the StorageClass: {}", text::chain(error))),
        (Ok(()), Step::Conflict(why)) => Some(why),
        (Ok(()), _) => None,
    };
    apply::storage_status::apply(context, &storage, class_problem).await?;
    written
}
