//! Berth's Kubernetes API: the `LocalStorage` resource, and the names that Berth reads and writes on other objects.

mod cleanup;
mod lost_nodes;
pub mod names;
mod placement;
mod spec;
mod status;

pub use cleanup::*;
pub use lost_nodes::*;
pub use placement::*;
pub use spec::*;
pub use status::*;

/// Whole hours, minutes and seconds, such as 1h30m.
const DURATION: &str = r"^([0-9]{1,6}[hms]){1,3}$";

/// One that cannot be read never runs out.
fn duration(text: &str) -> std::time::Duration {
    humantime::parse_duration(text).unwrap_or(std::time::Duration::from_secs(u32::MAX.into()))
}
