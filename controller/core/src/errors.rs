//! How a request to the API server or a call to an agent can fail. Decisions take these as input.

use std::time::Duration;

use berth_api::decode::Unreadable;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("the API server answered {code}: {message}")]
    Answered { code: u16, message: String },
    #[error("the API server did not answer in {0:?}")]
    TimedOut(Duration),
    #[error("cannot reach the API server: {0}")]
    Unreachable(String),
    #[error(transparent)]
    Unreadable(#[from] Unreadable),
}

impl ApiError {
    pub fn has_code(&self, wanted: u16) -> bool {
        matches!(self, Self::Answered { code, .. } if *code == wanted)
    }

    /// Whether the object has changed or gone since it was read. A watch is about to show that.
    pub fn is_stale(&self) -> bool {
        self.has_code(404) || self.has_code(409)
    }

    /// Whether the server judged the request and rejected it. After any other failure it may have taken effect.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Answered { code: 400..=499, .. }) && !self.has_code(408) && !self.has_code(429)
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("the agent of node {node}: {message}")]
pub struct AgentError {
    pub node: String,
    pub kind: AgentErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AgentErrorKind {
    /// The pool or disk has too little space.
    NoSpace,
    /// The agent did not answer in time, and may still be working on the call.
    TimedOut,
    /// The agent tried, and a system call or a program failed.
    OperationFailed,
    Other,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_never_a_refusal() {
        let answered = |code| ApiError::Answered { code, message: String::new() };
        assert!([400, 403, 422].map(answered).iter().all(ApiError::is_refusal));
        assert!(![408, 429, 500, 503, 504].map(answered).iter().any(ApiError::is_refusal));
        assert!(!ApiError::TimedOut(Duration::ZERO).is_refusal());
    }
}
