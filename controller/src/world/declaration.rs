//! What each agent is told.

use std::collections::{BTreeMap, HashSet};

use berth_shared::{
    bytes::Bytes,
    ids::VolumeId,
    proto::{self, MAX_DECLARED_PATHS, VolumeState},
};
use kube::ResourceExt;

use super::{World, identity::SameDisk};
use crate::{
    api::{Layout, LocalStorage, QuotaMode},
    model::{Node, Phase, Pv},
};

impl World {
    /// The LocalStorages that select a node, the oldest first.
    fn storages_of(&self, node: &Node) -> Vec<&LocalStorage> {
        let mut storages: Vec<_> = self.storages.values().map(|s| &**s).filter(|s| s.selects(&node.labels)).collect();
        storages.sort_by_key(|storage| storage.creation_timestamp());
        storages
    }

    /// Whether some of this LocalStorage's paths are beyond the node's limit, and left out of its declaration.
    pub fn exceeds_path_limit(&self, node: &Node, storage: &LocalStorage) -> bool {
        let paths = |other: &LocalStorage| match storage.spec.devices.is_empty() {
            true => other.spec.local_path.len(),
            false => other.spec.devices.len(),
        };
        if self.storages.values().map(|other| paths(other)).sum::<usize>() <= MAX_DECLARED_PATHS {
            return false;
        }
        let older = self.storages_of(node).into_iter().take_while(|other| other.metadata.name != storage.metadata.name);
        older.map(paths).sum::<usize>() + paths(storage) > MAX_DECLARED_PATHS
    }

    pub fn declaration(&self, name: &str) -> proto::ConfigureRequest {
        let node = self.nodes.get(name);
        let storages = node.map(|node| self.storages_of(node)).unwrap_or_default();
        let pools = storages.iter().flat_map(|storage| {
            storage.spec.local_path.iter().map(|path| proto::PoolSpec {
                storage: storage.name_any(),
                path: path.clone(),
                require_mount: storage.spec.require_mount,
                reserve_percent: storage.spec.capacity.reserve_percent,
                overcommit_percent: storage.spec.capacity.overcommit_percent,
                layout: proto::Layout::from(storage.spec.volumes.layout).into(),
                quota: match storage.spec.volumes.quota {
                    None | Some(QuotaMode::Auto) => proto::QuotaMode::Auto,
                    Some(QuotaMode::Required) => proto::QuotaMode::Required,
                    Some(QuotaMode::Disabled) => proto::QuotaMode::Disabled,
                }
                .into(),
            })
        });
        let devices = storages.iter().flat_map(|storage| {
            let spec = |path: &String| proto::DeviceSpec {
                storage: storage.name_any(),
                path: path.clone(),
                cleanup: Some(storage.spec.cleanup.to_proto(false)),
            };
            storage.spec.devices.iter().map(spec)
        });
        let expected = self.expected_pools.get(name).into_iter().flat_map(|pools| pools.keys().cloned());
        proto::ConfigureRequest {
            node: name.into(),
            pools: pools.take(MAX_DECLARED_PATHS).collect(),
            expected_pools: expected.map(|(path, id)| proto::ExpectedPool { id, path }).collect(),
            devices: devices.take(MAX_DECLARED_PATHS).collect(),
            idle_volumes: self.idle_volumes(name).iter().map(ToString::to_string).collect(),
            frozen_sizes: self.frozen_sizes(name),
            expected_devices: self.expected_devices(name),
            cordoned: node.map(|node| node.cordoned_pools.clone()).unwrap_or_default(),
            enrol_tokens: node.map(|node| node.enrol_tokens.clone()).unwrap_or_default(),
        }
    }

    /// Whether the disk of this image is about to be unmounted, as far as Berth can tell: its pool is cordoned, or its
    /// node is, as by `kubectl drain`.
    pub(super) fn is_image_under_maintenance(&self, pv: &Pv) -> bool {
        let Some((site, path)) = pv.site.as_ref().filter(|_| pv.layout == Some(Layout::Image)) else { return false };
        self.nodes.get(&site.node).is_some_and(|node| node.cordoned || node.has_cordoned(site.pool.as_str(), path))
    }

