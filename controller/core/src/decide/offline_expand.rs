//! Growing a filesystem while it is unmounted, by scaling its workload down and up again.
//!
//! All state is on the workload, so any leader can go on. The replica count is restored as soon as the claim no longer
//! waits for this, whatever the reason.

use std::time::Duration;

use berth_api::names;
use berth_shared::proto;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    expand::{self, Expansion, Status},
    volume::Volume,
    wait::Wait,
};
use crate::{
    errors::{AgentError, AgentErrorKind},
    events::{Event, Reason},
    objects::{ScaleDown, Workload},
    time::age,
};

/// Nothing announces that a filesystem has been unmounted.
const ASK_AGENT_EVERY: Duration = Duration::from_secs(1);

pub struct OfflineExpansion<'a> {
    pub expansion: &'a Expansion,
    /// How long the workload may stay scaled down.
    pub timeout: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Have the agent grow the filesystem, within this time, unless it is in use.
    GrowFilesystem(Duration),
    /// List the claim's pods. `used_by` is what the agent reports as using the filesystem.
    ListPods {
        used_by: String,
    },
    ReadWorkloadOf(Box<Pod>),
    ScaleDown {
        workload: Workload,
        patch: Value,
        event: Event,
    },
    /// Report why the filesystem is not grown offline, and go on with this step of the expansion.
    GiveUp(Event, expand::Step),
    /// Go on with this step of the expansion.
    ContinueWith(expand::Step),
}

/// A workload that is scaled down for this volume, other than the one that is `still_needed`.
pub fn workload_to_restore(volume: &Volume, still_needed: Option<&Workload>) -> Option<Workload> {
    volume.state.scaled_down.for_volume(volume.id).find(|workload| Some(*workload) != still_needed).cloned()
}

/// The count from before the expansion, unless someone has set another since.
pub fn restored_replicas(workload: &Workload) -> i32 {
    match &workload.scale_down {
        Some(scale_down) if scale_down.scaled_to == workload.replicas => scale_down.replicas,
        _ => workload.replicas,
    }
}

/// The merge patch that sets the count and its record in one write, if the workload is still as it was seen.
pub fn scale_patch(workload: &Workload, replicas: i32, record: Option<&ScaleDown>) -> Value {
    json!({
        "metadata": {
            "resourceVersion": workload.resource_version,
            "labels": {names::SCALED_DOWN: record.map(|_| "true")},
            "annotations": {names::SCALED_DOWN: record.map(|record| json!(record).to_string())},
        },
        "spec": {"replicas": replicas},
    })
}

impl OfflineExpansion<'_> {
    pub fn first_step(&self, now: Timestamp) -> Step {
        let elapsed = self.scaled_down().map_or(Duration::ZERO, |(_, scale_down)| age(scale_down.since.0, now));
        match self.timeout.checked_sub(elapsed) {
            Some(left) => Step::GrowFilesystem(left),
            None => self.give_up(&format!("it took longer than {:?}", self.timeout)),
        }
    }

    pub fn after_growing_filesystem(&self, answer: Result<proto::ExpandResponse, AgentError>) -> Step {
        let used_by = match answer {
            Ok(answer) if answer.in_use_by.is_empty() => return Step::ContinueWith(self.expansion.finish()),
            Ok(answer) => answer.in_use_by,
            Err(error) if error.kind == AgentErrorKind::OperationFailed => return self.give_up(&error.message),
            Err(error) => return self.wait(error.to_string()),
        };
        match self.scaled_down() {
            Some((workload, scale_down)) if workload.replicas > scale_down.scaled_to => {
                self.give_up(&format!("{} was scaled up meanwhile", workload.name))
            }
            Some(_) => self.wait_for_unmount(&used_by),
            None => Step::ListPods { used_by },
        }
    }

    /// `pods` are the claim's pods that have not ended.
    pub fn after_listing_pods(&self, used_by: &str, mut pods: Vec<Pod>, now: Timestamp) -> Step {
        if pods.len() > 1 {
            return self.give_up("the claim is shared by several pods");
        }
        if let Some(pod) = pods.pop() {
            return Step::ReadWorkloadOf(pod.into());
        }
        // The pod may just have gone, perhaps for another volume's sake, and the kubelet is about to unmount this one.
        let conditions = self.expansion.resize.conditions.iter();
        let mut changes = conditions.filter_map(|condition| condition.last_transition_time.as_ref());
        if changes.any(|changed| age(changed.0, now) < self.timeout) {
            self.wait_for_unmount(used_by)
        } else {
            self.give_up(&format!("it stays in use by {used_by}"))
        }
    }

    pub fn after_reading_workload(&self, pod: &Pod, workload: Option<Workload>, now: Timestamp) -> Step {
        let pod = pod.name_any();
        let Some(workload) = workload else {
            return self.give_up(&format!("the pod {pod} belongs to no Deployment or StatefulSet"));
        };
        if !workload.allows_offline_expansion {
            return Step::ContinueWith(self.expansion.grow_online());
        }
        if let Some(other) = &workload.scale_down {
            return self.wait(format!("{} is scaled down for volume {}", workload.name, other.volume));
        }
        let scaled_to = match workload.replicas_without(&pod) {
            Ok(count) => count,
            Err(why) => return self.give_up(&format!("Berth declines to scale {} down: {why}", workload.name)),
        };
        let record = ScaleDown {
            volume: self.expansion.pv.id.clone(),
            replicas: workload.replicas,
            scaled_to,
            since: Time(now),
        };
        let message = format!(
            "scaled {} from {} to {scaled_to} replicas, to grow the filesystem",
            workload.name, workload.replicas
        );
        Step::ScaleDown {
            patch: scale_patch(&workload, scaled_to, Some(&record)),
            event: Event::new(self.expansion.claim_reference(), Reason::Resizing, message),
            workload,
        }
    }

    /// The workload had changed when Berth tried to scale it down.
    pub fn after_conflict(&self, workload: &Workload) -> Step {
        self.wait(format!("{} keeps changing", workload.name))
    }

    fn scaled_down(&self) -> Option<(&Workload, &ScaleDown)> {
        let workload = self.expansion.scaled_down.as_ref()?;
        Some((workload, workload.scale_down.as_ref()?))
    }

    fn wait_for_unmount(&self, used_by: &str) -> Step {
        self.wait(format!("the filesystem is still in use by {used_by}"))
    }

    fn wait(&self, message: String) -> Step {
        let wait = Wait::new(self.expansion.claim_reference(), Reason::Resizing, message);
        Step::ContinueWith(expand::Step::Wait(wait.at_most(ASK_AGENT_EVERY)))
    }

    fn give_up(&self, why: &str) -> Step {
        let message = format!("the filesystem is not grown offline: {why}. The kubelet tries it online");
        let event = Event::new(self.expansion.claim_reference(), Reason::VolumeResizeFailed, message);
        Step::GiveUp(event, self.expansion.leave_to_kubelet(Status::LeftToKubeletAfterOfflineFailure))
    }
}
