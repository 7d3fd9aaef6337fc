//! Agents: their pods, their connections and their inventories.

use std::{collections::HashSet, net::IpAddr};

use berth_shared::{
    bytes::Bytes,
    ids::{PoolId, Uid, VolumeId},
    proto::{self, VolumeState},
};
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};

use super::{claim::ClaimRef, location::PoolLocation};

/// An agent's pod that has an address.
#[derive(Clone, Debug, PartialEq)]
pub struct AgentPod {
    pub node: String,
    pub created: Timestamp,
    pub address: IpAddr,
    /// When this changes, the controller tries to connect again at once.
    pub ready: bool,
}

impl AgentPod {
    pub fn from_object(pod: Pod) -> Option<Self> {
        let status = pod.status.filter(|status| !matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")))?;
        Some(Self {
            node: pod.spec?.node_name?,
            created: pod.metadata.creation_timestamp?.0,
            address: status.pod_ip?.parse().ok()?,
            ready: status.conditions.iter().flatten().any(|c| c.type_ == "Ready" && c.status == "True"),
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Connection {
    /// This leader has not yet tried.
    #[default]
    Untried,
    Up,
    /// With the cause and the remedy.
    Down(String),
}

/// A node's agent, with the inventory that it last sent. That is kept when the connection ends, since volumes that
/// cannot be seen may well exist.
#[derive(Clone, Debug, Default)]
pub struct Agent {
    pub connection: Connection,
    /// Whether it drops a device's record only when it is told that another node surely has that disk.
    pub knows_identifiers: bool,
    pub pools: Vec<proto::Pool>,
    pub volumes: HashSet<VolumeId>,
}

impl Agent {
    pub fn pool(&self, id: &PoolId) -> Option<&proto::Pool> {
        self.pools.iter().find(|pool| pool.id == id.as_str())
    }
}

/// A volume as its agent reports it.
#[derive(Clone, Debug, PartialEq)]
pub struct AgentVolume {
    pub location: PoolLocation,
    pub state: VolumeState,
    pub size: Bytes,
    pub claim: Option<ClaimRef>,
    pub pv_uid: Option<Uid>,
    pub problem: String,
    /// Whether it holds more than its size, which is possible where no quota enforces that.
    pub outgrown: bool,
    path: Box<str>,
    /// Unspecified if it is frozen, or of a layout that this release does not know.
    pub layout: proto::Layout,
    block: bool,
    fs_type: Box<str>,
    size_enforced: bool,
}

impl AgentVolume {
    pub fn from_proto(node: &str, volume: proto::Volume) -> Option<(VolumeId, Self)> {
        let stored = Self {
            location: PoolLocation { node: node.into(), pool: volume.pool_id.parse().ok()? },
            state: volume.state(),
            layout: volume.layout(),
            path: volume.path.into(),
            block: volume.block,
            fs_type: volume.fs_type.into(),
            size_enforced: volume.size_enforced,
            size: Bytes(volume.size_bytes),
            pv_uid: volume.pv_uid.parse().ok(),
            claim: volume
                .claim
                .and_then(|c| Some(ClaimRef { uid: c.uid.parse().ok()?, namespace: c.namespace, name: c.name })),
            problem: volume.problem,
            outgrown: volume.outgrown,
        };
        Some((volume.id.parse().ok()?, stored))
    }

    /// Whether its record has this PV UID, which is also the token for adopting or purging it.
    pub fn has_pv_uid(&self, token: &str) -> bool {
        self.pv_uid.as_ref().is_some_and(|uid| uid.as_str() == token)
    }

    pub fn is_prepared(&self) -> bool {
        self.state == VolumeState::Prepared
    }

    pub fn is_wiping(&self) -> bool {
        self.state == VolumeState::Wiping
    }

    /// The fields that a PV is made from.
    pub fn to_proto(&self, id: &VolumeId) -> proto::Volume {
        proto::Volume {
            id: id.to_string(),
            path: self.path.to_string(),
            size_bytes: self.size.0,
            layout: self.layout.into(),
            block: self.block,
            fs_type: self.fs_type.to_string(),
            size_enforced: self.size_enforced,
            ..Default::default()
        }
    }
}
