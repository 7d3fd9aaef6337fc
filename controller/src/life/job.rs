//! Wiping a device through a Job.

use std::time::Duration;

use berth_shared::ids::VolumeId;
use k8s_openapi::api::{
    batch::v1::{Job, JobSpec},
    core::v1::{PodSpec, PodTemplateSpec},
};
use kube::api::{DeleteParams, ObjectMeta, PostParams};

use super::{Error, Outcome, Task};
use crate::{
    api::names::{WIPE_JOB_LABEL, WIPE_JOB_PREFIX},
    events::{Notice, Reason},
    model::{Pv, Site, WipeJob},
};

/// How soon the agent is asked again while a Job is under way. It may have news of why the Job waits.
const ASK_EVERY: Duration = Duration::from_secs(10);

/// One name for each volume, so that no two Jobs wipe it.
fn name(id: &VolumeId) -> String {
    format!("{WIPE_JOB_PREFIX}{id}")
}

fn manifest(template: &PodSpec, pv: &Pv, site: &Site) -> Job {
    let mut pod =
        PodSpec { node_name: Some(site.node.clone()), restart_policy: Some("Never".into()), ..template.clone() };
    let arguments = [
        "--node",
        &site.node,
        "wipe",
        "--device",
        site.pool.as_str(),
        "--volume",
        pv.id.as_str(),
        "--pv-uid",
        pv.uid.as_str(),
    ];
    pod.containers.iter_mut().for_each(|container| container.args = Some(arguments.map(String::from).into()));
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

impl Task {
    /// The agent waits for a Job, and `failure` is what it knows of the last one that failed.
    pub(super) async fn see_to_job(&self, pv: &Pv, site: &Site, failure: &str) -> Result<Outcome, Error> {
        let (options, kubernetes, name) = (&self.context.options, &self.context.kubernetes, name(&self.id));
        let template =
            options.wipe_job_pod.as_ref().ok_or_else(|| Error::Other("the agent still waits for a Job".into()))?;
        let tell = |reason, what: String| {
            let message = format!("the Job {}/{name} {what}", options.namespace);
            Ok(Outcome::Blocked(Notice { about: pv.to_reference(), reason, message }, Some(ASK_EVERY)))
        };
        let job = self.context.cache.read().jobs.get(&self.id).copied();
        match job {
            Some(WipeJob::Failed) => {
                tell(Reason::VolumeFailedDelete, format!("failed: read its log, and delete it to try again. {failure}"))
            }
            Some(WipeJob::Succeeded) => tell(
                Reason::VolumeFailedDelete,
                "ended, but the node has no record of its wipe: delete it to try again".into(),
            ),
            Some(WipeJob::Unfinished) => {
                tell(Reason::VolumeDelete, "is to wipe the device: if this lasts, check its pod".into())
            }
            None => {
                let (jobs, job) = (kubernetes.within::<Job>(&options.namespace), manifest(template, pv, site).into());
                self.write("create the wipe's Job", jobs.create(&PostParams::default(), &job)).await?;
                Ok(Outcome::Idle(Some(ASK_EVERY)))
            }
        }
    }

    /// Removes the volume's Job, if it has one, and its pod after it.
    pub(super) async fn remove_job(&self) -> Result<(), Error> {
        let jobs = self.context.kubernetes.within::<Job>(&self.context.options.namespace);
        self.write("delete the wipe's Job", jobs.delete(&name(&self.id), &DeleteParams::background())).await.map(drop)
    }
}
