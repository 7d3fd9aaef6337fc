//! Taking over another provisioner's volume, and giving it back. The PersistentVolume's annotation says which.

use std::path::Path;

use berth_shared::proto;
use serde_json::json;

use super::{Error, Outcome, Task};
use crate::{
    api::names::{self, import},
    events::Reason,
    model::{Pv, Site},
};

impl Task {
    /// With no `path`, this undoes the import.
    pub(super) async fn import(&self, pv: &Pv, site: &Site, path: Option<&str>) -> Result<Outcome, Error> {
        let link = self.context.links.get(&site.node)?;
        let proto::CommitRequest { node, pool_id, volume_id, pv_uid, .. } = pv.commit_request(site);
        let Some(path) = path else {
            link.disown(proto::DisownRequest { node, pool_id, volume_id, pv_uid }).await?;
            return self.answer(pv, import::UNDONE).await.map(|_| Outcome::Written);
        };
        let pool_path = pv.site.as_ref().map_or("", |(_, pool_path)| pool_path);
        let outside = |_| Error::Other(format!("{path} is not in the pool {pool_path}"));
        let within =
            if pv.is_device() { Path::new("") } else { Path::new(path).strip_prefix(pool_path).map_err(outside)? };
        let request = proto::ImportRequest {
            node,
            pool_id,
            volume_id,
            pv_uid,
            claim: pv.claim.as_ref().map(|claim| claim.to_proto()),
            size_bytes: pv.size.0,
            path: within.to_string_lossy().into(),
            block: pv.block,
            cleanup: self.context.cache.read().cleanup_of(pv).ok().map(|cleanup| cleanup.to_proto(false)),
        };
        link.import(request).await?;
        if self.answer(pv, import::DONE).await? {
            self.context.events.tell(
                pv.to_reference(),
                Reason::VolumeImported,
                format!("Berth looks after {path} from now on"),
            );
        }
        Ok(Outcome::Written)
    }

    async fn answer(&self, pv: &Pv, state: &str) -> Result<bool, Error> {
        let change =
            json!({"metadata": {"resourceVersion": pv.resource_version, "annotations": {names::IMPORT: state}}});
        self.write("record how far the import is", self.patch_pv(change)).await
    }
}
