//! The node's exports and fills, by the pool and the ID of their volumes.

use std::{collections::HashMap, sync::Arc};

use berth_shared::ids::{PoolId, Uid, VolumeId};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;

use super::{exports::Export, fills::Fill, receiver::Progress, sender::Source};

type Key = (PoolId, VolumeId);

/// Entries are added and ended under their volume's lock.
#[derive(Default)]
pub struct Transfers {
    exports: Mutex<HashMap<Key, Arc<Export>>>,
    fills: Mutex<HashMap<Key, Arc<Fill>>>,
    pub received_bytes: Counter,
}

impl Transfers {
    /// Returns the move's token for the volume. Another move's token for it ends.
    pub fn export(&self, key: &Key, move_uid: &Uid, source: Arc<dyn Source>) -> String {
        let mut exports = self.exports.lock();
        let valid = exports.remove(key).filter(|export| export.move_uid == *move_uid && !export.has_expired());
        let export =
            exports.entry(key.clone()).or_insert(valid.unwrap_or_else(|| Export::new(move_uid.clone(), source)));
        export.renew();
        export.token.clone()
    }

    pub fn revoke(&self, key: &Key, move_uid: &Uid) {
        self.exports.lock().retain(|own, export| own != key || export.move_uid != *move_uid);
    }

    /// Ends the passes of the tokens that were not renewed.
    pub fn remove_expired(&self) {
        self.exports.lock().retain(|_, export| !export.has_expired());
    }

    pub fn fill(&self, key: &Key) -> Arc<Fill> {
        let new = || Fill::new(Progress { metric: self.received_bytes.clone(), ..Progress::default() }).into();
        self.fills.lock().entry(key.clone()).or_insert_with(new).clone()
    }

    /// Revokes the volume's token and stops its passes. Nothing of it is sent after this has returned.
    pub fn end(&self, key: &Key) {
        self.exports.lock().remove(key);
        if let Some(fill) = self.fills.lock().remove(key) {
            fill.stop();
        }
    }
}
