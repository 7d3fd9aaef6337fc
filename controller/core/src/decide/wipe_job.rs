//! Wiping a device through a Job, once its agent says that it waits for one.

use std::time::Duration;

use berth_api::names::{WIPE_JOB_LABEL, WIPE_JOB_PREFIX};
use berth_shared::ids::VolumeId;
use k8s_openapi::api::{
    batch::v1::{Job, JobSpec},
    core::v1::{PodSpec, PodTemplateSpec},
};
use kube::core::ObjectMeta;

use super::{
    reclaim::Reclaim,
    wait::{Decision, Wait},
};
use crate::{events::Reason, objects::WipeJob, settings::Settings, state::ClusterState};

/// How soon the agent is asked again while a Job is under way. Only the agent knows when the wipe is complete.
pub const ASK_AGENT_EVERY: Duration = Duration::from_secs(10);

/// A volume's Job has a fixed name, so that no two Jobs wipe it.
pub fn name(id: &VolumeId) -> String {
    format!("{WIPE_JOB_PREFIX}{id}")
}

/// Returns the Job to create, unless there is one. `last_failure` is what the agent knows of the last Job that failed.
pub fn decide(
    state: &ClusterState,
    settings: &Settings,
    reclaim: &Reclaim,
    last_failure: &str,
) -> Result<Decision<Box<Job>>, String> {
    let template = settings.wipe_job_pod.as_ref().ok_or("the agent still waits for a Job")?;
    let (reason, news) = match state.wipe_jobs.get(&reclaim.pv.id) {
        None => return Ok(Decision::Do(manifest(template, reclaim).into())),
        Some(WipeJob::Unfinished) => {
            (Reason::VolumeDelete, "is to wipe the device: if this lasts, check its pod".into())
        }
        Some(WipeJob::Failed) => {
            (Reason::VolumeFailedDelete, format!("failed: read its log, and delete it to try again. {last_failure}"))
        }
        Some(WipeJob::Succeeded) => {
            (Reason::VolumeFailedDelete, "ended, but the node has no record of its wipe: delete it to try again".into())
        }
    };
    let message = format!("the Job {}/{} {news}", settings.namespace, name(&reclaim.pv.id));
    Ok(Decision::Wait(Wait::new(reclaim.pv.to_reference(), reason, message).at_most(ASK_AGENT_EVERY)))
}

fn manifest(template: &PodSpec, Reclaim { pv, location, .. }: &Reclaim) -> Job {
    let mut pod =
        PodSpec { node_name: Some(location.node.clone()), restart_policy: Some("Never".into()), ..template.clone() };
    let arguments = [
        "--node",
        &location.node,
        "wipe",
        "--device",
        location.pool.as_str(),
        "--volume",
        pv.id.as_str(),
        "--pv-uid",
        pv.uid.as_str(),
    ];
    for container in &mut pod.containers {
        container.args = Some(arguments.map(String::from).into());
    }
    let labels = || Some([(WIPE_JOB_LABEL.0.into(), WIPE_JOB_LABEL.1.into())].into());
    Job {
        metadata: ObjectMeta { name: Some(name(&pv.id)), labels: labels(), ..Default::default() },
        spec: Some(JobSpec {
            backoff_limit: Some(0),
            template: PodTemplateSpec {
                metadata: Some(ObjectMeta { labels: labels(), ..Default::default() }),
                spec: Some(pod),
            },
            ..Default::default()
        }),
        status: None,
    }
}
