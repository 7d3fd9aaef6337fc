//! How a command ends when it does not fail.

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Success,
    /// The command found a problem, or an agent did not answer.
    ProblemFound,
}

impl Outcome {
    pub fn success_if(is_success: bool) -> Self {
        if is_success { Self::Success } else { Self::ProblemFound }
    }
}
