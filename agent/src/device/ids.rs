//! Giving each device its ID. A device keeps the ID that it was recorded under, and no other disk gets that ID.

use std::collections::BTreeMap;

use berth_shared::{
    identifiers::{self, Identifiers},
    ids::PoolId,
};

/// What the agent's records or a PersistentVolume say that a device shows.
#[derive(Clone, Debug)]
pub enum RecordedIdentifiers {
    /// The device is known only by its ID, so its identifiers are taken from the first disk that has that ID.
    OnlyId,
    Known(Identifiers),
    /// The record cannot be read, for this reason.
    Unreadable(String),
}

/// The ID of a device that shows `shown`, if it has an identity. `attached` is what the node's devices show.
pub fn assign<'a>(
    shown: &Identifiers,
    mut attached: impl Iterator<Item = &'a Identifiers>,
    recorded: &BTreeMap<PoolId, RecordedIdentifiers>,
) -> Option<PoolId> {
    let identity = identifiers::identity(shown)?;
    let plain_id = PoolId::for_device(&identity);
    let is_confirmed = |recorded: &RecordedIdentifiers| match recorded {
        RecordedIdentifiers::Known(recorded) => {
            !recorded.is_empty() && identifiers::unconfirmed(recorded, shown).is_none()
        }
        RecordedIdentifiers::OnlyId | RecordedIdentifiers::Unreadable(_) => false,
    };
    let mut candidates = recorded.get_key_value(&plain_id).into_iter().chain(recorded);
    if let Some((id, _)) = candidates.find(|(_, recorded)| is_confirmed(recorded)) {
        return Some(id.clone());
    }
    let is_taken = match recorded.get(&plain_id) {
        Some(RecordedIdentifiers::Known(_)) => true,
        Some(RecordedIdentifiers::OnlyId | RecordedIdentifiers::Unreadable(_)) => false,
        None => attached.any(|other| {
            identifiers::conflict(shown, other) && identifiers::identity(other).as_ref() == Some(&identity)
        }),
    };
    if !is_taken {
        return Some(plain_id);
    }
    let all: Vec<_> = shown.iter().map(|(kind, value)| format!("{kind}={value}")).collect();
    Some(PoolId::for_device(&all.join("\n")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn disk(serial: &str) -> Identifiers {
        [("wwid".into(), "naa.0000000000000000".into()), ("serial".into(), serial.into())].into()
    }

    fn plain_id() -> PoolId {
        PoolId::for_device("wwid:naa.0000000000000000")
    }

    #[test]
    fn a_recorded_device_keeps_its_id_and_another_with_its_wwid_never_gets_it() {
        let (a, b) = (disk("A"), disk("B"));
        let recorded = [(plain_id(), RecordedIdentifiers::Known(a.clone()))].into();
        assert_eq!(assign(&a, [&a, &b].into_iter(), &recorded), Some(plain_id()));
        assert_ne!(assign(&b, [&b].into_iter(), &recorded), Some(plain_id()));
    }

    #[test]
    fn new_disks_with_one_wwid_are_told_apart_unless_a_record_could_mean_either() {
        let (a, b) = (disk("A"), disk("B"));
        let ids =
            |recorded: BTreeMap<_, _>| [&a, &b].map(|disk| assign(disk, [&a, &b].into_iter(), &recorded).unwrap());
        let [first, second] = ids(BTreeMap::new());
        assert_ne!(first, second);
        assert_eq!(ids([(plain_id(), RecordedIdentifiers::OnlyId)].into()), [plain_id(), plain_id()]);
        assert_eq!(assign(&a, [&a].into_iter(), &BTreeMap::new()), Some(plain_id()));
    }
}
