//! The LocalVolumeMoves.

use std::{collections::BTreeMap, ops::Deref};

use berth_api::MovedVolume;
use berth_shared::ids::{Uid, VolumeId};

use super::index::Index;
use crate::objects::Move;

/// It can be read as a map by UID.
#[derive(Default)]
pub struct Moves {
    by_uid: BTreeMap<Uid, Move>,
    active_by_volume: Index<VolumeId, Uid>,
    /// By the nodes that they move from and to.
    active_by_node: Index<String, Uid>,
}

impl Deref for Moves {
    type Target = BTreeMap<Uid, Move>;

    fn deref(&self) -> &Self::Target {
        &self.by_uid
    }
}

impl Moves {
    /// Returns the old move.
    pub(super) fn replace(&mut self, uid: &Uid, new: Option<Move>) -> Option<Move> {
        let old = self.by_uid.remove(uid);
        for volume in old.iter().flat_map(Move::active_volumes) {
            self.active_by_volume.remove(&volume.id, uid);
            self.active_by_node.remove(&volume.source.node, uid);
            self.active_by_node.remove(&volume.destination.node, uid);
        }
        for volume in new.iter().flat_map(Move::active_volumes) {
            self.active_by_volume.insert(&volume.id, uid);
            self.active_by_node.insert(&volume.source.node, uid);
            self.active_by_node.insert(&volume.destination.node, uid);
        }
        self.by_uid.extend(new.map(|new| (uid.clone(), new)));
        old
    }

    /// The active move of a volume, with what it has recorded of that volume.
    pub fn of_volume(&self, id: &VolumeId) -> Option<(&Move, &MovedVolume)> {
        let found = self.by_uid.get(self.active_by_volume.get(id).next()?)?;
        Some((found, found.active_volume(id)?))
    }

    /// The active moves from or to a node.
    pub fn on_node(&self, node: &str) -> impl Iterator<Item = &Move> + use<'_> {
        self.active_by_node.get(node).filter_map(|uid| self.by_uid.get(uid))
    }

    pub fn active(&self) -> impl Iterator<Item = &Move> {
        self.by_uid.values().filter(|found| found.is_active())
    }
}
