//! Creating and deleting the Job that wipes a device.

use berth_core::decide::{reclaim::Reclaim, wait::Decision, wipe_job};
use berth_shared::ids::VolumeId;
use k8s_openapi::api::batch::v1::Job;
use kube::api::{DeleteParams, PostParams};

use super::{
    outcome::{Error, Outcome},
    requests::write,
};
use crate::{context::Context, durable_step::DurableStep};

pub async fn apply(context: &Context, reclaim: &Reclaim, last_failure: &str) -> Result<Outcome, Error> {
    let decision = wipe_job::decide(&context.state.read(), &context.settings, reclaim, last_failure);
    match decision.map_err(Error::Other)? {
        Decision::Wait(wait) => Ok(Outcome::wait(wait)),
        Decision::Do(job) => {
            let jobs = context.kubernetes.within::<Job>(&context.settings.namespace);
            write(context, DurableStep::CreateWipeJob, jobs.create(&PostParams::default(), &(*job).into())).await?;
            Ok(Outcome::Sleep(Some(wipe_job::ASK_AGENT_EVERY)))
        }
    }
}

/// Deletes the volume's Job, if it has one. Kubernetes then deletes the Job's pod.
pub async fn delete(context: &Context, id: &VolumeId) -> Result<(), Error> {
    let jobs = context.kubernetes.within::<Job>(&context.settings.namespace);
    write(context, DurableStep::DeleteWipeJob, jobs.delete(&wipe_job::name(id), &DeleteParams::background())).await?;
    Ok(())
}
