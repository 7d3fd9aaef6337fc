//! Which node promises a pool's space, where several nodes have one directory, as on NFS.
//!
//! An agent writes its node's name into a pool before it reads the pool's volumes, and at no other time. If it later
//! finds another name there, another agent has the same directory, and this one stops promising. On a disk that was
//! moved or cloned, nobody writes after it.

use std::io;

use serde::{Deserialize, Serialize};

use crate::fs::{Dir, versioned};

const FILE: &str = "berth-node.json";

#[derive(Serialize, Deserialize)]
struct Owner {
    node: String,
}

/// The node that the pool names, if that is not `node`.
pub fn other_than(pool: &Dir, node: &str) -> io::Result<Option<String>> {
    match versioned::read::<Owner>(pool, FILE) {
        // It could name any node. The next start of an agent writes it anew.
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Ok(Some(format!("unknown ({FILE} is damaged)"))),
        owner => Ok(owner?.map(|owner| owner.node).filter(|owner| owner != node)),
    }
}

pub fn take(pool: &Dir, node: &str) -> io::Result<()> {
    if pool.has(FILE)? && other_than(pool, node)?.is_none() {
        return Ok(());
    }
    versioned::write(pool, FILE, &Owner { node: node.into() })
}

/// Why a node promises nothing on the filesystem of the pool at `path`.
pub fn explain(path: &str, owner: &str) -> String {
    format!(
        "{path} is on a filesystem that node {owner} has too, and only that node promises its space: give each node a \
         disk of its own, or select one node. To serve it from this node, restart this node's agent"
    )
}
