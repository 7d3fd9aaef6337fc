//! The reads and writes that several of a volume's steps make.

use berth_shared::crash;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions},
};
use serde_json::Value;

use super::{Error, Task};
use crate::{
    decode::Decoded,
    model::{Claim, ClaimRef, Pv, claims_of},
};

impl Task {
    /// Makes a durable step, and returns whether it took effect. One that met a changed object did not, and the watch
    /// is about to show why.
    pub(super) async fn write<T>(
        &self,
        step: &'static str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<bool, Error> {
        match self.context.kubernetes.send(request).await {
            Ok(_) => crash::point(step),
            Err(error) if error.is_stale() => return Ok(false),
            Err(error) => return Err(Error::Api(step, error)),
        }
        Ok(true)
    }

    fn pv_name(&self) -> String {
        self.context.cache.read().pvs.get(&self.id).map_or(self.id.as_str(), Pv::name).into()
    }

    pub(super) async fn patch_pv(&self, change: Value) -> kube::Result<Decoded<PersistentVolume>> {
        self.context.kubernetes.all().patch(&self.pv_name(), &PatchParams::default(), &Patch::Strategic(change)).await
    }

    /// Only if it is still as it was seen. That is checked for an object that is already being deleted, too.
    pub(super) async fn delete_pv(&self, pv: &Pv) -> kube::Result<()> {
        let same = Preconditions { uid: Some(pv.uid.to_string()), resource_version: Some(pv.resource_version.clone()) };
        let api = self.context.kubernetes.all::<PersistentVolume>();
        api.delete(pv.name(), &DeleteParams::default().preconditions(same)).await.map(drop)
    }

    /// A PersistentVolume of its name that is not Berth's is an error, so that it never passes for none.
    pub(super) async fn live_pv(&self) -> Result<Option<Pv>, Error> {
        let (kubernetes, name) = (&self.context.kubernetes, self.pv_name());
        let found = kubernetes.get(&kubernetes.all::<PersistentVolume>(), &name).await;
        let Some(found) = found.map_err(|error| Error::Api("read the PersistentVolume", error))? else {
            return Ok(None);
        };
        let is_foreign = || Error::Other(format!("PersistentVolume {name} is not Berth's: delete it, or import it"));
        Pv::from_object(found).map(Some).ok_or_else(is_foreign)
    }

    /// This very claim, if the API server has it and it may use the volume.
    pub(super) async fn live_claim(&self, claim: Option<&ClaimRef>) -> Result<Option<Claim>, Error> {
        let Some(claim) = claim else { return Ok(None) };
        let api = self.context.kubernetes.within::<PersistentVolumeClaim>(&claim.namespace);
        let found = self.context.kubernetes.get(&api, &claim.name).await;
        let found = found.map_err(|error| Error::Api("read the claim", error))?.and_then(Claim::from_object);
        Ok(found.filter(|found| found.reference == *claim && found.may_use(&self.id)))
    }

    /// The pods that name a claim, of those that match a field selector and can be read.
    pub(super) async fn live_pods(&self, claim: &ClaimRef, fields: &str) -> Result<Vec<Pod>, Error> {
        let (api, params) =
            (self.context.kubernetes.within::<Pod>(&claim.namespace), ListParams::default().fields(fields));
        let uses = |Decoded { object: pod, .. }: &Decoded<Pod>| {
            pod.spec.as_ref().is_some_and(|spec| claims_of(&pod.name_any(), spec).contains(&claim.name))
        };
        self.context.kubernetes.find(&api, &params, uses).await.map_err(|error| Error::Api("list the pods", error))
    }
}
