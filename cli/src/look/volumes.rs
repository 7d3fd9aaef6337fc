//! `volumes` and `orphans`.

use std::collections::HashMap;

use berth_controller::insight::{Phase, Pv, Site, obstacle};
use berth_shared::{
    ids::VolumeId,
    proto::{Volume, VolumeState},
};
use serde::Serialize;

use crate::{
    Finding,
    cluster::Cluster,
    options::Only,
    output::{self, Cell, Row, cell, size, yes_or_no},
    picture::Picture,
};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeRow {
    /// The PersistentVolume's, if there is one.
    pub name: String,
    pub id: String,
    pub namespace: String,
    pub claim: String,
    pub node: String,
    pub state: String,
    pub size_bytes: u64,
    pub used_bytes: Option<u64>,
    /// Absent while no agent reports the volume.
    pub size_enforced: Option<bool>,
    pub layout: String,
    pub pool_id: String,
    pub path: String,
    pub problem: String,
    /// The UID in its record.
    pub token: String,
    #[serde(skip)]
    pub block: bool,
}

impl VolumeRow {
    fn of_agent(picture: &Picture, node: &str, volume: &Volume) -> Self {
        let is_here = |site: &Site| site.node == node && site.pool.as_str() == volume.pool_id;
        let is_orphan = volume.id.parse().is_ok_and(|id| picture.world.orphaned(&id).any(|found| is_here(&found.site)));
        let claim = volume.claim.clone().unwrap_or_default();
        Self {
            name: volume.id.clone(),
            id: volume.id.clone(),
            namespace: claim.namespace,
            claim: claim.name,
            node: node.into(),
            state: match volume.state() {
                VolumeState::Committed if is_orphan => "Orphan".into(),
                state => format!("{state:?}"),
            },
            size_bytes: volume.size_bytes,
            used_bytes: volume.used_bytes,
            size_enforced: Some(volume.size_enforced),
            layout: format!("{:?}", volume.layout()),
            pool_id: volume.pool_id.clone(),
            path: volume.path.clone(),
            problem: volume.problem.clone(),
            token: volume.pv_uid.clone(),
            block: volume.block,
        }
    }

    fn of_pv(picture: &Picture, pv: &Pv, reported: Option<Self>) -> Self {
        let (row, world) = (reported.unwrap_or_default(), &picture.world);
        let named = pv.claim.clone().map(|claim| (claim.namespace, claim.name)).or(pv.reserved_for.clone());
        let (namespace, claim) = named.unwrap_or_default();
        Self {
            name: pv.name().into(),
            id: pv.id.to_string(),
            namespace,
            claim,
            node: pv.site().map_or(row.node.clone(), |site| site.node.clone()),
            pool_id: pv.site().map_or(row.pool_id.clone(), |site| site.pool.to_string()),
            state: match pv.phase {
                _ if world.loss(pv).is_some() => "Lost".into(),
                _ if ["Wiping", "Frozen"].contains(&row.state.as_str()) => row.state.clone(),
                _ if pv.damage.is_some() => "Unreadable".into(),
                Phase::Other => "Available".into(),
                phase => format!("{phase:?}"),
            },
            size_bytes: pv.size.0,
            layout: pv.layout.map(|layout| format!("{layout:?}")).unwrap_or_default(),
            problem: obstacle(world, &pv.id).map_or(row.problem.clone(), |notice| notice.message),
            block: pv.block,
            ..row
        }
    }

    /// Each PersistentVolume, and each volume that has none.
    pub fn all(picture: &Picture) -> Vec<Self> {
        let key = |node: &str, pool: &str, id: &str| (node.to_owned(), pool.to_owned(), id.to_owned());
        let mut reported: HashMap<_, _> = picture
            .volumes()
            .map(|(node, volume)| (key(node, &volume.pool_id, &volume.id), Self::of_agent(picture, node, volume)))
            .collect();
        let mut take = |id: &VolumeId, pv: &Pv| {
            let site = pv.site().or_else(|| Some(&picture.world.stored(id).first()?.site))?;
            reported.remove(&key(&site.node, site.pool.as_str(), id.as_str()))
        };
        let mut rows: Vec<_> =
            picture.world.pvs.iter().map(|(id, pv)| Self::of_pv(picture, pv, take(id, pv))).collect();
        rows.extend(reported.into_values());
        rows.sort_by(|a, b| (&a.namespace, &a.claim, &a.name).cmp(&(&b.namespace, &b.claim, &b.name)));
        rows
    }

    pub fn is_orphan(&self) -> bool {
        self.state == "Orphan"
    }
}

impl Row for VolumeRow {
    fn cells(&self) -> Vec<(&'static str, Cell)> {
        vec![
            ("NAMESPACE", cell(&self.namespace)),
            ("CLAIM", cell(&self.claim)),
            ("NODE", cell(&self.node)),
            ("STATE", cell(&self.state).red_if(!self.problem.is_empty())),
            ("SIZE", size(self.size_bytes)),
            ("USED", size(self.used_bytes).red_if(self.used_bytes > Some(self.size_bytes))),
            ("ENFORCED", self.size_enforced.map_or_else(|| cell(""), yes_or_no)),
            ("VOLUME", cell(&self.name)),
            ("+LAYOUT", cell(&self.layout)),
            ("+PATH", cell(&self.path)),
            ("+PROBLEM", cell(&self.problem)),
        ]
    }
}

pub async fn volumes(cluster: &Cluster, only: &Only) -> anyhow::Result<Finding> {
    let (picture, options) = (Picture::take(cluster, only).await?, &cluster.options);
    let everywhere = options.all_namespaces || only.node.is_some() && options.namespace.is_none();
    let mut rows = VolumeRow::all(&picture);
    rows.retain(|row| only.admits(&row.node) && (everywhere || row.namespace == cluster.namespace()));
    let none = if everywhere {
        "No volumes found.".into()
    } else {
        format!("No volumes found in the namespace {}.", cluster.namespace())
    };
    output::list(options.output, &rows, &none)?;
    Ok(picture.completeness())
}

pub async fn orphans(cluster: &Cluster, only: &Only) -> anyhow::Result<Finding> {
    let (picture, options) = (Picture::take(cluster, only).await?, &cluster.options);
    let mut rows = VolumeRow::all(&picture);
    rows.retain(|row| {
        row.is_orphan() && (options.all_namespaces || options.namespace.iter().all(|only| *only == row.namespace))
    });
    output::list(options.output, &rows, "No orphans found.")?;
    Ok(picture.completeness())
}
