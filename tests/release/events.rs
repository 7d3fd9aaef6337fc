//! The reasons of the Events that the controller reports.

use berth_core::events::Reason;
use strum::VariantArray;
use support::golden::releases;

#[test]
fn event_reasons_keep_their_names_and_types() {
    let current = Vec::from_iter(Reason::VARIANTS.iter().map(|reason| format!("{reason} {}", reason.event_type())));
    for release in releases() {
        let recorded = release.file("events.txt", || current.join("\n"));
        assert!(!recorded.trim().is_empty());
        let missing = recorded.lines().filter(|old| current.iter().all(|new| new != old));
        release.assert_unbroken("events.txt", &Vec::from_iter(missing.map(|old| format!("{old} is gone or changed"))));
    }
}
