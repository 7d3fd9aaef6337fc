//! Copying a claim's `keep` annotation to its PV, so that it outlives the claim.

use berth_shared::ids::VolumeId;

use super::volume::{Stage, Volume};
use crate::{
    events::{Event, Reason},
    objects::{ClaimRef, Pv},
};

#[derive(Clone, Debug, PartialEq)]
pub struct RecordKeep {
    pub pv: Pv,
    /// The claim that wants the data kept. With `None`, the PV's record of one is removed.
    pub kept_by: Option<ClaimRef>,
}

pub fn decide(volume: &Volume) -> Option<RecordKeep> {
    if matches!(volume.stage()?, Stage::Finalized | Stage::Unreadable | Stage::Abandoned | Stage::Importing) {
        return None;
    }
    let pv = volume.pv()?;
    let named = pv.claim.as_ref()?;
    let keep = match volume.claim() {
        Some(claim) => claim.keep,
        None => pv.kept_by_claim || volume.state.from_deleted.keeps.get(&pv.id) == Some(&named.uid),
    };
    (keep != pv.kept_by_claim).then(|| RecordKeep { pv: pv.clone(), kept_by: keep.then(|| named.clone()) })
}

/// Confirms to the claim's owner that the PV has the record.
pub fn recorded_event(id: &VolumeId, claim: &ClaimRef) -> Event {
    let message = format!("volume {id} will not be wiped when this claim is deleted");
    Event::new(claim.to_reference(), Reason::VolumeKept, message)
}
