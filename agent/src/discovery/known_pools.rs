//! What the agent remembers of its pools from one start to the next.

use std::{collections::BTreeMap, io, path::PathBuf};

use berth_shared::ids::PoolId;
use serde::{Deserialize, Serialize};

use super::config::PoolSettings;
use crate::fs::{Dir, versioned};

const FILE: &str = "pools.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KnownPool {
    pub id: PoolId,
    /// The host's mount point that the pool was on.
    pub mount_point: PathBuf,
    #[serde(flatten)]
    pub settings: PoolSettings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KnownPools {
    /// By path.
    pub pools: BTreeMap<String, KnownPool>,
}

impl KnownPools {
    pub fn load(state_dir: &Dir) -> io::Result<Self> {
        Ok(versioned::read(state_dir, FILE)?.unwrap_or_default())
    }

    pub fn save(&self, state_dir: &Dir) -> io::Result<()> {
        versioned::write(state_dir, FILE, self)
    }
}
