//! From a claim to a PersistentVolume: place, prepare all of the pod's volumes, and save this one's.

use std::time::{Duration, Instant};

use berth_shared::{crash, identifiers::Identifiers, proto, text};
use futures::future::join_all;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tonic::Code;

use super::{Error, Outcome, Task, attempts::Attempts, manifest::Manifest};
use crate::{
    agents::AgentError,
    api::names::k8s,
    events::{Notice, Reason},
    model::{Claim, ClaimRef, Site},
    placement::{Decision, Order, place},
    world::World,
};

/// How long a pool that refused is passed over. One that is merely full soon shows that in its inventory.
const SHUN: Duration = Duration::from_secs(15);
const SHUN_SILENT: Duration = Duration::from_secs(300);
const SHUN_FULL: Duration = Duration::from_secs(1);

/// A volume with its room reserved.
pub struct Target {
    pub order: Order,
    pub site: Site,
    pub pool_path: String,
    pub hostname: String,
    /// Of a device.
    identifiers: Identifiers,
    /// Whether no earlier try has prepared it there, so that no PersistentVolume can name it.
    is_new: bool,
}

impl Target {
    pub fn reserve(world: &mut World, order: Order, site: Site) -> Self {
        let id = order.claim.volume_id();
        let hostname = world.nodes.get(&site.node).and_then(|node| node.hostname()).cloned().unwrap_or_default();
        let pool_path = world.reach(&site).map(|pool| pool.path.clone()).unwrap_or_default();
        let device = world.reach(&site).ok().and_then(|pool| pool.device.as_ref());
        let identifiers = device.map(|device| device.identifiers.clone()).unwrap_or_default();
        let is_new = !world.is_stored_at(&id, &site);
        world.reserve(id, site.clone(), order.request.size);
        Self { order, site, pool_path, hostname, identifiers, is_new }
    }

    pub fn manifest(&self, volume: &proto::Volume) -> PersistentVolume {
        let Self { order, site, pool_path, hostname, identifiers, .. } = self;
        let (storage, class, claim) = (&*order.storage, &order.class, order.claim.reference.to_reference());
        let access_modes = order.request.access_modes.clone();
        Manifest { storage, class, site, pool_path, hostname, identifiers, volume, access_modes, claim }
            .provisioning(order)
    }

    pub fn request(&self) -> proto::PrepareRequest {
        let Order { claim, request, storage, .. } = &self.order;
        let volumes = &storage.spec.volumes;
        let mode = volumes.permissions.as_ref().and_then(|octal| u32::from_str_radix(octal, 8).ok());
        proto::PrepareRequest {
            node: self.site.node.clone(),
            pool_id: self.site.pool.to_string(),
            volume_id: claim.volume_id().to_string(),
            claim: Some(claim.reference.to_proto()),
            size_bytes: request.size.0,
            layout: proto::Layout::from(volumes.layout).into(),
            block: request.block,
            fs_type: volumes.fs_type_of(request.block).unwrap_or_default(),
            cleanup: Some(storage.spec.cleanup.to_proto(false)),
            permissions: Some(proto::Permissions {
                mode: mode.unwrap_or(0o777),
                uid: volumes.uid.unwrap_or(0),
                gid: volumes.gid.unwrap_or(0),
            }),
        }
    }
}

impl Task {
    pub(super) async fn provision(&mut self, claim: &Claim) -> Result<Outcome, Error> {
        let about = claim.reference.to_reference();
        let notice = |message| Notice { about, reason: Reason::ProvisioningFailed, message };
        if let Some(why) = self.saves.resting() {
            return Ok(Outcome::Blocked(notice(why), None));
        }
        let pod = self.context.cache.read().pods_of(claim).first().map(|(uid, ..)| uid.to_string());
        let shared = self.all_attempts.of(pod.as_deref().unwrap_or(claim.reference.uid.as_str()));
        let mut attempts = self.attempts.insert(shared).clone().lock_owned().await;

        if let Some(left) = attempts.rest_left(Instant::now()) {
            return Ok(Outcome::Idle(Some(left)));
        }
        // Deciding and reserving are one step, so that no two claims count on the same room.
        let history = attempts.history(Instant::now());
        let placed = self.context.cache.update(|world| {
            let claim = world.claims.get(&claim.reference.uid).filter(|_| !world.pvs.contains_key(&self.id));
            let started = Instant::now();
            let decision = claim.filter(|claim| claim.wants_volume()).map(|claim| place(world, claim, &history));
            if matches!(decision, Some(Decision::Wait(_))) {
                attempts.searched_in_vain(started.elapsed(), Instant::now());
            }
            match decision {
                Some(Decision::Place(plan)) => {
                    Ok(plan.into_iter().map(|(order, site)| Target::reserve(world, order, site)).collect())
                }
                other => Err(other),
            }
        });
        match placed {
            Ok::<Vec<_>, _>(targets) => {
                let outcome = self.realise(&targets, &mut attempts).await;
                self.context
                    .cache
                    .update(|world| targets.iter().for_each(|t| world.release(&t.order.claim.volume_id())));
                outcome
            }
            Err(Some(Decision::HandBack { node, claims, why })) => {
                self.select(claims, None, &mut attempts).await?;
                attempts.node_handed_back(node, Instant::now());
                let message = format!("{why}. The claim is handed back to the scheduler");
                if self.voice.interject(Instant::now()) {
                    self.context.events.tell(claim.reference.to_reference(), Reason::ProvisioningFailed, message);
                }
                Ok(Outcome::Idle(None))
            }
            Err(Some(Decision::Select { node, claims })) => {
                self.select(claims, Some(node), &mut attempts).await.map(|()| Outcome::Idle(None))
            }
            Err(Some(Decision::Wait(why))) => {
                self.drop_leftovers().await?;
                Ok(Outcome::Unplaced(notice(why.message), why.cause, attempts.next_change(Instant::now())))
            }
            Err(Some(Decision::Busy)) => Ok(Outcome::Idle(Some(Duration::from_millis(100)))),
            Err(Some(Decision::AwaitSiblings)) => {
                attempts.await_siblings(Instant::now());
                Ok(Outcome::Idle(attempts.next_change(Instant::now()).or(Some(Duration::ZERO))))
            }
            Err(_) => self.drop_leftovers().await.map(|()| Outcome::Idle(None)),
        }
    }

