//! Keeping a volume's data when its claim or PV goes.

use berth_api::names;
use berth_core::{
    decide::retain,
    objects::{Pv, PvReclaimPolicy},
};
use serde_json::json;

use super::{
    outcome::{Error, Outcome},
    requests::patch_pv,
};
use crate::{context::Context, durable_step::DurableStep};

pub async fn set_policy(context: &Context, pv: &Pv) -> Result<Outcome, Error> {
    let patch = json!({"spec": {"persistentVolumeReclaimPolicy": PvReclaimPolicy::Retain.to_string()}});
    patch_pv(context, DurableStep::SetRetain, pv, patch).await?;
    Ok(Outcome::AwaitWatch)
}

pub async fn remove_finalizer(context: &Context, pv: &Pv) -> Result<Outcome, Error> {
    let patch = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [names::FINALIZER]}});
    if patch_pv(context, DurableStep::RemoveFinalizer, pv, patch).await?
        && let Some(event) = retain::finalizer_removed_event(pv)
    {
        context.events.record(event);
    }
    Ok(Outcome::AwaitWatch)
}
