//! Taking over another provisioner's volume, and giving it back.

use berth_api::names::{
    self,
    import::{DONE, UNDONE},
};
use berth_core::{
    decide::import::{Import, Step},
    objects::Pv,
};
use serde_json::json;

use super::{
    outcome::{Error, Outcome},
    requests::patch_pv,
};
use crate::{context::Context, durable_step::DurableStep};

pub async fn apply(context: &Context, import: &Import) -> Result<Outcome, Error> {
    let agent = context.agents.get(&import.location.node)?;
    match &import.step {
        Step::Record { path } => {
            let request = import.record_request(&context.state.read(), path).map_err(Error::Other)?;
            agent.import(request).await?;
            if set_annotation(context, &import.pv, DONE).await? {
                context.events.record(import.imported_event(path));
            }
        }
        Step::Undo => {
            agent.disown(import.undo_request()).await?;
            set_annotation(context, &import.pv, UNDONE).await?;
        }
    }
    Ok(Outcome::AwaitWatch)
}

async fn set_annotation(context: &Context, pv: &Pv, value: &str) -> Result<bool, Error> {
    let patch = json!({"metadata": {"annotations": {names::IMPORT: value}}});
    patch_pv(context, DurableStep::RecordImportState, pv, patch).await
}
