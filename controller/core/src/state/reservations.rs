//! The space that is held for a volume from its placement until its agent reports it. Nothing else records that.

use std::collections::HashMap;

use berth_shared::{bytes::Bytes, ids::VolumeId};

use super::index::Index;
use crate::objects::PoolLocation;

pub struct Reservation {
    pub location: PoolLocation,
    pub size: Bytes,
}

#[derive(Default)]
pub struct Reservations {
    by_volume: HashMap<VolumeId, Reservation>,
    by_node: Index<String, VolumeId>,
}

impl Reservations {
    pub(super) fn insert(&mut self, id: VolumeId, reservation: Reservation) {
        self.by_node.insert(&reservation.location.node, &id);
        self.by_volume.insert(id, reservation);
    }

    pub(super) fn remove(&mut self, id: &VolumeId) -> Option<Reservation> {
        let reservation = self.by_volume.remove(id)?;
        self.by_node.remove(&reservation.location.node, id);
        Some(reservation)
    }

    pub fn get(&self, id: &VolumeId) -> Option<&Reservation> {
        self.by_volume.get(id)
    }

    pub fn on_node(&self, node: &str) -> impl Iterator<Item = (&VolumeId, &Reservation)> + use<'_> {
        self.by_node.get(node).filter_map(|id| self.by_volume.get_key_value(id))
    }
}
