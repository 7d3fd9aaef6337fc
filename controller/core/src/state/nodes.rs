//! The Nodes.

use std::{collections::BTreeMap, ops::Deref};

use berth_shared::ids::VolumeId;

use super::index::Index;
use crate::objects::{AdminRequest, Node};

/// It can be read as a map by name.
#[derive(Default)]
pub struct Nodes {
    by_name: BTreeMap<String, Node>,
    by_hostname: Index<String, String>,
    /// The nodes that have an admin's request for each volume.
    by_requested_volume: Index<VolumeId, String>,
}

impl Deref for Nodes {
    type Target = BTreeMap<String, Node>;

    fn deref(&self) -> &Self::Target {
        &self.by_name
    }
}

impl Nodes {
    /// Returns the old Node.
    pub(super) fn replace(&mut self, name: &String, new: Option<Node>) -> Option<Node> {
        let old = self.by_name.remove(name);
        self.by_hostname.move_value(name, old.as_ref().and_then(Node::hostname), new.as_ref().and_then(Node::hostname));
        for (id, _) in old.iter().flat_map(|node| &node.admin_requests) {
            self.by_requested_volume.remove(id, name);
        }
        if let Some(new) = new {
            for (id, _) in &new.admin_requests {
                self.by_requested_volume.insert(id, name);
            }
            self.by_name.insert(name.clone(), new);
        }
        old
    }

    /// The names of the nodes that have this value of `kubernetes.io/hostname`.
    pub fn with_hostname(&self, hostname: &str) -> impl Iterator<Item = &String> + use<'_> {
        self.by_hostname.get(hostname)
    }

    /// The label value that ties a PV to this node and no other, or else the cause and the remedy.
    pub fn unique_hostname<'a>(&self, node: &'a Node) -> Result<&'a String, &'static str> {
        let hostname = node.hostname().ok_or("it has no label kubernetes.io/hostname: add one")?;
        if self.with_hostname(hostname).nth(1).is_some() {
            return Err("another node has the same label kubernetes.io/hostname: make the labels unique");
        }
        Ok(hostname)
    }

    /// What admins ask for a volume, each with the name of the Node that has the annotation.
    pub fn admin_requests<'a>(&'a self, id: &'a VolumeId) -> impl Iterator<Item = (&'a String, &'a AdminRequest)> {
        let nodes = self.by_requested_volume.get(id).filter_map(|name| self.by_name.get_key_value(name));
        nodes.flat_map(move |(name, node)| {
            let for_volume = node.admin_requests.iter().filter(move |(volume, _)| volume == id);
            for_volume.map(move |(_, request)| (name, request))
        })
    }

    pub fn has_admin_request(&self, id: &VolumeId) -> bool {
        self.by_requested_volume.contains_key(id)
    }

    pub fn volumes_with_admin_requests(&self) -> impl Iterator<Item = &VolumeId> {
        self.by_requested_volume.keys()
    }
}
