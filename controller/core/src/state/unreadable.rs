//! The objects that exist and cannot be decoded.

use std::collections::{BTreeMap, HashSet};

use berth_api::decode::{Object, Unreadable};

/// By kind and name.
#[derive(Default)]
pub struct UnreadableObjects(BTreeMap<(String, String), Unreadable>);

impl UnreadableObjects {
    /// Returns whether that is a change.
    pub(super) fn set<K: Object>(&mut self, name: &str, new: Option<Unreadable>) -> bool {
        if new.is_none() && self.0.is_empty() {
            return false;
        }
        let key = (K::kind(&()).into_owned(), name.to_owned());
        let has_changed = self.0.remove(&key) != new;
        if let Some(new) = new {
            self.0.insert(key, new);
        }
        has_changed
    }

    pub fn get<K: Object>(&self, name: &str) -> Option<&Unreadable> {
        self.0.get(&(K::kind(&()).into_owned(), name.into()))
    }

    pub fn names<K: Object>(&self) -> HashSet<String> {
        self.0.keys().filter(|(kind, _)| *kind == K::kind(&())).map(|(_, name)| name.clone()).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Unreadable> {
        self.0.values()
    }
}