    /// The volumes of a node that need no link and no loop device now: its orphans, and the images under maintenance
    /// that no pod of the node uses. All others keep theirs, so that their pods start without Berth.
    pub fn idle_volumes(&self, node: &str) -> Vec<&VolumeId> {
        let has_link = |id: &&VolumeId| {
            let is_linked = |layout| matches!(layout, proto::Layout::Image | proto::Layout::Device);
            !self.pvs.contains_key(*id)
                && self.orphaned(id).any(|volume| volume.site.node == node && is_linked(volume.layout))
        };
        let mut idle: Vec<_> = self.orphans.iter().filter(has_link).collect();
        let pvs = self.pvs_by_node.get(node).filter_map(|id| self.pvs.get(id));
        let images: Vec<_> = pvs.filter(|pv| pv.damage.is_none() && self.is_image_under_maintenance(pv)).collect();
        if !images.is_empty() {
            let pods = self.pods.values().filter(|pod| pod.node.as_deref() == Some(node));
            let used: HashSet<&str> = pods.flat_map(|pod| &pod.claims).map(|claim| &**claim).collect();
            let is_used =
                |pv: &Pv| pv.claim.as_ref().is_some_and(|c| used.contains(&*format!("{}/{}", c.namespace, c.name)));
            idle.extend(images.into_iter().filter(|pv| !is_used(pv)).map(|pv| &pv.id));
        }
        idle.sort();
        idle
    }

    fn frozen_sizes(&self, node: &str) -> BTreeMap<String, u64> {
        let lacks_size = |id: &&VolumeId| {
            self.stored(id).iter().any(|volume| volume.state == VolumeState::Frozen && volume.size == Bytes::ZERO)
        };
        let promised = |id: &VolumeId| match self.pvs.get(id) {
            Some(pv) => (pv.size > Bytes::ZERO).then_some(pv.size.0),
            None => self.claimed_by_stranger(id).is_ok().then_some(0),
        };
        let ids = self.agents.get(node).into_iter().flat_map(|agent| &agent.volumes).filter(lacks_size);
        ids.filter_map(|id| Some((id.to_string(), promised(id)?))).collect()
    }

    fn expected_devices(&self, node: &str) -> Vec<proto::ExpectedDevice> {
        let own = || self.device_pvs_by_node.get(node).filter_map(|id| self.pvs.get(id));
        let mut elsewhere = Vec::new();
        for (agent, pool) in self.agents.get(node).into_iter().flat_map(|a| a.pools.iter().map(move |pool| (a, pool))) {
            // An older agent takes a doubt for a certainty, and would drop the record of an orphan.
            let is_named_here = || own().any(|pv| pv.site().is_some_and(|site| site.pool.as_str() == pool.id));
            let may_doubt = || agent.knows_identifiers || pool.volume_count == 0 || is_named_here();
            elsewhere
                .extend(self.named_elsewhere(node, pool).filter(|(_, same)| *same == SameDisk::Yes || may_doubt()));
        }
        let describe = |(pv, same): (&Pv, SameDisk)| {
            let (site, path) = pv.site.clone()?;
            let adopt_token = pv.adopts_content();
            let volume = proto::Volume {
                id: pv.id.to_string(),
                size_bytes: pv.size.0,
                fs_type: if pv.is_xfs { "xfs".into() } else { String::new() },
                claim: pv.claim.as_ref().map(|claim| claim.to_proto()),
                // One that is not bound may come from a backup, and must not gain a say over the data.
                pv_uid: if pv.phase == Phase::Bound || adopt_token.is_some() {
                    pv.uid.to_string()
                } else {
                    String::new()
                },
                ..Default::default()
            };
            Some(proto::ExpectedDevice {
                id: site.pool.to_string(),
                path,
                storage: pv.storage.clone(),
                volume: (site.node == node).then_some(volume),
                block: pv.block,
                unbound: pv.phase != Phase::Bound,
                adopt_token: adopt_token.cloned().unwrap_or_default(),
                cleanup: self.cleanup_of(pv).ok().map(|cleanup| cleanup.to_proto(false)),
                identifiers: pv.identifiers.as_deref().cloned().unwrap_or_default(),
                same_disk: site.node != node && same == SameDisk::Yes,
            })
        };
        elsewhere.into_iter().chain(own().map(|pv| (pv, SameDisk::Yes))).filter_map(describe).collect()
    }
}
