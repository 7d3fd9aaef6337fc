//! What an admin asks for one volume, by annotating its Node.

use berth_api::names::{ADOPT_PREFIX, PURGE_PREFIX};
use berth_shared::ids::VolumeId;

/// The token is the PV UID in the volume's record, or a hash of a device's content. Carrying out the request changes
/// that, so an annotation that is left behind or restored from a backup does nothing.
#[derive(Clone, Debug, PartialEq)]
pub enum AdminRequest {
    /// Bind the volume to this claim.
    Adopt {
        namespace: String,
        claim: String,
        token: String,
    },
    /// Wipe the orphan.
    Purge {
        token: String,
    },
    MalformedAdoption,
}

impl AdminRequest {
    pub fn is_adoption(&self) -> bool {
        matches!(self, Self::Adopt { .. })
    }
    /// Returns `None` for an annotation that is no such request.
    pub fn parse(key: &str, value: &str) -> Option<(VolumeId, Self)> {
        if let Some(id) = key.strip_prefix(PURGE_PREFIX) {
            return Some((id.parse().ok()?, Self::Purge { token: value.trim().into() }));
        }
        let id = key.strip_prefix(ADOPT_PREFIX)?.parse().ok()?;
        Some((id, parse_adoption(value.trim()).unwrap_or(Self::MalformedAdoption)))
    }
}

/// Reads `NAMESPACE/CLAIM@TOKEN`.
fn parse_adoption(value: &str) -> Option<AdminRequest> {
    let (target, token) = value.split_once('@')?;
    let (namespace, claim) = target.split_once('/')?;
    if ![namespace, claim, token].into_iter().all(is_object_name) {
        return None;
    }
    Some(AdminRequest::Adopt { namespace: namespace.into(), claim: claim.into(), token: token.into() })
}

fn is_object_name(text: &str) -> bool {
    (1..=253).contains(&text.len()) && text.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
}
