//! The workloads that Berth has scaled down for an offline expansion. It watches no others.

use std::collections::HashMap;

use berth_shared::ids::VolumeId;

use super::index::Index;
use crate::objects::{Workload, WorkloadKind};

#[derive(Default)]
pub struct ScaledDownWorkloads {
    by_uid: HashMap<String, Workload>,
    by_volume: Index<VolumeId, String>,
}

/// The volume that a workload is scaled down for.
pub(super) fn volume_of(workload: &Workload) -> Option<&VolumeId> {
    workload.scale_down.as_ref().map(|scale_down| &scale_down.volume)
}

impl ScaledDownWorkloads {
    /// Returns the old workload.
    pub(super) fn replace(&mut self, uid: String, new: Option<Workload>) -> Option<Workload> {
        let old = self.by_uid.remove(&uid);
        self.by_volume.move_value(&uid, old.as_ref().and_then(volume_of), new.as_ref().and_then(volume_of));
        if let Some(new) = new {
            self.by_uid.insert(uid, new);
        }
        old
    }

    pub fn uids(&self, kind: WorkloadKind) -> Vec<String> {
        self.by_uid.iter().filter(|(_, workload)| workload.kind == kind).map(|(uid, _)| uid.clone()).collect()
    }

    pub(super) fn volumes(&self) -> impl Iterator<Item = &VolumeId> {
        self.by_volume.keys()
    }

    pub fn for_volume(&self, id: &VolumeId) -> impl Iterator<Item = &Workload> + use<'_> {
        self.by_volume.get(id).filter_map(|uid| self.by_uid.get(uid))
    }
}