    async fn realise(&mut self, targets: &[Target], attempts: &mut Attempts) -> Result<Outcome, Error> {
        let context = self.context.clone();
        let prepare = async |target: &Target| context.links.get(&target.site.node)?.prepare(target.request()).await;
        let results: Vec<Result<_, AgentError>> = join_all(targets.iter().map(prepare)).await;
        if results.iter().any(Result::is_err) {
            for (target, result) in targets.iter().zip(results) {
                match result {
                    Err(error) => {
                        let shun = match error.status.code() {
                            Code::ResourceExhausted => SHUN_FULL,
                            Code::DeadlineExceeded => SHUN_SILENT,
                            _ => SHUN,
                        };
                        tracing::info!(volume = %self.id, error = text::chain(&error), "a pool refused");
                        attempts.refused(target.site.clone(), Instant::now() + shun, error.words());
                    }
                    // Half a pod's volumes must not hold room while it waits. What stays is rolled back later.
                    Ok(_) if target.is_new => {
                        drop(self.clean_uncommitted(&target.order.claim.volume_id(), &target.site).await)
                    }
                    Ok(_) => {}
                }
            }
            return Ok(Outcome::Again);
        }

        let mut prepared = targets.iter().zip(results.into_iter().flatten());
        let Some((target, volume)) = prepared.find(|(target, _)| target.order.claim.volume_id() == self.id) else {
            return Err(Error::Other("the claim is not among those that were placed".into()));
        };
        let Target { order, site, pool_path, .. } = target;
        let saved = self.save(&target.manifest(&volume), site).await;
        // This comes after the save, which it would otherwise compete with.
        if !std::mem::replace(&mut self.announced, true) {
            let message =
                format!("making a volume of {} from LocalStorage {}", order.request.size, order.storage.name_any());
            context.events.tell(order.claim.reference.to_reference(), Reason::Provisioning, message);
        }
        let pv = saved?;
        self.just_saved = Some(pv.uid.clone());
        if pv.site() == Some(site) {
            let mut message = format!("made volume {} on node {}, in {pool_path}", self.id, site.node);
            if let Some(selected) = order.claim.selected_node.as_ref().filter(|selected| **selected != site.node) {
                message +=
                    &format!(", which suits its size, group and pod better than the scheduler's node {selected}");
            }
            context.events.tell(order.claim.reference.to_reference(), Reason::ProvisioningSucceeded, message);
            if pv.kept_by_claim {
                self.tell_kept(&order.claim.reference);
            }
        }
        // The pod's other claims must see it before the watch does. Its finalizer keeps it from having gone already.
        context.cache.update(|world| {
            if !world.pvs.contains_key(&self.id) {
                world.set_pv(self.id.clone(), Some(pv));
            }
        });
        Ok(Outcome::Done)
    }

    /// Sets the selected node of each claim, if the claim has not changed. With none, the scheduler chooses again.
    async fn select(
        &self,
        claims: Vec<(ClaimRef, String)>,
        node: Option<String>,
        attempts: &mut Attempts,
    ) -> Result<(), Error> {
        let kubernetes = &self.context.kubernetes;
        for (claim, version) in claims {
            let api = kubernetes.within::<PersistentVolumeClaim>(&claim.namespace);
            let patch = Patch::Merge(
                json!({"metadata": {"resourceVersion": version, "annotations": {k8s::SELECTED_NODE: node}}}),
            );
            let patched = kubernetes.send(api.patch(&claim.name, &PatchParams::default(), &patch)).await;
            patched.map_err(|error| Error::Api("change the claim's selected node", error))?;
            crash::point("change the claim's selected node");
            attempts.claim_changed(claim.uid, version);
        }
        Ok(())
    }
}
