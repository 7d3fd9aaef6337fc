//! What looking for pools and for devices have in common: where one may look, and what can be wrong.

pub mod roots;

use berth_shared::proto::PoolState;

use crate::watchdog::Hung;

/// The file that makes a directory a pool.
pub const ID_FILE: &str = "berth-pool.json";

/// Why a pool is not ready.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub state: PoolState,
    /// The cause and the remedy.
    pub message: String,
    /// Whether the disk returned an error, which only mounting it anew may clear.
    pub is_io_error: bool,
}

impl Problem {
    pub fn new(state: PoolState, message: impl Into<String>) -> Self {
        Self { state, message: message.into(), is_io_error: false }
    }

    pub fn refused(message: impl Into<String>) -> Self {
        Self::new(PoolState::Refused, message)
    }

    /// Whether the pool may well be there, with its volumes, although it cannot be read.
    pub fn is_unreadable(&self) -> bool {
        matches!(self.state, PoolState::Failed | PoolState::Hung)
    }
}

impl From<Hung> for Problem {
    fn from(hung: Hung) -> Self {
        Self::new(PoolState::Hung, hung.to_string())
    }
}

impl From<std::io::Error> for Problem {
    fn from(error: std::io::Error) -> Self {
        match rustix::io::Errno::from_io_error(&error) {
            Some(rustix::io::Errno::LOOP) => Self::refused("the path passes through a link: name the link's target"),
            Some(rustix::io::Errno::NOTDIR) => {
                Self::refused("the path passes through a file or a link: name a directory")
            }
            Some(rustix::io::Errno::NOSYS) => {
                Self::new(PoolState::Failed, "the kernel lacks openat2: use Linux 5.8 or later")
            }
            Some(errno) => Self {
                is_io_error: matches!(errno, rustix::io::Errno::IO | rustix::io::Errno::STALE),
                ..Self::new(PoolState::Failed, format!("{error}: check the disk and the kernel's log"))
            },
            None => Self::new(PoolState::Failed, error.to_string()),
        }
    }
}
