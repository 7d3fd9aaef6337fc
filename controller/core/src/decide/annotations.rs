//! Keeping a PV's copies current: of its LocalStorage's `cleanup`, and of its device's identifiers. The copies outlive
//! the LocalStorage and the node's records.

use std::collections::BTreeMap;

use berth_api::names;
use berth_shared::{identifiers::Identifiers, safeguards::Safeguard};
use serde_json::json;

use super::volume::Volume;
use crate::{objects::Pv, state::cleanup};

#[derive(Clone, Debug, PartialEq)]
pub struct RefreshAnnotations {
    pub pv: Pv,
    pub annotations: BTreeMap<&'static str, String>,
}

pub fn decide(volume: &Volume) -> Option<RefreshAnnotations> {
    let pv = volume.pv()?;
    if pv.is_finalized() || pv.import.is_some() || pv.damage.is_some() {
        return None;
    }
    let mut annotations = BTreeMap::new();
    if let Some(cleanup) = cleanup::newer_than_copy(volume.state, pv)
        && Safeguard::CurrentCleanupCopy.is_on()
    {
        annotations.insert(names::CLEANUP, json!(cleanup).to_string());
    }
    if let Some(identifiers) = shown_identifiers(volume, pv)
        && !identifiers.is_empty()
        && Some(identifiers) != pv.identifiers.as_deref()
    {
        annotations.insert(names::DEVICE_IDENTIFIERS, json!(identifiers).to_string());
    }
    (!annotations.is_empty()).then(|| RefreshAnnotations { pv: pv.clone(), annotations })
}

/// An agent reports a volume on a ready device only if the device's identifiers agree with its record.
fn shown_identifiers<'a>(volume: &Volume<'a>, pv: &Pv) -> Option<&'a Identifiers> {
    if !pv.is_on_device() {
        return None;
    }
    let pool = volume.state.agents.ready_pool(&volume.on_agent()?.location).ok()?;
    Some(&pool.device.as_ref()?.identifiers)
}
