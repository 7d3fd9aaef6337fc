//! The current directory of a depth-first walk. Depth costs no stack, and only the first levels cost descriptors.

use std::{io, mem, sync::Arc};

use rustix::fs::Statx;

use crate::fs::Dir;

/// So many directories above the current one are kept open. The walk then survives a rename of any of them.
const OPEN_LEVELS: usize = 64;
const MAX_DEPTH: usize = 100_000;

pub struct Cursor {
    pub dir: Arc<Dir>,
    above: Vec<Above>,
}

enum Above {
    Open(Arc<Dir>),
    Closed { identity: (u32, u32, u64) },
}

fn identity(stat: &Statx) -> (u32, u32, u64) {
    (stat.stx_dev_major, stat.stx_dev_minor, stat.stx_ino)
}

impl Cursor {
    pub fn new(top: Dir) -> Self {
        Self { dir: top.into(), above: Vec::new() }
    }

    pub fn is_at_top(&self) -> bool {
        self.above.is_empty()
    }

    pub fn enter(&mut self, child: Dir) -> io::Result<()> {
        if self.above.len() == MAX_DEPTH {
            return Err(io::Error::other(format!("its directories are nested more than {MAX_DEPTH} deep")));
        }
        let parent = mem::replace(&mut self.dir, child.into());
        self.above.push(if self.above.len() < OPEN_LEVELS {
            Above::Open(parent)
        } else {
            Above::Closed { identity: identity(&parent.stat()?) }
        });
        Ok(())
    }

    /// Does nothing at the top.
    pub fn leave(&mut self) -> io::Result<()> {
        match self.above.pop() {
            None => {}
            Some(Above::Open(parent)) => self.dir = parent,
            Some(Above::Closed { identity: expected }) => {
                let parent = self.dir.parent()?;
                if identity(&parent.stat()?) != expected {
                    return Err(io::Error::other("a directory was moved during the pass"));
                }
                self.dir = parent.into();
            }
        }
        Ok(())
    }
}
