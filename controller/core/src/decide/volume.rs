//! What each feature is given to decide for one volume.

use berth_shared::ids::VolumeId;

use crate::{
    objects::{AgentVolume, Claim, Damage, Pv},
    settings::Settings,
    state::{ClusterState, loss},
    time::Now,
};

/// One volume ID. Any of its claim, its PV and the volume on a disk may not exist.
pub struct Volume<'a> {
    pub state: &'a ClusterState,
    pub settings: &'a Settings,
    pub id: &'a VolumeId,
    pub now: Now,
}

/// What a PV's own fields and its claim say about it. It is in the first stage that fits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// It is deleted, and Berth's finalizer is gone.
    Finalized,
    /// The object does not decode, or it is damaged in the middle of an import.
    Unreadable,
    /// Berth or an admin has given the lost volume up.
    Abandoned,
    /// An import is under way or has been undone.
    Importing,
    /// An annotation that Berth needs is damaged.
    Damaged,
    /// Its claim is gone.
    Released,
    /// It is being deleted, and names no claim by UID.
    DeletedWithoutClaim,
    /// It is being deleted, and its claim has not been bound to it.
    DeletedBeforeBinding,
    /// It is bound, or can be.
    Active,
}

impl<'a> Volume<'a> {
    pub fn pv(&self) -> Option<&'a Pv> {
        self.state.pvs.get(self.id)
    }

    pub fn stage(&self) -> Option<Stage> {
        let pv = self.pv()?;
        let claim = self.claim();
        Some(if pv.is_finalized() {
            Stage::Finalized
        } else if matches!(pv.damage, Some(Damage::Object(_))) || pv.damage.is_some() && pv.import.is_some() {
            Stage::Unreadable
        } else if pv.abandoned {
            Stage::Abandoned
        } else if pv.import.is_some() {
            Stage::Importing
        } else if pv.damage.is_some() {
            Stage::Damaged
        } else if pv.claim.is_some() && claim.is_none() && pv.is_released() {
            Stage::Released
        } else if pv.deleting && pv.claim.is_none() {
            Stage::DeletedWithoutClaim
        } else if pv.deleting && claim.is_some_and(|claim| claim.volume_name.is_none()) {
            Stage::DeletedBeforeBinding
        } else {
            Stage::Active
        })
    }

    /// The PV, if it is in this stage.
    pub fn pv_in(&self, stage: Stage) -> Option<&'a Pv> {
        if self.stage() == Some(stage) { self.pv() } else { None }
    }

    /// The claim that the PV names by UID, if that exists and is not bound to another volume.
    pub fn claim(&self) -> Option<&'a Claim> {
        let claim = self.state.claims.get(&self.pv()?.claim.as_ref()?.uid)?;
        claim.may_use(self.id).then_some(claim)
    }

    /// The volume as the agent reports it, in the pool that the PV names.
    pub fn on_agent(&self) -> Option<&'a AgentVolume> {
        self.state.agents.volume_at(self.id, self.pv()?.location()?)
    }

    /// Whether the agent has begun the wipe, which nothing can take back.
    pub fn is_wiping(&self) -> bool {
        self.on_agent().is_some_and(AgentVolume::is_wiping)
    }

    pub fn is_lost(&self) -> bool {
        self.pv().is_some_and(|pv| loss::of(self.state, pv).is_some())
    }
}
