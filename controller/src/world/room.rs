//! Reservations in flight, and the capacity that has been published.

use berth_shared::{bytes::Bytes, ids::VolumeId, proto};

use super::World;
use crate::model::{Capacity, Site};

impl World {
    /// Holds room for a volume from its placement until its agent reports it. Nothing else records that.
    pub fn reserve(&mut self, id: VolumeId, site: Site, size: Bytes) {
        self.release(&id);
        self.reservations_by_node.refile(&id, None, Some(&site.node));
        self.reservations.insert(id, (site, size));
    }

    pub fn release(&mut self, id: &VolumeId) {
        let Some((site, _)) = self.reservations.remove(id) else { return };
        self.reservations_by_node.refile(id, Some(&site.node), None);
        if !self.is_stored_at(id, &site) {
            self.wake_pending();
        }
    }

    pub fn is_reserved(&self, id: &VolumeId) -> bool {
        self.reservations.contains_key(id)
    }

    pub fn is_stored_at(&self, id: &VolumeId, site: &Site) -> bool {
        self.stored(id).iter().any(|volume| volume.site == *site)
    }

    /// What a pool of a node can still promise, after the reservations in flight.
    pub fn room(&self, node: &str, pool: &proto::Pool) -> Bytes {
        let Some(space) = pool.space().filter(|_| pool.device.is_none() || !self.is_taken_elsewhere(node, pool)) else {
            return Bytes::ZERO;
        };
        let shares = |site: &Site| {
            let other = self.agents.get(node).and_then(|agent| agent.pool(&site.pool));
            other.and_then(proto::Pool::space).is_some_and(|other| other.id == space.id)
        };
        let reservations = self.reservations_by_node.get(node).filter_map(|id| self.reservations.get_key_value(id));
        let in_flight = reservations.filter(|(id, (site, _))| shares(site) && !self.is_stored_at(id, site));
        space.available - in_flight.map(|(_, (_, size))| if pool.is_whole() { space.available } else { *size }).sum()
    }

    /// Where a volume is, or is about to be.
    pub fn site_of(&self, id: &VolumeId) -> Option<&Site> {
        let reserved = || self.reservations.get(id).map(|(site, _)| site);
        self.settled_site(id).or_else(reserved).or_else(|| self.stored(id).last().map(|volume| &volume.site))
    }

    /// Where a volume is that can no longer go elsewhere: it has a PersistentVolume, or may hold data.
    pub fn settled_site(&self, id: &VolumeId) -> Option<&Site> {
        let may_hold_data = |state| !matches!(state, proto::VolumeState::Prepared | proto::VolumeState::Wiping);
        let stored = || self.stored(id).iter().find(|volume| may_hold_data(volume.state)).map(|volume| &volume.site);
        self.pvs.get(id).and_then(|pv| pv.site()).or_else(stored)
    }

    pub fn set_capacity(&mut self, name: String, new: Option<Capacity>) {
        let old = self.capacities.remove(&name);
        let [from, to] = [&old, &new].map(|capacity| capacity.as_ref().map(|capacity| &capacity.node));
        self.capacities_by_node.refile(&name, from, to);
        self.wakes.capacities.extend(from.into_iter().chain(to).cloned());
        self.capacities.extend(new.map(|new| (name, new)));
    }

    /// The objects that publish a node's capacity, by name.
    pub fn capacities_of(&self, node: &str) -> impl Iterator<Item = (&String, &Capacity)> + use<'_> {
        self.capacities_by_node.get(node).filter_map(|name| self.capacities.get_key_value(name))
    }
}
