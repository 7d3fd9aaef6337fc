//! Saving a new volume's PersistentVolume.

use std::time::{Duration, Instant};

use berth_shared::{crash, proto::VolumeState, text};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::api::PostParams;

use super::{Error, Task};
use crate::model::{Pv, Site, Stored};

/// After so long, the API server has ended a request that went unanswered.
const SETTLED: Duration = Duration::from_secs(120);
/// How long a claim rests after its volume was rolled back.
const REST: Duration = Duration::from_secs(300);

/// What a task remembers of its saves.
pub struct Saves {
    /// When this task began, or last tried to save. An earlier leader may have tried just before.
    tried: Instant,
    refusals: u32,
    /// When a save last ended in a way that leaves open whether it took effect.
    unanswered: Option<Instant>,
    rolled_back: Option<(Instant, String)>,
}

impl Default for Saves {
    fn default() -> Self {
        Self { tried: Instant::now(), refusals: 0, unanswered: None, rolled_back: None }
    }
}

impl Saves {
    /// Why the claim rests, if it does.
    pub fn resting(&self) -> Option<String> {
        self.rolled_back.as_ref().filter(|(at, _)| at.elapsed() < REST).map(|(_, why)| why.clone())
    }
}

impl Task {
    /// Rolls back what earlier tries left of a claim that goes on waiting, once no save can still land.
    pub(super) async fn drop_leftovers(&self) -> Result<(), Error> {
        let leftovers: Vec<_> = {
            let world = self.context.cache.read();
            let is_leftover =
                |volume: &&Stored| volume.state == VolumeState::Prepared && world.reach(&volume.site).is_ok();
            world.stored(&self.id).iter().filter(is_leftover).map(|volume| volume.site.clone()).collect()
        };
        if !leftovers.is_empty() && self.saves.tried.elapsed() > SETTLED && self.live_pv().await?.is_none() {
            for site in &leftovers {
                self.clean_uncommitted(&self.id, site).await?;
            }
        }
        Ok(())
    }

    /// Creates the PersistentVolume, or finds the one that another try created, which may name another pool.
    pub(super) async fn save(&mut self, manifest: &PersistentVolume, site: &Site) -> Result<Pv, Error> {
        self.saves.tried = Instant::now();
        let kubernetes = &self.context.kubernetes;
        let api = kubernetes.all::<PersistentVolume>();
        let saved = match kubernetes.send(api.create(&PostParams::default(), &manifest.clone().into())).await {
            Err(error) if error.has_code(409) => Ok(kubernetes
                .send(api.get(self.id.as_str()))
                .await
                .map_err(|error| Error::Api("read the PersistentVolume", error))?),
            other => other.inspect(|_| crash::point("save the PersistentVolume")),
        };
        let refusal = match saved {
            Ok(found) => {
                let found = found.readable().map_err(|error| Error::Api("read the PersistentVolume", error.into()))?;
                let same_path =
                    found.spec.as_ref().map(|spec| &spec.local) == manifest.spec.as_ref().map(|spec| &spec.local);
                let names_claim = |pv: &Pv| pv.claim.as_ref().is_some_and(|named| named.uid == self.id.claim_uid());
                match Pv::from_object(found).filter(names_claim) {
                    Some(pv) if same_path || pv.site() != Some(site) => return Ok(pv),
                    _ => {
                        Error::Other(format!("PersistentVolume {} exists and is not this claim's: delete it", self.id))
                    }
                }
            }
            Err(error) if error.is_refusal() => Error::Api("save the PersistentVolume", error),
            Err(error) => {
                self.saves.unanswered = Some(Instant::now());
                return Err(Error::Api("save the PersistentVolume", error));
            }
        };
        self.saves.refusals += 1;
        let exhausted = self.context.options.save_attempts.is_some_and(|limit| self.saves.refusals >= limit.get());
        if !exhausted || self.saves.unanswered.is_some_and(|at| at.elapsed() < SETTLED) {
            return Err(refusal);
        }
        if let Some(pv) = self.live_pv().await? {
            return Ok(pv);
        }
        self.clean_uncommitted(&self.id, site).await?;
        let why =
            format!("the volume was rolled back after {} refusals: {}", self.saves.refusals, text::chain(&refusal));
        self.saves = Saves { rolled_back: Some((Instant::now(), why.clone())), ..Saves::default() };
        Err(Error::Other(why))
    }
}
