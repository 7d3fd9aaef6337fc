//! The `LocalVolumeMove` resource. The doc comments here are what `kubectl explain` shows.

#![allow(clippy::duplicated_attributes, reason = "several printer columns have one type")]

use std::time::Duration;

use berth_shared::{
    bytes::Bytes,
    ids::{PoolId, Uid, VolumeId},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, MicroTime};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{duration, status::without_defaults};

const OBJECT_NAME: &str = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$";

/// The volume to move, and where to.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "storage.berth.dev",
    version = "v1",
    kind = "LocalVolumeMove",
    doc = "LocalVolumeMove moves a claim's volume, and the other volumes of its pods, to another node or disk. Deleting \
           it before the cutover is decided cancels it.",
    status = "LocalVolumeMoveStatus",
    derive = "PartialEq",
    derive = "Default",
    annotation("helm.sh/resource-policy", "keep"),
    printcolumn(name = "Namespace", type_ = "string", json_path = ".spec.claim.namespace"),
    printcolumn(name = "Claim", type_ = "string", json_path = ".spec.claim.name"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "From", type_ = "string", json_path = ".status.volumes[0].source.node"),
    printcolumn(name = "To", type_ = "string", json_path = ".status.volumes[0].destination.node"),
    printcolumn(name = "Percent", type_ = "integer", json_path = ".status.progress.percent"),
    printcolumn(name = "Pause", type_ = "string", json_path = ".status.expectedPause"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Message", type_ = "string", priority = "1", json_path = ".status.message")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "self.claim.name == oldSelf.claim.name && self.claim.__namespace__ == oldSelf.claim.__namespace__ && \
                 (has(self.node) ? has(oldSelf.node) && self.node == oldSelf.node : !has(oldSelf.node)) && \
                 (has(self.pool) ? has(oldSelf.pool) && self.pool == oldSelf.pool : !has(oldSelf.pool))",
        "message": "claim, node and pool are immutable: delete this move, and create another"
    },
    {"rule": "duration(self.cutoverTimeout) >= duration('5s')", "message": "cutoverTimeout must be at least 5s"},
    {
        "rule": "!has(self.bandwidthLimit) || isQuantity(self.bandwidthLimit) && \
                 !quantity(self.bandwidthLimit).isLessThan(quantity('64Ki')) && \
                 quantity(self.bandwidthLimit).isLessThan(quantity('1Pi'))",
        "message": "bandwidthLimit must be a size from 64Ki to below 1Pi, such as 200Mi"
    },
]))]
pub struct LocalVolumeMoveSpec {
    /// A claim that is bound to one of Berth's volumes. It keeps its name and its UID. Immutable.
    pub claim: ClaimName,
    /// The node to move to. Default: Berth chooses among the other nodes. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub node: Option<String>,
    /// The path or the ID of the pool or device to move to. With the volume's own node, this changes disks. Default:
    /// Berth chooses. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024), regex(pattern = r"^(/[^\x00-\x1f\x7f]+|[a-z0-9][-a-z0-9]*)$"))]
    pub pool: Option<String>,
    /// Auto stops the pods as soon as the copy has caught up. Manual keeps the copy fresh until this is set to Auto.
    #[serde(default)]
    pub cutover: CutoverMode,
    /// The most bytes a second to copy while the pods run, such as 200Mi. Default: no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 24))]
    pub bandwidth_limit: Option<String>,
    /// How long stopping the pods and copying the rest may take. The source is then put back.
    #[serde(default = "default_cutover_timeout")]
    #[schemars(length(max = 24), regex(pattern = duration::PATTERN))]
    pub cutover_timeout: String,
    /// How long the old copy is kept after the move, such as 24h. It holds its space meanwhile.
    #[serde(default = "default_keep_source_for")]
    #[schemars(length(max = 24), regex(pattern = duration::PATTERN))]
    pub keep_source_for: String,
}

fn default_cutover_timeout() -> String {
    "5m".into()
}

fn default_keep_source_for() -> String {
    "1h".into()
}

impl Default for LocalVolumeMoveSpec {
    fn default() -> Self {
        Self {
            claim: ClaimName::default(),
            node: None,
            pool: None,
            cutover: CutoverMode::Auto,
            bandwidth_limit: None,
            cutover_timeout: default_cutover_timeout(),
            keep_source_for: default_keep_source_for(),
        }
    }
}

impl LocalVolumeMoveSpec {
    pub fn cutover_timeout(&self) -> Duration {
        duration::parse(&self.cutover_timeout)
    }

    pub fn keep_source_for(&self) -> Duration {
        duration::parse(&self.keep_source_for)
    }

