//! How applying an action ends.

use std::time::Duration;

use berth_core::{
    decide::wait::Wait,
    errors::{AgentError, ApiError},
};
use berth_shared::ids::Uid;

/// What the volume's reconciler does next.
pub enum Outcome {
    /// The cluster's state shows the result already. Decide again.
    Done,
    /// A watch is about to show the result, or the change that made the action needless. Wait for that.
    AwaitWatch,
    /// The volume is wiped. Wait until a watch shows that the PV with this UID is gone.
    AwaitPvRemoval(Uid),
    /// The action came to nothing, and there is another way to try. Decide again.
    Retry,
    /// The agent is still working. Decide again, and so ask it again.
    StillRunning,
    /// Report why the volume waits, and wait.
    Wait(Box<Wait>),
    /// Nothing is wrong. Wait for a change, or at most for this time.
    Sleep(Option<Duration>),
}

impl Outcome {
    pub fn wait(wait: Wait) -> Self {
        Self::Wait(wait.into())
    }
}

/// The reconciler reports it as an Event, and tries again with back-off.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// With what the request was for.
    #[error("cannot {0}")]
    Api(&'static str, #[source] ApiError),
    #[error(transparent)]
    Agent(#[from] AgentError),
    #[error("{0}")]
    Other(String),
}
