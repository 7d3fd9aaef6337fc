//! Giving a volume to the PV that a move has created.

use berth_core::decide::moved_pv::{ServeMovedPv, Step};

use super::{
    outcome::{Error, Outcome},
    requests::live_pv,
};
use crate::context::Context;

pub async fn apply(context: &Context, ServeMovedPv { pv, location, step }: &ServeMovedPv) -> Result<Outcome, Error> {
    if live_pv(context, &pv.id).await?.is_none_or(|live| live.uid != pv.uid) {
        return Ok(Outcome::AwaitWatch);
    }
    let agent = context.agents.get(&location.node)?;
    match step.clone() {
        Step::CommitCopy(request) => agent.commit_copy(request).await?,
        Step::Unseal(abandon, request) => {
            if let Some(abandon) = abandon {
                context.agents.of_copy(&abandon.copy)?.abandon_copy(abandon).await?;
            }
            agent.unseal(request).await?;
        }
    }
    Ok(Outcome::Done)
}