    /// A limit that cannot be read counts as the lowest that the schema allows.
    pub fn bandwidth_limit(&self) -> Option<Bytes> {
        self.bandwidth_limit.as_ref().map(|limit| limit.parse().unwrap_or(Bytes(64 << 10)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClaimName {
    /// The claim's namespace.
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    pub namespace: String,
    /// The claim's name.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub name: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum CutoverMode {
    #[default]
    Auto,
    Manual,
}

/// How far the move is. It is also Berth's record of the cutover, so do not edit it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(transform = without_defaults)]
pub struct LocalVolumeMoveStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: i64,
    /// Pending, Copying, CuttingOver, and then Succeeded or Failed.
    pub phase: MovePhase,
    /// What the move does or waits for, or how it has ended.
    pub message: String,
    /// Copied: the copy has caught up. Waiting: something holds the move up. Succeeded: Unknown until it has ended.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The volumes that move together, that of spec.claim first.
    pub volumes: Vec<MovedVolume>,
    /// The running or latest pass of the copy, over all volumes.
    pub progress: Option<MoveProgress>,
    /// How long the cutover would take now, such as 2s. The pods' own time to stop and to start comes on top.
    pub expected_pause: Option<String>,
    /// Present from the start of the cutover.
    pub cutover: Option<Cutover>,
    /// When the move succeeded or failed.
    pub completed_at: Option<MicroTime>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, strum::Display, strum::VariantArray,
)]
pub enum MovePhase {
    #[default]
    Pending,
    Copying,
    CuttingOver,
    Succeeded,
    Failed,
}

impl MovePhase {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

/// The reasons of the condition `Waiting`.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
pub enum MoveWaitReason {
    /// For other moves.
    Queued,
    /// For `cutover: Auto`.
    Held,
    NoDestination,
    /// A pool or an agent cannot be reached, or a volume is busy with something else.
    VolumeUnavailable,
    DisruptionBudget,
    /// The pods could not start at the destination, or another member of the group is not ready.
    PodsNotMovable,
    PauseTooLong,
    /// For the pods to stop or the claims to bind, for longer than usual.
    Cutover,
    /// A request or a pass has failed, and is tried again.
    Retrying,
}

impl MoveWaitReason {
    /// Whether the move waits as it was meant to, so that nobody needs to act.
    pub fn is_intended(self) -> bool {
        matches!(self, Self::Queued | Self::Held)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MovedVolume {
    /// The name of its claim.
    pub claim: String,
    /// The UID of its claim.
    #[schemars(with = "String")]
    pub claim_uid: Uid,
    /// The ID that all its copies have.
    #[schemars(with = "String")]
    pub id: VolumeId,
    /// The name of its PersistentVolume, which stays.
    pub persistent_volume: String,
    /// The UID of its PersistentVolume before the cutover.
    #[schemars(with = "String")]
    pub persistent_volume_uid: Uid,
    /// Where it is moved from.
    pub source: CopyLocation,
    /// Where it is moved to.
    pub destination: CopyLocation,
    /// During the cutover: the PersistentVolume to create, as JSON.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub saved_persistent_volume: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CopyLocation {
    /// The node's name.
    pub node: String,
    /// The path of the pool or device.
    pub pool: String,
    /// The ID of the pool or device.
    #[schemars(with = "String")]
    pub pool_id: PoolId,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct MoveProgress {
    /// The first pass copies everything, and each later one what has changed.
    pub pass: i64,
    /// What the pass has copied or found unchanged.
    pub done_bytes: i64,
    /// What the volumes hold. For a directory it is an estimate until the first pass has ended.
    pub total_bytes: i64,
    /// doneBytes as a part of totalBytes.
    pub percent: i64,
    /// The rate of the pass so far.
    pub bytes_per_second: i64,
    /// Until the end of the pass, at that rate.
    pub seconds_left: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Cutover {
    /// cutoverTimeout counts from this time.
    pub started_at: MicroTime,
    /// Forward to the destination, or Back to the source. It is written once, for all volumes.
    pub decision: Option<Direction>,
    /// When that was decided.
    pub decided_at: Option<MicroTime>,
    /// Why the move goes back.
    #[serde(default)]
    pub reason: String,
    /// Whether each PersistentVolume has been created anew.
    #[serde(default)]
    pub persistent_volumes_replaced: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Direction {
    Forward,
    Back,
}

impl LocalVolumeMoveStatus {
    /// What holds the move up. A reason that this release does not know counts as a failure that is retried.
    pub fn waits_for(&self) -> Option<MoveWaitReason> {
        let waiting =
            self.conditions.iter().find(|condition| condition.type_ == "Waiting" && condition.status == "True")?;
        Some(waiting.reason.parse().unwrap_or(MoveWaitReason::Retrying))
    }
}
