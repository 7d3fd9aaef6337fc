//! Running many seeds side by side.

use std::{
    env,
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    thread,
};

use strum::VariantArray;

use crate::{
    actions::{ACTIONS, can_import},
    counts::{Counts, Occurrence},
    run::{Failure, run},
};

/// The range in `BERTH_MODEL_SEEDS`, if that is set.
pub fn seeds_from_env() -> Option<Range<u64>> {
    let seeds = env::var("BERTH_MODEL_SEEDS").ok()?;
    let parsed = seeds.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    Some(parsed.filter(|seeds| !seeds.is_empty()).expect("BERTH_MODEL_SEEDS is FIRST..END, such as 7..8"))
}

/// Returns the sum of the runs' counts, or the failure with the lowest seed.
pub fn run_seeds(seeds: Range<u64>) -> Result<Counts, Failure> {
    let next_seed = AtomicU64::new(seeds.start);
    let total = Mutex::new(Counts::default());
    let work = || loop {
        let seed = next_seed.fetch_add(1, SeqCst);
        if seed >= seeds.end {
            return None;
        }
        match run(seed) {
            Ok(counts) => total.lock().unwrap().merge(counts),
            Err(failure) => {
                next_seed.store(seeds.end, SeqCst);
                return Some(failure);
            }
        }
    };
    let first_failure = thread::scope(|scope| {
        let threads: Vec<_> =
            (0..thread::available_parallelism().map_or(1, usize::from)).map(|_| scope.spawn(work)).collect();
        threads.into_iter().filter_map(|thread| thread.join().unwrap()).min_by_key(|failure| failure.seed)
    });
    first_failure.map_or_else(|| Ok(total.into_inner().unwrap()), Err)
}

/// The actions and occurrences that could have happened and did not.
pub fn never_happened(counts: &Counts) -> Vec<&'static str> {
    let possible = Occurrence::VARIANTS.iter().filter(|what| **what != Occurrence::VolumeImported || can_import());
    let names = ACTIONS.iter().map(|action| action.name).chain(possible.map(Into::into));
    names.filter(|name| !counts.has(name)).collect()
}
