//! PersistentVolumes.

use berth_shared::{ids::VolumeId, proto::VolumeState};

use super::World;
use crate::model::{Pv, Reach, Site, Stored, WipeJob, Workload};

impl World {
    /// Takes in any provisioner's PersistentVolume: Berth's own, or else where it can be used.
    pub fn set_any_pv(&mut self, name: String, new: Option<Result<Pv, Reach>>) {
        let was_strangers = self.reaches.remove(&name).is_some();
        let own = match new {
            Some(Ok(pv)) => Some(pv),
            Some(Err(reach)) => self.reaches.insert(name.clone(), reach).and(None),
            None => None,
        };
        let id = VolumeId::for_pv(&name);
        self.wakes.volumes.extend(self.nodes_by_wish.0.contains_key(&id).then(|| id.clone()));
        let is_strangers = self.reaches.contains_key(&name);
        self.strangers_by_id.remove(&id);
        self.strangers_by_id.extend((is_strangers && name != id.as_str()).then(|| (id.clone(), name.clone())));
        if own.is_some() || self.pvs.get(&id).is_some_and(|pv| pv.name() == name) {
            self.set_pv(id, own);
        } else if was_strangers != is_strangers && self.stored.contains_key(&id) {
            self.touch(id);
        }
    }

    /// Why Berth must leave a volume alone, if another provisioner's PersistentVolume has the name that it stands for.
    pub fn claimed_by_stranger(&self, id: &VolumeId) -> Result<(), String> {
        match self.reaches.get_key_value(id.as_str()).map(|(name, _)| name).or(self.strangers_by_id.get(id)) {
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
        // A pool is expected for as long as a PersistentVolume names it.
        let named = |pv: &Pv| {
            pv.site.clone().filter(|_| !pv.is_finished()).map(|site| {
                (
                    site,
                    pv.is_device(),
                    (pv.uid.clone(), pv.is_device().then(|| (pv.phase, pv.adopts_content().is_some()))),
                )
            })
        };
        let (before, after) = (old.as_ref().and_then(named), new.as_ref().and_then(named));
        if before != after {
            for (present, ((site, path), is_device, _)) in
                [(false, before), (true, after)].into_iter().filter_map(|(is, named)| Some((is, named?)))
            {
                match is_device {
                    true => self.expect_device(&id, site, present),
                    false => self.expect_pool(site, path, present),
                }
            }
        }
        if new.as_ref().is_none_or(|pv| pv.kept_by_claim) {
            self.departed_keeps.remove(&id);
        }
        if new.as_ref().is_none_or(|pv| pv.cleanup.as_deref() == self.departed_cleanups.get(&id)) {
            self.departed_cleanups.remove(&id);
        }
        let maintained = old.iter().chain(&new).filter(|pv| self.is_image_under_maintenance(pv));
        let nodes: Vec<_> = maintained.filter_map(Pv::site).map(|site| site.node.clone()).collect();
        self.wakes.links.extend(nodes);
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
        let shown = self.agents.get(&node).and_then(|agent| agent.pool(&pool));
        if !shown.is_some_and(|shown| self.is_node_local(shown)) {
            self.wakes.links.extend(self.nodes_by_pool.get(pool.as_str()).cloned());
        }
        self.wakes.links.push(node);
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

    /// Those of them that hold data and that no PersistentVolume names. One that does not say where its volume is names
    /// them all, one that names a pool names it on every node, and one whose UID a record has names that volume.
    pub fn orphaned(&self, id: &VolumeId) -> impl Iterator<Item = &Stored> {
        let (pv, is_strangers) = (self.pvs.get(id), self.claimed_by_stranger(id).is_err());
        let is_named = move |volume: &Stored| {
            let names_pool = |pv: &Pv| pv.site().is_none_or(|site| site.pool == volume.site.pool);
            is_strangers || pv.is_some_and(|pv| names_pool(pv) || volume.pv_uid.as_ref() == Some(&pv.uid))
        };
        self.stored(id).iter().filter(move |volume| volume.state == VolumeState::Committed && !is_named(volume))
    }

    /// Notes that a volume or its PersistentVolume has changed.
    pub(super) fn touch(&mut self, id: VolumeId) {
        let orphan = self.orphaned(&id).next().is_some();
        let is_news = if orphan { self.orphans.insert(id.clone()) } else { self.orphans.remove(&id) };
        self.wakes.storages |= is_news;
        // An agent is told of its orphans, and of the sizes of its frozen volumes.
        let stored = self.stored.get(&id).into_iter().flatten();
        let concerned = stored.filter(|volume| is_news || volume.state == VolumeState::Frozen);
        self.wakes.links.extend(concerned.map(|volume| volume.site.node.clone()));
        self.wakes.volumes.push(id);
    }
}
