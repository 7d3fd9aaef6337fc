//! Kubernetes Events. They are written in the background, so that one which is slow or fails holds up nothing.

use std::time::Duration;

use berth_shared::text;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::api::{ObjectMeta, PostParams};
use tokio::{sync::mpsc, time::sleep};

use crate::{api::names::PROVISIONER, kubernetes::Kubernetes, model::age};

const MAX_QUEUED: usize = 8192;
/// With more than this waiting there is a burst, in which good news gives way to the volumes until they pause.
const BURST: usize = 8;
const PAUSE: Duration = Duration::from_millis(300);
const MAX_DELAY: Duration = Duration::from_secs(30);

/// An Event's reason. Where the ecosystem has a name for it, this is that name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    Provisioning,
    ProvisioningSucceeded,
    ProvisioningFailed,
    ProvisioningCleanupFailed,
    VolumeDelete,
    VolumeFailedDelete,
    VolumeUnsupportedReclaimPolicy,
    VolumeUnknownReclaimPolicy,
    VolumeConditionAbnormal,
    VolumeKept,
    VolumeOverSize,
    ReferencedNodeDeleted,
    VolumeLost,
    VolumeAbandoned,
    VolumeFailedAbandon,
    VolumeOrphaned,
    VolumeAdopted,
    VolumeFailedAdopt,
    VolumeDeleteDelayed,
    VolumeImported,
    VolumeFailedImport,
    Resizing,
    VolumeResizeFailed,
    VolumeResizeSuccessful,
    FileSystemResizeRequired,
    SecretReplaced,
}

impl Reason {
    fn is_warning(self) -> bool {
        !matches!(
            self,
            Self::Provisioning
                | Self::ProvisioningSucceeded
                | Self::VolumeDelete
                | Self::VolumeKept
                | Self::VolumeAdopted
                | Self::VolumeImported
                | Self::VolumeDeleteDelayed
                | Self::Resizing
                | Self::VolumeResizeSuccessful
                | Self::FileSystemResizeRequired
        )
    }
}

/// Something to tell the readers of one object.
#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub about: ObjectReference,
    pub reason: Reason,
    pub message: String,
}

pub struct Events {
    warnings: mpsc::Sender<(Notice, Timestamp)>,
    news: mpsc::Sender<(Notice, Timestamp)>,
}

impl Events {
    /// Returns the handle, and the future that writes what it is given. `volumes` is the lane that it gives way to.
    pub fn new(volumes: Kubernetes) -> (Self, impl Future<Output = ()>) {
        let ((warnings, mut urgent), (news, mut other)) = (mpsc::channel(MAX_QUEUED), mpsc::channel(MAX_QUEUED));
        let writer = async move {
            let lane = volumes.own_lane();
            let write_warnings = async {
                while let Some((notice, time)) = urgent.recv().await {
                    write(&lane, notice, time).await;
                }
            };
            let write_news = async {
                while let Some((notice, time)) = other.recv().await {
                    while (BURST..MAX_QUEUED / 2).contains(&other.len())
                        && volumes.idle_for() < PAUSE
                        && age(time, Timestamp::now()) < MAX_DELAY
                    {
                        sleep(PAUSE).await;
                    }
                    write(&lane, notice, time).await;
                }
            };
            tokio::join!(write_warnings, write_news);
        };
        (Self { warnings, news }, writer)
    }

    pub fn tell(&self, about: ObjectReference, reason: Reason, message: String) {
        self.send(Notice { about, reason, message });
    }

    pub fn send(&self, mut notice: Notice) {
        notice.message = text::printable(&notice.message, 1024);
        let Notice { about: ObjectReference { namespace, name, .. }, reason, message } = &notice;
        if reason.is_warning() {
            tracing::warn!(namespace, name, ?reason, "{message}");
        } else {
            tracing::info!(namespace, name, ?reason, "{message}");
        }
        // When the queue is full the log has it, and what still waits is told again later.
        let queue = if notice.reason.is_warning() { &self.warnings } else { &self.news };
        queue.try_send((notice, Timestamp::now())).ok();
    }
}

async fn write(kubernetes: &Kubernetes, Notice { about, reason, message }: Notice, time: Timestamp) {
    let events = kubernetes.within::<Event>(about.namespace.as_deref().unwrap_or("default"));
    let prefix: String = about.name.iter().flat_map(|name| name.chars()).take(200).collect();
    let event = Event {
        metadata: ObjectMeta {
            name: Some(format!("{}.{:x}", prefix.trim_end_matches(['.', '-']), time.as_nanosecond())),
            ..Default::default()
        },
        involved_object: about,
        type_: Some(if reason.is_warning() { "Warning" } else { "Normal" }.into()),
        reason: Some(format!("{reason:?}")),
        message: Some(message),
        source: Some(EventSource { component: Some(PROVISIONER.into()), host: None }),
        reporting_component: Some(PROVISIONER.into()),
        first_timestamp: Some(Time(time)),
        last_timestamp: Some(Time(time)),
        count: Some(1),
        ..Default::default()
    };
    if let Err(error) = kubernetes.send(events.create(&PostParams::default(), &event.into())).await {
        tracing::info!(error = text::chain(&error), "cannot write an Event");
    }
}

#[cfg(test)]
mod tests {
    use std::{env, fs, path::Path};

    use super::Reason::{self, *};

    /// A reason must be here by the time that a release is recorded.
    const REASONS: &[Reason] = &[
        Provisioning,
        ProvisioningSucceeded,
        ProvisioningFailed,
        ProvisioningCleanupFailed,
        VolumeDelete,
        VolumeFailedDelete,
        VolumeUnsupportedReclaimPolicy,
        VolumeUnknownReclaimPolicy,
        VolumeConditionAbnormal,
        VolumeKept,
        VolumeOverSize,
        ReferencedNodeDeleted,
        VolumeLost,
        VolumeAbandoned,
        VolumeFailedAbandon,
        VolumeOrphaned,
        VolumeAdopted,
        VolumeFailedAdopt,
        VolumeDeleteDelayed,
        VolumeImported,
        VolumeFailedImport,
        Resizing,
        VolumeResizeFailed,
        VolumeResizeSuccessful,
        FileSystemResizeRequired,
    ];

    #[test]
    fn every_release_keeps_its_reasons_and_their_types() {
        let line = |reason: &Reason| format!("{reason:?} {}\n", if reason.is_warning() { "Warning" } else { "Normal" });
        let now = String::from_iter(REASONS.iter().map(line));
        let golden = Path::new(&env::var("CARGO_MANIFEST_DIR").unwrap())
            .ancestors()
            .map(|folder| folder.join("tests/golden"))
            .find(|golden| golden.exists())
            .unwrap();
        if let Ok(release) = env::var("BERTH_RECORD") {
            let declared = include_str!("events.rs").lines().skip_while(|line| *line != "pub enum Reason {");
            let count = declared
                .take_while(|line| *line != "}")
                .filter(|line| !line.contains("//") && line.ends_with(','))
                .count();
            assert_eq!(REASONS.len(), count, "add the new reasons to REASONS");
            fs::create_dir_all(golden.join(&release)).unwrap();
            fs::write(golden.join(release).join("events.txt"), &now).unwrap();
        }
        let releases = fs::read_dir(golden).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
        let old = String::from_iter(releases.map(|release| fs::read_to_string(release.join("events.txt")).unwrap()));
        let gone = Vec::from_iter(old.lines().filter(|old| now.lines().all(|line| line != *old)));
        assert!(!old.is_empty() && gone.is_empty(), "gone or changed (see docs/compatibility.md): {gone:?}");
    }
}
