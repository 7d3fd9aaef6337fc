//! How much of a filesystem can still be promised.

use std::io;

use berth_shared::bytes::Bytes;

use crate::fs::Dir;

/// The names of a volume's record, before and during its wipe.
pub const RECORD_FILES: [&str; 2] = ["record.json", "wiping.json"];

/// The size in the record in a volume's folder, even if the rest of the record cannot be read.
pub fn recorded_size(folder: &Dir) -> Option<Bytes> {
    let json = RECORD_FILES.into_iter().find_map(|name| folder.read(name).ok()?)?;
    serde_json::from_slice::<serde_json::Value>(&json).ok()?.get("sizeBytes")?.as_u64().map(Bytes)
}

/// A filesystem's own figures.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub size: Bytes,
    /// What a process that is not root cannot write to.
    pub used: Bytes,
}

impl Usage {
    pub fn of(dir: &Dir) -> io::Result<Self> {
        let stat = rustix::fs::fstatvfs(dir)?;
        let bytes = |blocks: u64| Bytes(blocks.saturating_mul(stat.f_frsize));
        let out_of_inodes = stat.f_files > 0 && stat.f_ffree == 0;
        let free = if out_of_inodes { Bytes::ZERO } else { bytes(stat.f_bavail) };
        Ok(Self { size: bytes(stat.f_blocks), used: bytes(stat.f_blocks) - free })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub reserve_percent: u32,
    pub overcommit_percent: u32,
}

impl Limits {
    pub fn strictest(self, other: Self) -> Self {
        Self {
            reserve_percent: self.reserve_percent.max(other.reserve_percent),
            overcommit_percent: self.overcommit_percent.min(other.overcommit_percent),
        }
    }
}

/// One filesystem's books.
#[derive(Clone, Copy, Debug)]
pub struct Ledger {
    pub usage: Usage,
    pub limits: Limits,
    /// The sum of its volumes' sizes.
    pub allocated: Bytes,
    /// What its volumes held when they were last measured, each counted up to its size.
    pub credited: Bytes,
    /// What was foreign at that time.
    pub measured_foreign: Bytes,
}

impl Ledger {
    pub fn reserved(&self) -> Bytes {
        self.usage.size.percent(self.limits.reserve_percent)
    }

    /// Used space that no promise covers. Growth since the last measurement counts as foreign, and shrinking as the
    /// volumes' own, so each errs towards promising less until the next one.
    fn foreign(&self) -> Bytes {
        (self.usage.used - self.credited).max(self.measured_foreign.min(self.usage.used))
    }

    pub fn available(&self) -> Bytes {
        let usable = self.usage.size - self.reserved();
        // Overcommitting never makes room on a disk that is really full.
        if self.usage.used >= usable {
            return Bytes::ZERO;
        }
        (usable - self.foreign()).percent(self.limits.overcommit_percent) - self.allocated
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn ledger(used: u64, allocated: u64, credited: u64, measured_foreign: u64) -> Ledger {
        Ledger {
            usage: Usage { size: Bytes(1000), used: Bytes(used) },
            limits: Limits { reserve_percent: 5, overcommit_percent: 100 },
            allocated: Bytes(allocated),
            credited: Bytes(credited),
            measured_foreign: Bytes(measured_foreign),
        }
    }

    #[test]
    fn foreign_data_counts_as_used_and_a_volumes_own_data_counts_once() {
        assert_eq!(ledger(400, 500, 300, 100).available(), Bytes(350));
    }

    #[test]
    fn a_volume_that_empties_itself_keeps_its_promise() {
        assert_eq!(ledger(100, 500, 300, 100).available(), Bytes(350));
    }

    #[test]
    fn overcommit_multiplies_the_room_until_the_disk_is_full() {
        let limits = Limits { reserve_percent: 5, overcommit_percent: 200 };
        assert_eq!(Ledger { limits, ..ledger(50, 1000, 0, 0) }.available(), Bytes(800));
        assert_eq!(Ledger { limits, ..ledger(950, 1000, 950, 0) }.available(), Bytes(0));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_volume_can_still_fill_up_whatever_it_did_since_it_was_measured(
            foreign in 0..300u64,
            volumes in prop::collection::vec((1..150u64, 0..=100u64, 0..=100u64), 0..5),
        ) {
            let allocated: u64 = volumes.iter().map(|(size, ..)| size).sum();
            let then: u64 = volumes.iter().map(|(size, then, _)| size * then / 100).sum();
            let now: u64 = volumes.iter().map(|(size, _, now)| size * now / 100).sum();
            let available = ledger(foreign + now, allocated, then, foreign).available().0;
            prop_assert!(available == 0 || foreign + allocated + available <= 950);
        }
    }
}
