//! What each release stored in a cluster, and what it showed to programs.

mod chart;
mod metrics;
mod present;
mod restored;
mod secrets;

use support::{
    cluster::golden_fixture::{GoldenFixture, release_fixture},
    golden, partitions,
};

/// The second half needs the files that the first writes while a release is recorded.
#[test]
fn new_objects_and_answers_have_all_that_they_had_and_old_volumes_are_served_grown_and_wiped() {
    for release in golden::releases() {
        let _lock = partitions::lock();
        let fixture = release_fixture(&release);
        present::compare(&mut GoldenFixture::new(&fixture, &release));
        restored::exercise(&mut GoldenFixture::new(&fixture, &release));
    }
}
