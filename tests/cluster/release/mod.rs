//! What each release stored in a cluster, and what it showed to programs.

mod chart;
#[path = "../../golden.rs"]
mod golden;
mod metrics;
#[path = "../../partitions.rs"]
mod partitions;
mod present;
mod restored;
mod secrets;
mod stage;
#[path = "../../tree.rs"]
mod tree;

/// The second half needs the files that the first writes while a release is recorded.
#[test]
fn new_objects_and_answers_have_all_that_they_had_and_old_volumes_are_served_grown_and_wiped() {
    for release in golden::releases() {
        let _turn = partitions::take_turn();
        let scene = stage::scene(&release);
        present::compare(&mut stage::Stage::new(&scene, &release));
        restored::exercise(&mut stage::Stage::new(&scene, &release));
    }
}
