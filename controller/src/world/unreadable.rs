//! The objects that exist and cannot be decoded.

use std::collections::HashSet;

use super::World;
use crate::decode::{Object, Unreadable};

impl World {
    /// Notes whether the object of this name can be read. Returns whether that is news.
    pub fn set_unreadable<K: Object>(&mut self, name: String, new: Option<Unreadable>) -> bool {
        if new.is_none() && self.unreadable.is_empty() {
            return false;
        }
        let key = (K::kind(&()).into_owned(), name);
        let is_news = self.unreadable.remove(&key) != new;
        if is_news && key.0 == "LocalStorage" {
            self.wake_volumes_of(&key.1);
        }
        self.unreadable.extend(new.map(|new| (key, new)));
        is_news
    }

    pub fn unreadable<K: Object>(&self, name: &str) -> Option<&Unreadable> {
        self.unreadable.get(&(K::kind(&()).into_owned(), name.into()))
    }

    pub fn unreadable_names<K: Object>(&self) -> HashSet<String> {
        self.unreadable.keys().filter(|(kind, _)| *kind == K::kind(&())).map(|(_, name)| name.clone()).collect()
    }

    pub fn all_unreadable(&self) -> impl Iterator<Item = &Unreadable> {
        self.unreadable.values()
    }
}
