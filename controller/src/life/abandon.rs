//! Giving up a lost volume. The mark and Retain come first, so this resumes anywhere and never ends in a wipe.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, PersistentVolumeClaim, Pod};
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams, Preconditions},
};
use serde_json::json;

use super::{
    Error, Outcome, Task,
    decide::{Action, lost},
};
use crate::{
    api::names::{self, k8s},
    events::{Notice, Reason},
    ledger,
    model::{Claim, Pv},
    world::Loss,
};

/// How soon it is checked whether the claim has got another pod.
const LOOK_EVERY: Duration = Duration::from_secs(10);

impl Task {
    /// Marks the PersistentVolume, if live reads agree with the world.
    pub(super) async fn abandon(&mut self, pv: &Pv) -> Result<Outcome, Error> {
        let Some(site) = pv.site() else { return Ok(Outcome::Written) };
        let (loss, seen) = {
            let world = self.context.cache.read();
            (world.loss(pv), world.bound_claim(pv).map(|claim| claim.resource_version.clone()))
        };
        if self.live_claim(pv.claim.as_ref()).await?.map(|claim| claim.resource_version) != seen
            || loss == Some(Loss::Node) && self.has_node(&site.node, &pv.hostname).await?
        {
            return Ok(Outcome::Written);
        }
        let current = ledger::read(&self.context).await.map_err(|error| Error::Api("read the ledger", error))?;
        let now = self.now();
        let changes = {
            let world = self.context.cache.read();
            if lost::decide(&world, &current, pv, now) != Some(Action::Abandon(pv.clone())) {
                return Ok(Outcome::Written);
            }
            let (claim, windows) = (world.bound_claim(pv), world.storages.values().map(|s| s.spec.lost_nodes.window()));
            let (node, group) = (claim.map(|_| site.node.as_str()), claim.and_then(|claim| world.group_of(claim)));
            current.note(node, group, windows.max().unwrap_or_default(), now.time)
        };
        // The brake must count this node before anything of it is deleted.
        if !changes.is_empty() {
            match ledger::write(&self.context, &current, changes).await {
                Err(error) if error.is_stale() => return Ok(Outcome::Again),
                written => written.map_err(|error| Error::Api("write the ledger", error))?,
            }
        }
        let mark = json!({
            "metadata": {"resourceVersion": pv.resource_version, "annotations": {names::ABANDONED: pv.uid}},
            "spec": {"persistentVolumeReclaimPolicy": "Retain"},
        });
        self.write("mark the PersistentVolume as abandoned", self.patch_pv(mark)).await?;
        Ok(Outcome::Written)
    }

    async fn has_node(&self, name: &str, hostname: &str) -> Result<bool, Error> {
        let (nodes, any) = (self.context.kubernetes.all::<Node>(), ListParams::default);
        for params in
            [any().fields(&format!("metadata.name={name}")), any().labels(&format!("{}={hostname}", k8s::HOSTNAME))]
        {
            let found = self.context.kubernetes.find(&nodes, &params, |_| true).await;
            if !found.map_err(|error| Error::Api("look for the Node", error))?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Deletes the claim, its pods and then the PersistentVolume, which is marked and set to Retain.
    pub(super) async fn retire(&self, pv: &Pv) -> Result<Outcome, Error> {
        // The pods are read first. If the claim is then still the old one, none of them has a new claim of its name.
        let pods = match &pv.claim {
            Some(claim) => self.live_pods(claim, "").await?,
            None => Vec::new(),
        };
        if let Some(claim) = self.live_claim(pv.claim.as_ref()).await?.filter(|claim| claim.is_bound_to(&pv.id)) {
            return self.evict(pv, &claim, pods).await;
        }
        if pv.deleting {
            return self.let_go(pv).await;
        }
        if self.write("delete the abandoned PersistentVolume", self.delete_pv(pv)).await? {
            self.context.metrics.lost_deleted("PersistentVolume");
            let message = "gave the volume up. Nothing was wiped: if its disk returns, it can be adopted".into();
            self.context.events.tell(pv.to_reference(), Reason::VolumeAbandoned, message);
        }
        Ok(Outcome::Written)
    }

    async fn evict(&self, pv: &Pv, claim: &Claim, pods: Vec<Pod>) -> Result<Outcome, Error> {
        let (kubernetes, about) = (&self.context.kubernetes, claim.reference.to_reference());
        let notice = |message| Notice { about: about.clone(), reason: Reason::VolumeAbandoned, message };
        let only =
            |uid, resource_version| DeleteParams::default().preconditions(Preconditions { uid, resource_version });
        if claim.keep && !claim.deleting {
            let message = format!("volume {} is given up, but this claim stays until it loses {}", pv.id, names::KEEP);
            return Ok(Outcome::Blocked(notice(message), None));
        }
        if !claim.deleting {
            let claims = kubernetes.within::<PersistentVolumeClaim>(&claim.reference.namespace);
            let params = only(about.uid.clone(), Some(claim.resource_version.clone()));
            if !self.write("delete the lost volume's claim", claims.delete(&claim.reference.name, &params)).await? {
                return Ok(Outcome::Again);
            }
            self.context.metrics.lost_deleted("PersistentVolumeClaim");
            self.context
                .events
                .send(notice(format!("deleted this claim and its pods, since volume {} is given up", pv.id)));
        }
        for pod in pods {
            // No kubelet would confirm the end of a pod on a dead node.
            let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
            let is_alive = node
                .is_some_and(|node| self.context.cache.read().nodes.get(node).is_some_and(|node| node.may_be_alive()));
            if pod.metadata.deletion_timestamp.is_none() || !is_alive {
                let params = DeleteParams { grace_period_seconds: (!is_alive).then_some(0), ..only(pod.uid(), None) };
                let (pods, name) = (kubernetes.within::<Pod>(&claim.reference.namespace), pod.name_any());
                self.write("delete the lost volume's pod", pods.delete(&name, &params)).await?;
            }
        }
        let message = "the claim is being deleted: if this lasts, check its finalizers and its pods".into();
        Ok(Outcome::Blocked(notice(message), Some(LOOK_EVERY)))
    }
}
