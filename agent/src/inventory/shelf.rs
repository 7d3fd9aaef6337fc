//! One pool's volumes.

use std::collections::{BTreeMap, BTreeSet};

use berth_shared::{
    bytes::Bytes,
    ids::VolumeId,
    proto::{self, Layout, VolumeState},
};

use crate::host::mounts::DeviceNumber;

/// One pool's volumes, with running sums so that no call reads them all.
#[derive(Default)]
pub struct Shelf {
    /// Each with the space credited to it.
    pub volumes: BTreeMap<VolumeId, (proto::Volume, Bytes)>,
    pub allocated: Bytes,
    pub credited: Bytes,
    /// Space held for calls to Prepare and Expand that are under way.
    pub held: Bytes,
    /// The filesystem whose space these volumes have been promised.
    pub device: Option<DeviceNumber>,
    /// Whether the pool was ever read, so that `volumes` is complete.
    pub was_read: bool,
    /// The frozen volumes whose records do not show their sizes.
    pub without_size: BTreeSet<VolumeId>,
    /// While the pool is being read: the volumes that calls have changed meanwhile.
    pub changed_while_read: Option<BTreeSet<VolumeId>>,
}

impl Shelf {
    pub fn take(&mut self, id: &VolumeId) -> Option<(proto::Volume, Bytes)> {
        if let Some(changed) = &mut self.changed_while_read {
            changed.insert(id.clone());
        }
        self.without_size.remove(id);
        let (volume, credit) = self.volumes.remove(id)?;
        self.allocated -= Bytes(volume.size_bytes);
        self.credited -= credit;
        Some((volume, credit))
    }

    pub fn put(&mut self, id: VolumeId, volume: proto::Volume, credit: Bytes) {
        // An image takes its whole size from the start, so it needs no measuring.
        let is_image = volume.layout() == Layout::Image && volume.state() != VolumeState::Wiping;
        let credit = if is_image { Bytes(volume.size_bytes) } else { credit };
        if volume.state() == VolumeState::Frozen && volume.size_bytes == 0 {
            self.without_size.insert(id.clone());
        }
        self.allocated += Bytes(volume.size_bytes);
        self.credited += credit;
        self.volumes.insert(id, (volume, credit));
    }
}
