//! Waiting, and saying why.

use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;

use crate::events::{Event, Reason};

/// Nothing can be done for a volume until something changes.
#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    pub event: Event,
    /// The time after which to decide again, even if nothing has changed.
    pub at_most: Option<Duration>,
    /// The Event is repeated when this changes. With `None`, it is repeated when its message changes.
    pub cause: Option<String>,
}

impl Wait {
    pub fn new(object: ObjectReference, reason: Reason, message: impl Into<String>) -> Self {
        Self { event: Event::new(object, reason, message), at_most: None, cause: None }
    }

    pub fn at_most(self, limit: Duration) -> Self {
        Self { at_most: Some(limit), ..self }
    }
}

/// A feature's next step, or why it has to wait.
#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "a decision lives only until it is turned into an action")]
pub enum Decision<Step> {
    Do(Step),
    Wait(Wait),
}
