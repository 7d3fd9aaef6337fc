//! What each agent is told.

use berth_shared::{ids::PoolId, proto};
use kube::ResourceExt;

use super::World;
use crate::{
    api::{CleanupSpec, QuotaMode},
    model::{Phase, Pv},
};

/// Whether no other device in the world has this one's identity, so that two nodes that show it share one disk.
pub(super) fn is_unique(pool: &proto::Pool) -> bool {
    pool.device.as_ref().is_some_and(|device| {
        let starts = |prefix: &str| device.identity.starts_with(prefix);
        ["wwid:naa.", "wwid:eui.", "wwid:uuid."].into_iter().any(starts)
            || starts("dm:") && device.identity.contains("mpath-")
    })
}

impl World {
    pub fn declaration(&self, name: &str) -> proto::ConfigureRequest {
        let node = self.nodes.get(name);
        let mut storages: Vec<_> =
            self.storages.values().filter(|storage| node.is_some_and(|node| storage.selects(&node.labels))).collect();
        storages.sort_by_key(|storage| storage.creation_timestamp());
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
            pools: pools.collect(),
            expected_pools: expected.map(|(path, id)| proto::ExpectedPool { id, path }).collect(),
            devices: devices.collect(),
            expected_devices: self.expected_devices(name),
            cordoned: node.map(|node| node.cordoned_pools.clone()).unwrap_or_default(),
            enrol_tokens: node.map(|node| node.enrol_tokens.clone()).unwrap_or_default(),
        }
    }

    fn expected_devices(&self, node: &str) -> Vec<proto::ExpectedDevice> {
        let own = self.device_pvs_by_node.get(node).filter_map(|id| self.pvs.get(id));
        let attached = self.agents.get(node).into_iter().flat_map(|agent| &agent.pools);
        let elsewhere = attached.flat_map(|pool| self.named_elsewhere(node, pool));
        let describe = |pv: &Pv| {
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
                cleanup: self.cleanup_of(pv).map(|cleanup| cleanup.to_proto(false)),
            })
        };
        elsewhere.chain(own).filter_map(describe).collect()
    }

    /// The PersistentVolumes of other nodes that may mean this very device: its disk has moved, its node has a new
    /// name, or two nodes share it. Cloned machines can have equal serials, so a twin that is in sight clears it.
    pub fn named_elsewhere<'a>(&'a self, node: &'a str, pool: &'a proto::Pool) -> impl Iterator<Item = &'a Pv> {
        let is_unique = is_unique(pool);
        let pvs = self.device_pvs_by_id.get(&pool.id).filter_map(|id| self.pvs.get(id));
        pvs.filter(move |pv| {
            pv.site().filter(|site| site.node != node).is_some_and(|site| {
                let twin = self.agents.get(&site.node).and_then(|agent| agent.pool(&site.pool)?.device.as_ref());
                is_unique || twin.is_none()
            })
        })
    }

    pub fn pvs_on_device(&self, device: &PoolId) -> impl Iterator<Item = &Pv> + use<'_> {
        self.device_pvs_by_id.get(device.as_str()).filter_map(|id| self.pvs.get(id))
    }

    /// As its LocalStorage says now, or else as it said when the volume was made.
    pub fn cleanup_of<'a>(&'a self, pv: &'a Pv) -> Option<&'a CleanupSpec> {
        let storage = self.storages.get(&pv.storage).filter(|storage| storage.spec.volumes.layout == pv.layout);
        storage.map(|storage| &storage.spec.cleanup).or(pv.cleanup.as_deref())
    }
}

#[cfg(test)]
mod tests {
    use berth_shared::bytes::Bytes;

    use super::*;
    use crate::{
        api::Layout,
        model::{ClaimRef, Site},
    };

    fn device(identity: &str) -> proto::Pool {
        let device = proto::Device { identity: identity.into(), available_bytes: 9, ..Default::default() };
        proto::Pool { id: "dev-1".into(), device: Some(device), ..Default::default() }
    }

    /// A PersistentVolume on node `a` names the device, which these nodes show.
    fn world(identity: &str, nodes: &[&str], phase: Phase) -> World {
        let mut world = World::default();
        nodes.iter().for_each(|node| {
            world.set_inventory(node, proto::Info { devices: vec![device(identity)], ..Default::default() })
        });
        let claim = ClaimRef { namespace: "db".into(), name: "c".into(), uid: "c".parse().unwrap() };
        let pv = Pv {
            layout: Layout::Device,
            phase,
            ..Pv::example(claim, Site { node: "a".into(), pool: "dev-1".parse().unwrap() })
        };
        world.set_pv(pv.id.clone(), Some(pv));
        world
    }

    #[test]
    fn a_disk_that_has_moved_or_is_shared_is_spoken_for_and_a_clones_twin_is_not() {
        for (identity, nodes, spoken_for) in
            [("serial:1", &["b"][..], true), ("dm:mpath-36", &["a", "b"], true), ("serial:1", &["a", "b"], false)]
        {
            let world = world(identity, nodes, Phase::Bound);
            assert_eq!(world.room("b", &device(identity)) == Bytes::ZERO, spoken_for, "{identity}");
            assert_eq!(
                world.declaration("b").expected_devices.iter().any(|device| device.volume.is_none()),
                spoken_for
            );
        }
    }

    #[test]
    fn only_a_bound_pv_can_stand_in_for_a_lost_record() {
        let uid =
            |phase| world("serial:1", &["a"], phase).declaration("a").expected_devices.remove(0).volume.unwrap().pv_uid;
        assert_eq!([uid(Phase::Bound), uid(Phase::Released)], ["pv", ""]);
    }
}
