//! Tenants write to their volumes as soon as they can. What they wrote must stay until they give it up.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::{
    consent::Consent,
    verdict::{Promise, Verdict, require},
};
use crate::{
    api::{object::Object, server::ApiServer},
    counts::{Counts, Occurrence},
    node::{Node, disk::Record},
    objects::{bound_claim, node_of, pvs, volume_id},
};

const FILE: &str = "precious";

/// By node and volume ID.
#[derive(Default)]
pub struct Tenants(BTreeMap<(String, String), Data>);

/// A file whose content is its volume's ID.
struct Data {
    path: PathBuf,
    /// The PV UID in the volume's record. `None` for another provisioner's volume.
    owner: Option<String>,
    /// The ID that the pool had when the file was written, if that could be read.
    pool_id: Option<String>,
    has_begun_wipe: bool,
}

impl Tenants {
    pub fn has_data(&self, pv: &Value) -> bool {
        self.0.contains_key(&(node_of(pv).into(), volume_id(pv)))
    }

    pub fn write(&mut self, api: &ApiServer, node: &Node, records: &[Record], counts: &mut Counts) -> Verdict {
        for pv in pvs(api).iter().filter(|pv| pv.phase() == "Bound" && node_of(pv) == node.name) {
            let id = volume_id(pv);
            let record = records.iter().find(|record| record.id == id);
            let dir = Path::new(pv.text("/spec/local/path"));
            let can_write =
                bound_claim(api, pv).is_some() && !record.is_some_and(|record| record.is_wiping) && dir.exists();
            if !can_write || self.has_data(pv) {
                continue;
            }
            require!(
                Promise::TenantsAreApart,
                fs::read_dir(dir).unwrap().count() == 0,
                "the new volume {id} is not empty"
            );
            let (path, owner) = (dir.join(FILE), record.and_then(|record| record.pv_uid.clone()));
            fs::write(&path, &id).unwrap();
            let data = Data { path, owner, pool_id: node.disk.pool_id(), has_begun_wipe: false };
            self.0.insert((node.name.into(), id), data);
            counts.add(Occurrence::TenantWrote);
        }
        Ok(())
    }

    /// A wipe is judged when it begins, since nothing can stop it then.
    pub fn check_data(
        &mut self,
        api: &ApiServer,
        node: &Node,
        records: &[Record],
        consent: &Consent,
        counts: &mut Counts,
    ) -> Verdict {
        let pool_id = node.disk.pool_id();
        let mut wiped = Vec::new();
        for (key @ (_, id), data) in self.0.iter_mut().filter(|((on_node, _), _)| on_node == node.name) {
            let record = records.iter().find(|record| record.id == *id);
            let is_intact = fs::read_to_string(node.disk.locate(&data.path)).is_ok_and(|content| content == *id);
            if is_intact && !record.is_some_and(|record| record.is_wiping) {
                require!(Promise::NothingLeaks, !data.has_begun_wipe, "the wipe of {id} has ended and left its data");
                let owner = record.and_then(|record| record.pv_uid.clone());
                if data.owner.is_some() && owner.is_some() && data.owner != owner {
                    counts.add(Occurrence::VolumeAdopted);
                }
                data.owner = owner;
                let has_new_id =
                    data.owner.is_some() && data.pool_id.is_some() && pool_id.is_some() && data.pool_id != pool_id;
                require!(Promise::UnseenIsNotGone, !has_new_id, "the pool of {id} has got a new ID");
            } else if !data.has_begun_wipe {
                let reason = data.owner.as_ref().and_then(|owner| consent.reason_to_wipe(api, node.name, id, owner));
                require!(
                    Promise::OnlyAReleaseDestroysData,
                    reason.is_some(),
                    "{id} is wiped on node {}, and its owner {:?} has not given it up",
                    node.name,
                    data.owner
                );
                counts.add(reason.unwrap());
                data.has_begun_wipe = true;
            }
            wiped.extend((!is_intact).then(|| key.clone()));
        }
        self.0.retain(|key, _| !wiped.contains(key));
        Ok(())
    }
}
