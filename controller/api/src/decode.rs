//! Reading Kubernetes objects so that one which does not decode affects only itself.
//!
//! The API server accepts values that the client's types do not, such as a time on 9999-12-31, and anyone who can
//! create a pod can write one. Nothing here puts an object's content in a message.

use std::{borrow::Cow, collections::BTreeMap};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{Resource, core::ObjectMeta};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::value::RawValue;

/// A kind of object that Berth reads.
pub trait Object: Resource<DynamicType = ()> + Clone + Default + DeserializeOwned + std::fmt::Debug {}
impl<K: Resource<DynamicType = ()> + Clone + Default + DeserializeOwned + std::fmt::Debug> Object for K {}

/// Why an object cannot be read, and the remedy.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error(
    "{kind} {name} cannot be read, since Berth does not know the value of its field {field}: correct that, or upgrade Berth"
)]
pub struct Unreadable {
    pub kind: String,
    /// With its namespace, if it has one.
    pub name: String,
    field: String,
}

/// An object as the API server sent it. Decoding this never fails for the object's content.
#[derive(Clone, Debug)]
pub struct Decoded<K> {
    /// If it is unreadable, only its names, labels, annotations and finalizers, and whether it is being deleted.
    pub object: K,
    pub unreadable: Option<Unreadable>,
}

impl<K> Decoded<K> {
    pub fn readable(self) -> Result<K, Unreadable> {
        self.unreadable.map_or(Ok(self.object), Err)
    }
}

impl<K> From<K> for Decoded<K> {
    fn from(object: K) -> Self {
        Self { object, unreadable: None }
    }
}

/// The part of an object's metadata that is only strings.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PlainMeta {
    name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    annotations: Option<BTreeMap<String, String>>,
    finalizers: Option<Vec<String>>,
    deletion_timestamp: Option<IgnoredAny>,
}

type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// The name by which an object is reported.
pub fn display_name(meta: &ObjectMeta) -> String {
    meta.namespace.iter().chain(&meta.name).cloned().collect::<Vec<_>>().join("/")
}

impl<K: Object> Decoded<K> {
    fn from_json(json: &str) -> serde_json::Result<Self> {
        if let Ok(object) = serde_json::from_str::<K>(json) {
            return Ok(object.into());
        }
        // Whoever writes an object can put any time and any depth into `managedFields`, which Berth can do without.
        let mut fields: Fields = serde_json::from_str(json)?;
        let mut metadata: Fields = serde_json::from_str(fields.get("metadata").map_or("{}", |raw| raw.get()))?;
        metadata.remove("managedFields");
        let metadata = serde_json::value::to_raw_value(&metadata)?;
        fields.insert("metadata".into(), &metadata);
        let json = serde_json::to_string(&fields)?;
        let field = match serde_path_to_error::deserialize::<_, K>(&mut serde_json::Deserializer::from_str(&json)) {
            Ok(object) => return Ok(object.into()),
            Err(error) => berth_shared::text::printable(&error.path().to_string(), 200),
        };

        let plain: PlainMeta = serde_json::from_str(metadata.get())?;
        let mut object = K::default();
        *object.meta_mut() = ObjectMeta {
            name: plain.name,
            namespace: plain.namespace,
            uid: plain.uid,
            resource_version: plain.resource_version,
            labels: plain.labels,
            annotations: plain.annotations,
            finalizers: plain.finalizers,
            deletion_timestamp: plain.deletion_timestamp.map(|_| Time(Timestamp::MAX)),
            ..Default::default()
        };
        let unreadable = Unreadable { kind: K::kind(&()).into(), name: display_name(object.meta()), field };
        Ok(Self { object, unreadable: Some(unreadable) })
    }
}

impl<'de, K: Object> Deserialize<'de> for Decoded<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        Self::from_json(json.get()).map_err(|_| serde::de::Error::custom("it is not a Kubernetes object"))
    }
}

impl<K: Serialize> Serialize for Decoded<K> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.object.serialize(serializer)
    }
}

impl<K: Resource<DynamicType = ()>> Resource for Decoded<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn kind(dynamic: &()) -> Cow<'_, str> {
        K::kind(dynamic)
    }

    fn group(dynamic: &()) -> Cow<'_, str> {
        K::group(dynamic)
    }

    fn version(dynamic: &()) -> Cow<'_, str> {
        K::version(dynamic)
    }

    fn plural(dynamic: &()) -> Cow<'_, str> {
        K::plural(dynamic)
    }

    fn meta(&self) -> &ObjectMeta {
        self.object.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.object.meta_mut()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use kube::core::WatchEvent;

    use super::*;

    fn decode(metadata: &str, status: &str) -> Decoded<Pod> {
        let metadata = format!(r#"{{"namespace": "db", "name": "p", "annotations": {{"a": "b"}}, {metadata}}}"#);
        let pod = format!(r#"{{"metadata": {metadata}, "spec": {{"containers": []}}, "status": {status}}}"#);
        match serde_json::from_str(&format!(r#"{{"type": "ADDED", "object": {pod}}}"#)).unwrap() {
            WatchEvent::Added(pod) => pod,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn nothing_in_managed_fields_makes_an_object_unreadable() {
        let deep = format!("{}{{}}{}", r#"{"f:a":"#.repeat(500), "}".repeat(500));
        for entry in [r#""time": "9999-12-31T23:59:59Z""#.to_owned(), format!(r#""fieldsV1": {deep}"#)] {
            assert!(decode(&format!(r#""managedFields": [{{{entry}}}]"#), "{}").readable().unwrap().spec.is_some());
        }
    }

    #[test]
    fn an_unreadable_object_keeps_its_metadata_and_is_reported_without_its_content() {
        let pod = decode(r#""deletionTimestamp": "2020-01-01T00:00:00Z""#, r#"{"startTime": "secret"}"#);
        assert!(pod.object.metadata.annotations.is_some() && pod.object.metadata.deletion_timestamp.is_some());
        let why = pod.readable().unwrap_err().to_string();
        assert!(why.contains("Pod db/p") && why.contains("status.startTime") && !why.contains("secret"), "{why}");
    }
}
