//! Reading annotations.

use berth_api::names;
use kube::core::ObjectMeta;

pub fn annotation<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    meta.annotations.as_ref()?.get(key).map(String::as_str)
}

/// Any value but "false" keeps the data, so that writing "True" or "yes" cannot lose it.
pub fn has_keep_annotation(meta: &ObjectMeta) -> bool {
    annotation(meta, names::KEEP).is_some_and(|value| value != "false")
}
