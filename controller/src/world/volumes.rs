//! PersistentVolumes.

use berth_shared::{ids::VolumeId, proto::VolumeState};

use super::World;
use crate::{
    api::Layout,
    model::{Phase, Pv, Reach, Site, Stored, WipeJob, Workload},
};

impl World {
    /// Takes in any provisioner's PersistentVolume: Berth's own, or else where it can be used.
    pub fn set_any_pv(&mut self, name: String, new: Option<Result<Pv, Reach>>) {
        self.reaches.remove(&name);
        let own = match new {
            Some(Ok(pv)) => Some(pv),
            Some(Err(reach)) => self.reaches.insert(name.clone(), reach).and(None),
            None => None,
        };
        let id = VolumeId::for_pv(&name);
        self.wakes.volumes.extend(self.nodes_by_wish.0.contains_key(&id).then(|| id.clone()));
        if own.is_some() || self.pvs.get(&id).is_some_and(|pv| pv.name() == name) {
            self.set_pv(id, own);
        }
    }

    /// Why Berth must leave a volume alone, if another provisioner's PersistentVolume has the name that it stands for.
    /// It reads them all, so it is for an admin's wish only.
    pub fn claimed_by_stranger(&self, id: &VolumeId) -> Result<(), String> {
        match self.reaches.keys().find(|name| VolumeId::for_pv(name) == *id) {
            Some(name) => {
                Err(format!("PersistentVolume {name} names it and is not Berth's: import that again, or delete it"))
            }
            None => Ok(()),
        }
    }

    pub fn set_pv(&mut self, id: VolumeId, new: Option<Pv>) {
        let old = self.pvs.remove(&id);
        let [from, to] = [&old, &new].map(|pv| pv.as_ref().and_then(Pv::site).map(|site| &site.node));
        self.pvs_by_node.refile(&id, from, to);
        let [from, to] = [&old, &new].map(|pv| pv.as_ref().filter(|pv| pv.phase != Phase::Bound).map(|pv| &pv.storage));
        self.unbound_by_storage.refile(&id, from, to);
        // A pool is expected for as long as a PersistentVolume names it.
        let named = |pv: &Pv| {
            pv.site.clone().filter(|_| !pv.is_finished()).map(|site| {
                (
                    site,
                    pv.layout,
                    (pv.uid.clone(), (pv.layout == Layout::Device).then(|| (pv.phase, pv.adopts_content().is_some()))),
                )
            })
        };
        let (before, after) = (old.as_ref().and_then(named), new.as_ref().and_then(named));
        if before != after {
            for (present, ((site, path), layout, _)) in
                [(false, before), (true, after)].into_iter().filter_map(|(is, named)| Some((is, named?)))
            {
                match layout {
                    Layout::Device => self.expect_device(&id, site, present),
                    Layout::Directory | Layout::Image | Layout::Dedicated => self.expect_pool(site, path, present),
                }
            }
        }
        if new.as_ref().is_none_or(|pv| pv.kept_by_claim) {
            self.departed_keeps.remove(&id);
        }
        self.wakes.storages |= old.is_some_and(|old| self.loss(&old).is_some());
        self.pvs.extend(new.map(|new| (id.clone(), new)));
        self.touch(id);
    }

    fn expect_pool(&mut self, site: Site, path: String, present: bool) {
        let (pools, key) = (self.expected_pools.entry(site.node.clone()).or_default(), (path, site.pool.to_string()));
        let before = pools.remove(&key).unwrap_or(0);
        let after = before.saturating_add_signed(if present { 1 } else { -1 });
        pools.extend((after > 0).then_some((key, after)));
        if before == 0 || after == 0 {
            self.wakes.links.push(site.node);
        }
    }

    fn expect_device(&mut self, id: &VolumeId, Site { node, pool }: Site, present: bool) {
        for (index, key) in [(&mut self.device_pvs_by_node, &node), (&mut self.device_pvs_by_id, &pool.to_string())] {
            index.refile(id, Some(key).filter(|_| !present), Some(key).filter(|_| present));
        }
        self.wakes.links.extend(self.nodes_by_pool.get(pool.as_str()).cloned().chain([node]));
    }

    pub fn set_workload(&mut self, uid: String, new: Option<Workload>) {
        let old = self.paused.remove(&uid);
        let [from, to] =
            [&old, &new].map(|workload| workload.as_ref().and_then(|w| w.pause.as_ref()).map(|pause| &pause.volume));
        self.paused_by_volume.refile(&uid, from, to);
        self.wakes.volumes.extend(from.into_iter().chain(to).cloned());
        self.paused.extend(new.map(|new| (uid, new)));
    }

    /// The workloads that are scaled down for a volume.
    pub fn paused_for(&self, id: &VolumeId) -> impl Iterator<Item = &Workload> + use<'_> {
        self.paused_by_volume.get(id).filter_map(|uid| self.paused.get(uid))
    }

    pub fn set_job(&mut self, id: VolumeId, new: Option<WipeJob>) {
        if self.jobs.remove(&id) != new {
            self.wakes.volumes.push(id.clone());
        }
        self.jobs.extend(new.map(|new| (id, new)));
    }

    /// The volumes of this ID that agents have.
    pub fn stored(&self, id: &VolumeId) -> &[Stored] {
        self.stored.get(id).map_or(&[], Vec::as_slice)
    }

    /// Those of them that hold data and that no PersistentVolume names.
    pub fn orphaned(&self, id: &VolumeId) -> impl Iterator<Item = &Stored> {
        let named = self.pvs.get(id).and_then(Pv::site);
        self.stored(id)
            .iter()
            .filter(move |volume| volume.state == VolumeState::Committed && Some(&volume.site) != named)
    }

    /// Notes that a volume or its PersistentVolume has changed.
    pub(super) fn touch(&mut self, id: VolumeId) {
        let orphan = self.orphaned(&id).next().is_some();
        self.wakes.storages |= if orphan { self.orphans.insert(id.clone()) } else { self.orphans.remove(&id) };
        self.wakes.volumes.push(id);
    }
}
