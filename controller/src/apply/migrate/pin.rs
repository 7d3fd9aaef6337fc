//! Pinning a move, and adding and removing its finalizer.

use berth_core::{
    decide::migrate::{
        pin::{self, Step},
        plan,
    },
    objects::Move,
};

use super::requests::{patch_move, update_status};
use crate::{
    apply::outcome::{Error, Outcome},
    context::Context,
    durable_step::DurableStep,
};

pub async fn apply(context: &Context, the_move: &Move) -> Result<Outcome, Error> {
    let step = pin::decide(&context.state.read(), the_move, context.clock.timestamp());
    match step {
        Step::Patch(patch) => patch_move(context, DurableStep::PinMove, the_move, patch).await,
        Step::Update(update) => {
            update_status(context, update, plan::time_until_next_try(the_move, context.clock.timestamp())).await
        }
    }
}

pub async fn remove_finalizer(context: &Context, the_move: &Move) -> Result<Outcome, Error> {
    patch_move(context, DurableStep::ReleaseMove, the_move, pin::finalizer_removal(the_move)).await
}
