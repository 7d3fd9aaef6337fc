//! Which cleanup settings count for a volume: its LocalStorage's, its PersistentVolume's copy, or the safer of both.

use super::World;
use crate::{
    api::{CleanupSpec, LocalStorage, names},
    model::{Phase, Pv},
};

impl World {
    /// What the PersistentVolume's copy should say. If that cannot be known, the cause and the remedy.
    pub fn cleanup_to_record(&self, pv: &Pv) -> Result<CleanupSpec, String> {
        if let Some(unreadable) = self.unreadable::<LocalStorage>(&pv.storage) {
            return Err(unreadable.to_string());
        }
        let own = self.storages.get(&pv.storage).filter(|storage| Some(storage.spec.volumes.layout) == pv.layout);
        let copy = self.departed_cleanups.get(&pv.id).or(pv.cleanup.as_deref());
        match (own, copy) {
            (Some(storage), Some(copy)) if !self.is_surely_newer(storage, pv) => {
                Ok(storage.spec.cleanup.clone().or_safer(copy, pv.is_device()))
            }
            (Some(storage), _) => Ok(storage.spec.cleanup.clone()),
            (None, Some(copy)) => Ok(copy.clone()),
            (None, None) => Err(format!(
                "its LocalStorage is gone, and its annotation {} is missing or damaged, so its delay and method are \
                 unknown: restore either, or set the annotation to {{}} to wipe it now by the method Auto",
                names::CLEANUP
            )),
        }
    }

    /// How and when the volume is wiped. Another LocalStorage that has its pool now can only make that safer.
    pub fn cleanup_of(&self, pv: &Pv) -> Result<CleanupSpec, String> {
        let cleanup = self.cleanup_to_record(pv)?;
        let pool = pv.site().and_then(|site| self.agents.get(&site.node)?.pool(&site.pool));
        let other = pool.filter(|pool| pool.storage != pv.storage).and_then(|pool| self.storages.get(&pool.storage));
        Ok(match other {
            Some(other) => cleanup.or_safer(&other.spec.cleanup, pv.is_device()),
            None => cleanup,
        })
    }

    /// The settings that the PersistentVolume's copy lacks, if it is out of date.
    pub fn stale_cleanup(&self, pv: &Pv) -> Option<CleanupSpec> {
        self.cleanup_to_record(pv).ok().filter(|cleanup| Some(cleanup) != pv.cleanup.as_deref())
    }

    /// Remembers the settings of a LocalStorage that is about to go, for the volumes whose copies are not yet current.
    pub(super) fn note_departing_storage(&mut self, name: &str) {
        let own = self.pvs.values().filter(|pv| pv.storage == name);
        let stale: Vec<_> = own.filter_map(|pv| Some((pv.id.clone(), self.stale_cleanup(pv)?))).collect();
        self.departed_cleanups.extend(stale);
    }

    /// Wakes the volumes that a change to this LocalStorage's settings can concern.
    pub(super) fn wake_volumes_of(&mut self, name: &str) {
        if self.edited_cleanups.contains(name) {
            self.departed_cleanups.retain(|id, _| self.pvs.get(id).is_some_and(|pv| pv.storage != name));
        }
        let is_concerned =
            |pv: &&Pv| pv.phase != Phase::Bound || pv.storage == name && self.stale_cleanup(pv).is_some();
        let concerned: Vec<_> = self.pvs.values().filter(is_concerned).map(|pv| pv.id.clone()).collect();
        self.wakes.volumes.extend(concerned);
    }

    /// Whether the LocalStorage's `cleanup` is newer than the PersistentVolume's copy. One that is younger than the
    /// PersistentVolume, or was never edited, may have been made anew from an old manifest or a backup.
    fn is_surely_newer(&self, storage: &LocalStorage, pv: &Pv) -> bool {
        let created = storage.metadata.creation_timestamp.as_ref().map(|time| time.0);
        self.edited_cleanups.contains(&pv.storage) || storage.metadata.generation > Some(1) && created < pv.created
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::{
        api::{CleanupMethod, Layout},
        model::{ClaimRef, Site},
    };

    fn storage(generation: i64, cleanup: Value) -> Option<LocalStorage> {
        let spec = json!({"volumes": {"layout": "Device"}, "cleanup": cleanup});
        from_value(json!({"metadata": {"name": "fast", "uid": "u", "generation": generation}, "spec": spec})).ok()
    }

    fn world_with(copy: &str) -> (World, Pv) {
        let claim = ClaimRef { namespace: "db".into(), name: "c".into(), uid: "c".parse().unwrap() };
        let pv = Pv {
            layout: Some(Layout::Device),
            cleanup: CleanupSpec::from_json(copy).map(Box::new),
            ..Pv::example(claim, Site { node: "a".into(), pool: "dev-1".parse().unwrap() })
        };
        let mut world = World::default();
        world.set_pv(pv.id.clone(), Some(pv.clone()));
        (world, pv)
    }

    fn gist(world: &World, pv: &Pv) -> (String, CleanupMethod) {
        world.cleanup_of(pv).map(|cleanup| (cleanup.delay, cleanup.method)).unwrap()
    }

    #[test]
    fn an_edit_wins_and_a_storage_that_was_made_anew_can_only_make_the_wipe_safer() {
        let (mut world, pv) = world_with(r#"{"delay": "24h", "method": "Discard"}"#);
        world.set_storage("fast".into(), storage(1, json!({"method": "Shred"})));
        assert_eq!(gist(&world, &pv), ("24h".into(), CleanupMethod::Shred));
        world.set_storage("fast".into(), storage(2, json!({"method": "Signatures"})));
        assert_eq!(gist(&world, &pv), ("0s".into(), CleanupMethod::Signatures));
    }

    #[test]
    fn an_edit_of_another_field_does_not_shorten_the_delay() {
        let (mut world, pv) = world_with(r#"{"delay": "24h"}"#);
        world.set_storage("fast".into(), storage(1, json!({})));
        world.set_storage("fast".into(), storage(2, json!({})));
        assert_eq!(gist(&world, &pv).0, "24h");
    }

    #[test]
    fn an_edit_outlives_its_storage_until_the_copy_has_it() {
        let (mut world, pv) = world_with("{}");
        world.set_storage("fast".into(), storage(2, json!({"delay": "24h"})));
        world.set_storage("fast".into(), None);
        assert_eq!(gist(&world, &pv).0, "24h");
        world.set_pv(pv.id.clone(), Some(Pv { cleanup: world.stale_cleanup(&pv).map(Box::new), ..pv.clone() }));
        assert_eq!(gist(&world, &pv).0, "0s", "the copy can be edited by hand again");
    }

    #[test]
    fn a_copy_that_cannot_be_read_is_no_default() {
        for copy in ["", "{", r#"{"dealy": "24h"}"#, r#"{"method": "Melt"}"#, r#"{"delay": "24H"}"#] {
            let (world, pv) = world_with(copy);
            assert!(world.cleanup_of(&pv).is_err(), "{copy}");
        }
    }
}
