//! Copying a claim's `keep` annotation to its PV.

use berth_api::names;
use berth_core::decide::keep::{self, RecordKeep};
use serde_json::json;

use super::{
    outcome::{Error, Outcome},
    requests::patch_pv,
};
use crate::{context::Context, durable_step::DurableStep};

pub async fn apply(context: &Context, RecordKeep { pv, kept_by }: &RecordKeep) -> Result<Outcome, Error> {
    let uid = kept_by.as_ref().map(|claim| &claim.uid);
    let patch = json!({"metadata": {"annotations": {names::KEPT_BY_CLAIM: uid}}});
    if patch_pv(context, DurableStep::RecordKeep, pv, patch).await?
        && let Some(claim) = kept_by
    {
        context.events.record(keep::recorded_event(&pv.id, claim));
    }
    Ok(Outcome::AwaitWatch)
}
