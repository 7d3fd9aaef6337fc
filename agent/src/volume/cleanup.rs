//! How a volume is to be wiped, as its record holds it.

use std::time::Duration;

use berth_shared::proto::{self, CleanupMethod};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cleanup {
    #[serde(flatten)]
    pub method: Method,
    pub stall_timeout_seconds: u64,
    pub by_job: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "method")]
pub enum Method {
    Auto,
    Script { script: String },
    Shred { passes: u32 },
    Discard,
    Signatures,
}

impl Default for Cleanup {
    fn default() -> Self {
        Self { method: Method::Auto, stall_timeout_seconds: 3600, by_job: false }
    }
}

impl Cleanup {
    pub fn stall_timeout(&self) -> Duration {
        Duration::from_secs(self.stall_timeout_seconds)
    }

    pub fn is_script(&self) -> bool {
        matches!(self.method, Method::Script { .. })
    }

    /// Whether a volume that is made of files can be wiped this way.
    pub fn suits_files(&self) -> bool {
        !self.by_job && matches!(self.method, Method::Auto | Method::Script { .. })
    }
}

impl Method {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Auto => "Auto",
            Self::Script { .. } => "Script",
            Self::Shred { .. } => "Shred",
            Self::Discard => "Discard",
            Self::Signatures => "Signatures",
        }
    }

    /// Whether a device reads as zeroes afterwards.
    pub fn zeroes(&self) -> bool {
        matches!(self, Self::Auto | Self::Shred { .. })
    }

    /// A larger value leaves less of a device's data behind.
    pub fn strength_on_device(&self) -> (u8, u32) {
        let (method, passes) = match self {
            Self::Auto => (CleanupMethod::Auto, 0),
            Self::Script { .. } => (CleanupMethod::Script, 0),
            Self::Shred { passes } => (CleanupMethod::Shred, *passes),
            Self::Discard => (CleanupMethod::Discard, 0),
            Self::Signatures => (CleanupMethod::Signatures, 0),
        };
        proto::Cleanup { method: method.into(), passes, ..Default::default() }.strength_on_device()
    }
}
