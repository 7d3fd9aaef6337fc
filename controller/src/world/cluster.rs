//! LocalStorages, classes and nodes.

use std::{collections::BTreeSet, sync::Arc};

use berth_shared::ids::VolumeId;

use super::World;
use crate::{
    api::{LocalStorage, names::PROVISIONER},
    model::{Class, Node, Wish},
};

impl World {
    pub fn set_storage(&mut self, name: String, new: Option<LocalStorage>) {
        if self
            .storages
            .get(&name)
            .is_some_and(|old| new.as_ref().is_none_or(|new| new.metadata.uid != old.metadata.uid))
        {
            self.note_departing_storage(&name);
            self.edited_cleanups.remove(&name);
        } else if self
            .storages
            .get(&name)
            .zip(new.as_ref())
            .is_some_and(|(old, new)| old.spec.cleanup != new.spec.cleanup)
        {
            self.edited_cleanups.insert(name.clone());
        }
        let old = self.storages.remove(&name);
        let changed = old.as_ref().map(|old| (&old.metadata.uid, &old.spec))
            != new.as_ref().map(|new| (&new.metadata.uid, &new.spec));
        let classes = BTreeSet::from_iter(new.iter().chain(old.as_deref()).map(LocalStorage::class_name));
        self.storages.extend(new.map(|new| (name.clone(), Arc::new(new))));
        self.wakes.storages = true;
        if changed {
            self.wakes.links.extend(self.agents.keys().cloned());
            self.wake_volumes_of(&name);
            self.wakes.lost = true;
            classes.iter().for_each(|class| self.reconsider_class(class));
        }
    }

    pub fn set_class(&mut self, name: String, new: Option<Class>) {
        let old = self.classes.remove(&name);
        let concerns_berth = old != new && old.iter().chain(&new).any(|class| class.provisioner == PROVISIONER);
        self.wakes.storages |= old != new;
        self.classes.extend(new.map(|new| (name.clone(), new)));
        if concerns_berth {
            self.reconsider_class(&name);
        }
    }

    fn reconsider_class(&mut self, class: &str) {
        self.wakes.capacities.extend(self.agents.keys().cloned());
        self.wakes.volumes.extend(self.nodes_by_wish.0.keys().cloned());
        self.classify_claims_of(class);
        // A claim of another class may wait for one of this class that its pod has too.
        self.wake_pending();
    }

    pub fn set_node(&mut self, name: String, new: Option<Node>) {
        if self.nodes.get(&name) == new.as_ref() {
            return;
        }
        let old = self.nodes.remove(&name);
        self.nodes_by_hostname.refile(
            &name,
            old.as_ref().and_then(Node::hostname),
            new.as_ref().and_then(Node::hostname),
        );
        // Whether a hostname is unique matters to each node that has it.
        let namesakes =
            old.iter().chain(&new).filter_map(Node::hostname).flat_map(|name| self.nodes_by_hostname.get(name));
        self.wakes.capacities.extend(namesakes.chain([&name]).cloned());
        for (present, node) in [(false, &old), (true, &new)] {
            for (id, _) in node.iter().flat_map(|node| &node.wishes) {
                self.nodes_by_wish.refile(&name, Some(id).filter(|_| !present), Some(id).filter(|_| present));
                self.wakes.volumes.push(id.clone());
                self.wakes.ledger = true;
            }
        }
        self.note_hold(&name, old.as_ref(), new.as_ref());
        let [before, after] = [&old, &new].map(|node| node.as_ref().map(|node| (node.hostname().cloned(), node.hold)));
        self.nodes.extend(new.map(|new| (name.clone(), new)));
        if before != after && self.pvs_by_node.get(&name).next().is_some() {
            self.wakes.volumes.extend(self.pvs_by_node.get(&name).cloned());
            self.wakes.lost = true;
        }
        self.wakes.links.push(name);
        self.wakes.storages = true;
        self.wake_pending();
    }

    /// What admins wish for a volume, with the Node that says so.
    pub fn wishes<'a>(&'a self, id: &'a VolumeId) -> impl Iterator<Item = (&'a String, &'a Wish)> {
        let nodes = self.nodes_by_wish.get(id).filter_map(|name| self.nodes.get_key_value(name));
        nodes.flat_map(move |(name, node)| {
            node.wishes.iter().filter(move |(of, _)| of == id).map(move |(_, wish)| (name, wish))
        })
    }

    /// The label value that ties a PersistentVolume to this node and no other.
    pub fn unique_hostname(&self, node: &Node) -> Result<&String, &'static str> {
        let Some((hostname, nodes)) = node.hostname().and_then(|name| self.nodes_by_hostname.0.get_key_value(name))
        else {
            return Err("it has no label kubernetes.io/hostname: add one");
        };
        if nodes.len() > 1 {
            return Err("another node has the same label kubernetes.io/hostname: make the labels unique");
        }
        Ok(hostname)
    }

    /// The class of that name and the LocalStorage that serves it.
    pub fn storage_of(&self, class_name: &str) -> Option<(&Class, &Arc<LocalStorage>)> {
        let class = self.classes.get(class_name).filter(|class| class.provisioner == PROVISIONER)?;
        let storage =
            self.storages.get(class.storage.as_ref()?).filter(|storage| storage.class_name() == class_name)?;
        Some((class, storage))
    }
}
