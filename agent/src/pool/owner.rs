//! Which node promises a pool's space, where several nodes have one directory, as on NFS.
//!
//! An agent writes its node's name into a pool before it reads the pool's volumes, and at no other time. If it later
//! finds another name there, another agent has the same directory, and this one stops promising. If it finds none, it
//! reads the pool anew. On a disk that was moved or cloned, nobody writes after it.

use std::io;

use crate::fs::Dir;

/// A symbolic link whose text is the node's name. It is never followed. Unlike a file it takes no block, so it can be
/// made on a full disk, and does not make a Dedicated volume smaller.
const FILE: &str = "berth-node";

/// The node that the pool names, if that is not `node`.
pub fn other_than(pool: &Dir, node: &str) -> io::Result<Option<String>> {
    match pool.read_link(FILE) {
        // It could name any node. The next start of an agent writes it anew.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(Some(format!("unknown ({FILE} is damaged)"))),
        owner => Ok(owner?.filter(|owner| owner != node)),
    }
}

pub fn is_recorded(pool: &Dir) -> io::Result<bool> {
    pool.has(FILE)
}

/// Names `node` as the pool's owner.
pub fn take(pool: &Dir, node: &str) -> io::Result<()> {
    if is_recorded(pool)? && other_than(pool, node)?.is_none() {
        return Ok(());
    }
    pool.write_link(FILE, node)
}

/// Why a node promises nothing on the filesystem of the pool at `path`.
pub fn explain(path: &str, owner: &str) -> String {
    format!(
        "{path} is on a filesystem that node {owner} has too, and only that node promises its space: give each node a \
         disk of its own, or select one node. To serve it from this node, restart this node's agent"
    )
}
