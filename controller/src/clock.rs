//! The controller's clock. Timers are Tokio's, which a simulation can pause and advance.

use std::time::Instant;

use k8s_openapi::jiff::Timestamp;

pub trait Clock: Send + Sync {
    /// For measuring durations. It must agree with Tokio's timers.
    fn instant(&self) -> Instant;

    /// For the times in Kubernetes objects.
    fn timestamp(&self) -> Timestamp;
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn instant(&self) -> Instant {
        Instant::now()
    }

    fn timestamp(&self) -> Timestamp {
        Timestamp::now()
    }
}
