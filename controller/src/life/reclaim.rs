//! The end of a volume's life: wiping it, keeping it, or rolling it back.

use berth_shared::{
    ids::{Uid, VolumeId},
    proto::{self, VolumeState, clean_request::Condition},
};
use serde_json::json;

use super::{Error, Outcome, Task};
use crate::{
    agents::Hindrance,
    api::names,
    events::{Notice, Reason},
    model::{ClaimRef, Phase, Pv, Site, Stored},
};

pub fn clean_request(id: &VolumeId, Site { node, pool }: &Site, condition: Condition) -> proto::CleanRequest {
    proto::CleanRequest {
        node: node.clone(),
        pool_id: pool.to_string(),
        volume_id: id.to_string(),
        condition: Some(condition),
        cleanup: None,
        keep_stronger_method: false,
    }
}

impl Task {
    pub(super) async fn reclaim(&mut self, pv: &Pv, site: &Site) -> Result<Outcome, Error> {
        let is_wiping = |volume: &Stored| volume.site == *site && volume.state == VolumeState::Wiping;
        let begun = pv.deleting && self.context.cache.read().stored(&self.id).iter().any(is_wiping);
        if !begun && !self.pass_point_of_no_return(pv).await? {
            return Ok(Outcome::Written);
        }
        let by_job = pv.is_device() && self.context.options.wipe_job_pod.is_some();
        // A wipe that has begun goes on by its recorded method, if no other is known.
        let cleanup = self.context.cache.read().cleanup_of(pv).ok().map(|cleanup| cleanup.to_proto(by_job));
        let request =
            proto::CleanRequest { cleanup, ..clean_request(&self.id, site, Condition::PvUid(pv.uid.to_string())) };
        match self.context.links.get(&site.node)?.clean(request).await? {
            Some(Hindrance::NeedsJob(failure)) => return self.see_to_job(pv, site, &failure).await,
            Some(Hindrance::Silent) => return Ok(Outcome::Idle(Some(std::time::Duration::ZERO))),
            Some(hindrance) => {
                let notice = Notice {
                    about: pv.to_reference(),
                    reason: Reason::VolumeFailedDelete,
                    message: hindrance.to_string(),
                };
                return Ok(Outcome::Blocked(notice, None));
            }
            None if by_job => self.remove_job().await?,
            None => {}
        }
        // After a crash here, the next Clean finds the volume absent from its verified pool.
        let change = json!({"metadata": {"uid": pv.uid, "$deleteFromPrimitiveList/finalizers": [names::FINALIZER]}});
        self.write("drop the finalizer after the wipe", self.patch_pv(change)).await?;
        self.context.events.tell(
            pv.to_reference(),
            Reason::VolumeDelete,
            format!("wiped the volume on node {}", site.node),
        );
        self.reclaimed = true;
        Ok(Outcome::Written)
    }

    /// Deletes the PersistentVolume, unless the decision to do so turns out to be stale.
    async fn pass_point_of_no_return(&self, pv: &Pv) -> Result<bool, Error> {
        // Kubernetes sets Released only after a live read. But after a failure, or when an admin has pointed the
        // volume at another claim, the phase says nothing about the claim that is named now.
        let doubted = pv.claim.as_ref().filter(|claim| pv.phase != Phase::Released || claim.uid != self.id.claim_uid());
        Ok(self.live_claim(doubted).await?.is_none()
            && self.write("delete the PersistentVolume", self.delete_pv(pv)).await?)
    }

    pub(super) async fn let_go(&self, pv: &Pv) -> Result<Outcome, Error> {
        let change =
            json!({"resourceVersion": pv.resource_version, "$deleteFromPrimitiveList/finalizers": [names::FINALIZER]});
        if self.write("drop the finalizer", self.patch_pv(json!({"metadata": change}))).await?
            && !pv.abandoned
            && let Some((site, path)) = &pv.site
        {
            let message = format!("the data stays on node {}, in {path}/volumes/{}", site.node, self.id);
            self.context.events.tell(pv.to_reference(), Reason::VolumeKept, message);
        }
        Ok(Outcome::Written)
    }

    pub(super) async fn record_keep(&self, pv: &Pv, claim: Option<&Uid>) -> Result<Outcome, Error> {
        let change = json!({"resourceVersion": pv.resource_version, "annotations": {names::KEPT_BY_CLAIM: claim}});
        if self.write("record the claim's wish to keep", self.patch_pv(json!({"metadata": change}))).await?
            && let Some(claim) = claim.and(pv.claim.as_ref())
        {
            self.tell_kept(claim);
        }
        Ok(Outcome::Written)
    }

    pub(super) fn tell_kept(&self, claim: &ClaimRef) {
        let message = format!("volume {} will not be wiped when this claim is deleted", self.id);
        self.context.events.tell(claim.to_reference(), Reason::VolumeKept, message);
    }

    pub(super) async fn roll_back(&self, site: &Site, claim: &ClaimRef) -> Result<Outcome, Error> {
        // The claim is read first: once it is gone, no PersistentVolume that appears later can be bound.
        let claimed = self.live_claim(Some(claim)).await?.is_some();
        let names_it = |pv: Pv| pv.site().is_none_or(|named| self.context.cache.read().may_be_one_pool(named, site));
        let is_foreign = self.context.cache.read().claimed_by_stranger(&self.id).is_err();
        let wanted = if is_foreign { claimed } else { self.live_pv().await?.map_or(claimed, names_it) };
        if wanted {
            return Ok(Outcome::Written);
        }
        self.clean_uncommitted(&self.id, site).await?;
        Ok(Outcome::Done)
    }

    pub(super) async fn clean_uncommitted(&self, id: &VolumeId, site: &Site) -> Result<(), Error> {
        let request = clean_request(id, site, Condition::OnlyIfUncommitted(true));
        if let Some(hindrance) = self.context.links.get(&site.node)?.clean(request).await? {
            return Err(Error::Other(hindrance.to_string()));
        }
        tracing::info!(volume = %id, node = site.node, "rolled back");
        Ok(())
    }
}
