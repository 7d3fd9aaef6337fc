//! Committing a prepared volume to its PV.

use berth_core::decide::{commit::Commit, requests};
use berth_shared::ids::Uid;

use super::{
    outcome::{Error, Outcome},
    requests::live_pv,
};
use crate::context::Context;

/// `just_saved` is the UID of the PV that this reconciler has just created, if it has.
pub async fn apply(
    context: &Context,
    Commit { pv, location }: &Commit,
    just_saved: Option<Uid>,
) -> Result<Outcome, Error> {
    // A volume that is committed to a PV which is gone would be an orphan for ever.
    let exists =
        just_saved.as_ref() == Some(&pv.uid) || live_pv(context, &pv.id).await?.is_some_and(|live| live.uid == pv.uid);
    if !exists {
        return Ok(Outcome::AwaitWatch);
    }
    context.agents.get(&location.node)?.commit(requests::commit(pv, location)).await?;
    Ok(Outcome::Done)
}
