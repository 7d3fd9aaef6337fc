//! `BERTH_MODEL_SEEDS=FIRST..END` runs other seeds. A failure prints its steps and its seed.

use std::ops::Range;

use berth_simulation::{never_happened, run_seeds, seeds_from_env};

const DEFAULT_SEEDS: Range<u64> = 0..32;
/// These need a fault within the few steps of a cutover, so only a run of [`MANY_SEEDS`] is sure to have them.
const RARE: [&str; 2] = ["SourceUnsealed", "adopt a newer copy"];
const MANY_SEEDS: usize = 180;

#[test]
fn the_promises_hold_whatever_happens() {
    let seeds = seeds_from_env().unwrap_or(DEFAULT_SEEDS);
    let counts = run_seeds(seeds.clone()).unwrap_or_else(|failure| panic!("{}\n{failure}", failure.log));
    println!("{counts}");
    // One seed, run to look into a failure, cannot have everything in it.
    let count = seeds.count();
    if count >= DEFAULT_SEEDS.count() {
        let mut missing = never_happened(&counts);
        missing.retain(|what| count >= MANY_SEEDS || !RARE.contains(what));
        assert_eq!(missing, [""; 0], "these never happened");
    }
}
