//! Granting an admin's wish for a volume: binding it to a claim again, or wiping an orphan.

use std::time::Duration;

use berth_shared::{
    ids::Uid,
    proto::{self, clean_request::Condition},
};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::api::PostParams;
use serde_json::json;

use super::{Error, Outcome, Task, decide::Adoption, reclaim::clean_request};
use crate::{
    agents::Hindrance,
    api::names::{self, k8s},
    events::{Notice, Reason},
    ledger,
    model::{Ledger, Node, Pv, Site, Wish},
};

impl Task {
    pub(super) async fn retain(&self, pv: &Pv) -> Result<Outcome, Error> {
        let change = json!({
            "metadata": {"resourceVersion": pv.resource_version},
            "spec": {"persistentVolumeReclaimPolicy": "Retain"},
        });
        self.write("set the PersistentVolume to Retain", self.patch_pv(change)).await.map(|_| Outcome::Written)
    }

    pub(super) async fn adopt(&self, step: &Adoption) -> Result<Outcome, Error> {
        match step {
            Adoption::Drop(pv, under_claim) => {
                let may_go =
                    *under_claim || self.live_claim(pv.claim.as_ref()).await?.is_none_or(|c| !c.is_bound_to(&pv.id));
                if may_go && self.write("delete the old PersistentVolume", self.delete_pv(pv)).await? {
                    // A bound claim is Lost until the new one takes this one's place.
                    let finalizers = [names::FINALIZER, k8s::PV_PROTECTION];
                    let change =
                        json!({"metadata": {"uid": pv.uid, "$deleteFromPrimitiveList/finalizers": finalizers}});
                    self.write("release the old PersistentVolume", self.patch_pv(change)).await?;
                }
            }
            Adoption::Create(_, manifest) => {
                let api = self.context.kubernetes.all::<PersistentVolume>();
                self.write(
                    "save the adopted PersistentVolume",
                    api.create(&PostParams::default(), &(**manifest).clone().into()),
                )
                .await?;
            }
            Adoption::Swap(pv, site, previous, claim) => {
                let (previous_pv_uid, claim) = (previous.to_string(), claim.to_proto());
                let message =
                    format!("adopted for the claim {}/{}, with the policy Retain", claim.namespace, claim.name);
                let request = proto::CommitRequest { previous_pv_uid, claim: Some(claim), ..pv.commit_request(site) };
                self.context.links.get(&site.node)?.commit(request).await?;
                self.context.events.tell(pv.to_reference(), Reason::VolumeAdopted, message);
                return Ok(Outcome::Done);
            }
        }
        Ok(Outcome::Written)
    }

    /// Whether live reads show the purge as asked for, and not as lapsed.
    async fn purge_stands(&self, site: &Site, owner: &Uid) -> Result<bool, Error> {
        let kubernetes = &self.context.kubernetes;
        let by_name = kube::api::ListParams::default().fields(&format!("metadata.name={}", site.node));
        let nodes = kubernetes.find(&kubernetes.all(), &by_name, |_| true).await;
        let nodes = nodes.map_err(|error| Error::Api("read the Node", error))?;
        let asked = (self.id.clone(), Wish::Purge { token: owner.to_string() });
        let ledger = ledger::read(&self.context).await.map_err(|error| Error::Api("read the ledger", error))?;
        Ok(nodes.into_iter().any(|node| Node::from_object(node).wishes.contains(&asked))
            && !ledger.has_lapsed(&site.node, &self.id, owner.as_str()))
    }

    /// Returns once the world shows the volume whole, and no request to purge it.
    async fn until_purge_is_withdrawn(&self, site: &Site, owner: &Uid) {
        let asked = Wish::Purge { token: owner.to_string() };
        let is_whole =
            |volume: &crate::model::Stored| volume.site == *site && volume.state == proto::VolumeState::Committed;
        let is_withdrawn = || {
            let world = self.context.cache.read();
            world.stored(&self.id).iter().any(is_whole)
                && !world.wishes(&self.id).any(|(node, wish)| *node == site.node && *wish == asked)
        };
        while !is_withdrawn() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Records that a purge does nothing from now on, unless the volume turns out to have lost its PersistentVolume.
    pub(super) async fn lapse_purge(&self, node: &str, token: &str, why: &str) -> Result<Outcome, Error> {
        let is_cached = self.context.cache.read().pvs.contains_key(&self.id);
        if is_cached && matches!(self.live_pv().await, Ok(None)) {
            return Ok(Outcome::Written);
        }
        let (key, value) = Ledger::lapsed_purge(node, &self.id, token);
        let seen = self.context.cache.read().ledger.clone();
        match ledger::write(&self.context, &seen, [(key, Some(value))].into()).await {
            Err(error) if error.is_stale() => return Ok(Outcome::Written),
            written => written.map_err(|error| Error::Api("record that the purge has lapsed", error))?,
        }
        let message = format!(
            "volume {} is not purged, now or later, since {why}: remove the Node's annotation {}{}",
            self.id,
            names::PURGE_PREFIX,
            self.id
        );
        self.context.events.tell(Node::reference(node), Reason::VolumeFailedDelete, message);
        Ok(Outcome::Written)
    }

    /// The agent wipes only if the record still has `owner`, so an adoption that came first stands.
    pub(super) async fn purge(&self, site: &Site, owner: &Uid) -> Result<Outcome, Error> {
        self.context.cache.read().claimed_by_stranger(&self.id).map_err(Error::Other)?;
        let names_it = |pv: Pv| pv.uid == *owner || pv.site().is_none_or(|named| named.pool == site.pool);
        if self.live_pv().await?.is_some_and(names_it) {
            // The purge lapses once the watch shows that.
            return Ok(Outcome::Written);
        }
        // The request may have been withdrawn, or have lapsed under another leader.
        let is_wiping =
            |volume: &crate::model::Stored| volume.site == *site && volume.state == proto::VolumeState::Wiping;
        if !self.context.cache.read().stored(&self.id).iter().any(is_wiping) && !self.purge_stands(site, owner).await? {
            return Ok(Outcome::Written);
        }
        let cleanup = {
            let world = self.context.cache.read();
            let storage = world.reach(site).ok().and_then(|pool| world.storages.get(&pool.storage));
            storage.map(|storage| storage.spec.cleanup.to_proto(false))
        };
        let request = proto::CleanRequest {
            cleanup,
            keep_stronger_method: true,
            ..clean_request(&self.id, site, Condition::PvUid(owner.to_string()))
        };
        let notice = |reason, message| Notice { about: Node::reference(&site.node), reason, message };
        let link = self.context.links.get(&site.node)?;
        // A call can wait for a frozen disk. Once it is dropped, the agent does not begin it.
        let answer = tokio::select! {
            biased;
            answer = link.clean(request) => answer?,
            () = self.until_purge_is_withdrawn(site, owner) => return Ok(Outcome::Written),
        };
        Ok(match answer {
            Some(Hindrance::Silent) => Outcome::Idle(Some(Duration::ZERO)),
            Some(hindrance) => {
                Outcome::Blocked(notice(Reason::VolumeFailedDelete, format!("{}: {hindrance}", self.id)), None)
            }
            None => {
                self.context.events.send(notice(Reason::VolumeDelete, format!("wiped the orphan {}", self.id)));
                Outcome::Done
            }
        })
    }
}
