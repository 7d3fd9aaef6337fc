//! The Jobs that wipe devices.

use k8s_openapi::api::batch::v1::Job;

/// A Job that wipes a device. Whether the wipe is complete is for the agent to say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WipeJob {
    Unfinished,
    Succeeded,
    Failed,
}

impl WipeJob {
    pub fn from_object(job: Job) -> Self {
        let conditions = job.status.and_then(|status| status.conditions).unwrap_or_default();
        let holds =
            |kind: &str| conditions.iter().any(|condition| condition.type_ == kind && condition.status == "True");
        if holds("Complete") {
            Self::Succeeded
        } else if holds("Failed") {
            Self::Failed
        } else {
            Self::Unfinished
        }
    }
}
