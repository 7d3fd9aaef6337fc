use berth_shared::ids::VolumeId;

use crate::api::names::{ADOPT_PREFIX, PURGE_PREFIX};

/// What an admin asks for one volume of a node. The token is the UID that the volume's record has, or that of a
/// device's content. Granting the wish voids it, so an annotation that is left behind or restored does nothing.
#[derive(Clone, Debug, PartialEq)]
pub enum Wish {
    Adopt {
        namespace: String,
        claim: String,
        token: String,
    },
    Purge {
        token: String,
    },
    /// An adoption that cannot be read.
    Malformed,
}

fn is_name(text: &str) -> bool {
    (1..=253).contains(&text.len()) && text.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
}

impl Wish {
    pub fn parse(key: &str, value: &str) -> Option<(VolumeId, Self)> {
        if let Some(id) = key.strip_prefix(PURGE_PREFIX) {
            return Some((id.parse().ok()?, Self::Purge { token: value.trim().into() }));
        }
        let adopt = || {
            let (target, token) = value.trim().split_once('@')?;
            let (namespace, claim) = target.split_once('/').filter(|(a, b)| is_name(a) && is_name(b))?;
            is_name(token).then(|| Self::Adopt {
                namespace: namespace.into(),
                claim: claim.into(),
                token: token.into(),
            })
        };
        Some((key.strip_prefix(ADOPT_PREFIX)?.parse().ok()?, adopt().unwrap_or(Self::Malformed)))
    }
}
