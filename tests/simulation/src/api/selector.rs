//! Which objects a list or a watch is for.

use serde_json::Value;

use super::object::Object;

/// Labels and fields are in the syntax of the query parameters `labelSelector` and `fieldSelector`.
#[derive(Clone, Debug, Default)]
pub struct Selector {
    /// Empty for all namespaces.
    pub namespace: String,
    pub labels: String,
    pub fields: String,
}

impl Selector {
    pub fn matches(&self, object: &Value) -> bool {
        let label = |key: &str| object["metadata"]["labels"][key].as_str();
        let field = |path: &str| Some(object.text(&format!("/{}", path.replace('.', "/"))));
        (self.namespace.is_empty() || self.namespace == object.text("/metadata/namespace"))
            && meets_all(&self.labels, label)
            && meets_all(&self.fields, field)
    }
}

fn meets_all<'a>(requirements: &str, value_of: impl Fn(&str) -> Option<&'a str>) -> bool {
    requirements.split(',').filter(|requirement| !requirement.is_empty()).all(|requirement| {
        if let Some((key, value)) = requirement.split_once("!=") {
            value_of(key) != Some(value)
        } else if let Some((key, value)) = requirement.split_once('=') {
            value_of(key) == Some(value)
        } else {
            value_of(requirement).is_some()
        }
    })
}
