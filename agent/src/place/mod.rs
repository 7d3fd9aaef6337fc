//! What looking for pools and for devices have in common: where one may look, for how long, and what can be wrong.

pub mod patience;
pub mod roots;

use berth_shared::proto::PoolState;

/// The file that makes a directory a pool.
pub const ID_FILE: &str = "berth-pool.json";

/// Why a pool is not ready.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub state: PoolState,
    /// The cause and the remedy.
    pub message: String,
}

impl Problem {
    pub fn new(state: PoolState, message: impl Into<String>) -> Self {
        Self { state, message: message.into() }
    }

    pub fn refused(message: impl Into<String>) -> Self {
        Self::new(PoolState::Refused, message)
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
            Some(_) => Self::new(PoolState::Failed, format!("{error}: check the disk and the kernel's log")),
            None => Self::new(PoolState::Failed, error.to_string()),
        }
    }
}
