//! The reclaim policy of a PV or a StorageClass.

use berth_api::ReclaimPolicy;

/// Unlike a LocalStorage's [`ReclaimPolicy`], this can be a policy that Berth does not have.
#[derive(Clone, Debug, Default, PartialEq, strum::Display, strum::EnumString)]
pub enum PvReclaimPolicy {
    Delete,
    #[default]
    Retain,
    Recycle,
    #[strum(default)]
    Unknown(Box<str>),
}

impl PvReclaimPolicy {
    pub fn from_field(field: Option<String>) -> Self {
        field.unwrap_or_default().as_str().into()
    }
}

impl From<ReclaimPolicy> for PvReclaimPolicy {
    fn from(policy: ReclaimPolicy) -> Self {
        match policy {
            ReclaimPolicy::Delete => Self::Delete,
            ReclaimPolicy::Retain => Self::Retain,
        }
    }
}
