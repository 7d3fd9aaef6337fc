//! Reading the fields of a Kubernetes object that is held as JSON.

use serde_json::Value;

pub trait Object {
    /// The string at a JSON pointer. It is empty if there is none.
    fn text(&self, pointer: &str) -> &str;

    fn annotation(&self, key: &str) -> Option<&str>;

    fn finalizers(&self) -> Vec<&str>;

    fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    fn phase(&self) -> &str {
        self.text("/status/phase")
    }

    fn is_deleting(&self) -> bool {
        !self.text("/metadata/deletionTimestamp").is_empty()
    }

    /// The quantity at a JSON pointer, in bytes. It is zero if there is none.
    fn bytes(&self, pointer: &str) -> u64 {
        self.text(pointer).parse().map_or(0, |bytes: berth_shared::bytes::Bytes| bytes.0)
    }
}

impl Object for Value {
    fn text(&self, pointer: &str) -> &str {
        pointer.split('/').skip(1).fold(self, |value, field| &value[field]).as_str().unwrap_or_default()
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self["metadata"]["annotations"][key].as_str()
    }

    fn finalizers(&self) -> Vec<&str> {
        self["metadata"]["finalizers"].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
    }
}
