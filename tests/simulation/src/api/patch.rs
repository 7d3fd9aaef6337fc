//! The strategic merge patch, as far as it differs from a JSON merge patch in the fields that Berth writes.

use serde_json::{Value, json};

use super::object::Object;

/// Turns a strategic merge patch into the JSON merge patch that has the same effect on `object`.
pub fn strategic_to_merge(object: &Value, patch: &Value) -> Value {
    let mut merge_patch = patch.clone();
    let Some(metadata) = merge_patch.get_mut("metadata").and_then(Value::as_object_mut) else { return merge_patch };
    let unwanted = metadata.remove("$deleteFromPrimitiveList/finalizers").unwrap_or_default();
    let mut finalizers = patch.finalizers();
    finalizers.retain(|added| !object.finalizers().contains(added));
    finalizers.extend(object.finalizers());
    finalizers.retain(|finalizer| unwanted.as_array().is_none_or(|unwanted| !unwanted.contains(&json!(finalizer))));
    metadata.insert("finalizers".into(), if finalizers.is_empty() { Value::Null } else { json!(finalizers) });
    merge_patch
}
