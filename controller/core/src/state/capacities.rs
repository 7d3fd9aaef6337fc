//! The CSIStorageCapacity objects that Berth has published.

use std::collections::HashMap;

use super::index::Index;
use crate::objects::Capacity;

#[derive(Default)]
pub struct Capacities {
    by_name: HashMap<String, Capacity>,
    by_node: Index<String, String>,
}

impl Capacities {
    /// Returns the old object.
    pub(super) fn replace(&mut self, name: String, new: Option<Capacity>) -> Option<Capacity> {
        let old = self.by_name.remove(&name);
        self.by_node.move_value(&name, old.as_ref().map(|old| &old.node), new.as_ref().map(|new| &new.node));
        if let Some(new) = new {
            self.by_name.insert(name, new);
        }
        old
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.by_name.keys()
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = &String> {
        self.by_node.keys()
    }

    /// A node's objects, by name.
    pub fn of_node(&self, node: &str) -> impl Iterator<Item = (&String, &Capacity)> + use<'_> {
        self.by_node.get(node).filter_map(|name| self.by_name.get_key_value(name))
    }
}
