//! A request to the API server, parsed from HTTP.

use std::{collections::BTreeMap, fmt, time::Duration};

use http::{Method, header::CONTENT_TYPE, request::Parts};
use serde_json::Value;

use super::{selector::Selector, store::Key};

#[derive(Clone, Debug)]
pub struct Request {
    /// Its name is empty for a list or a watch.
    pub key: Key,
    pub verb: Verb,
    pub part: Part,
    /// Null if there is none.
    pub body: Value,
}

#[derive(Clone, Debug, strum::IntoStaticStr)]
pub enum Verb {
    Get,
    List(Selector),
    Watch { selector: Selector, version: usize, timeout: Duration },
    Create,
    Update,
    MergePatch,
    StrategicPatch,
    Apply,
    Delete,
    Evict { dry_run: bool },
}

/// The part of an object that a write can change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    AllButStatus,
    Status,
}

impl Request {
    /// Panics for a request that the model does not know, so that none gets a made-up answer.
    pub fn parse(head: &Parts, body: &[u8]) -> Self {
        let body: Value = if body.is_empty() { Value::Null } else { serde_json::from_slice(body).unwrap() };
        let segments: Vec<_> = head.uri.path().split('/').skip_while(|segment| *segment != "v1").skip(1).collect();
        let (namespace, rest) = match &segments[..] {
            ["namespaces", namespace, rest @ ..] => (*namespace, rest),
            rest => ("", rest),
        };
        let (resource, name, part) = match *rest {
            [resource] => (resource, body["metadata"]["name"].as_str().unwrap_or_default(), Part::AllButStatus),
            [resource, name] | [resource, name, "eviction"] => (resource, name, Part::AllButStatus),
            [resource, name, "status"] => (resource, name, Part::Status),
            _ => panic!("the model has no path {}", head.uri),
        };
        let resource = resource.parse().unwrap_or_else(|_| panic!("the model has no resource {resource}"));
        let key = Key::new(resource, namespace, name);
        Self { verb: parse_verb(head, &key), key, part, body }
    }

    pub fn is_write(&self) -> bool {
        !matches!(self.verb, Verb::Get | Verb::List(_) | Verb::Watch { .. })
    }
}

fn parse_verb(head: &Parts, key: &Key) -> Verb {
    let query: BTreeMap<_, _> = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).collect();
    let parameter = |name: &str| query.get(name).map(ToString::to_string).unwrap_or_default();
    let selector = Selector {
        namespace: key.namespace.clone(),
        labels: parameter("labelSelector"),
        fields: parameter("fieldSelector"),
    };
    let content_type = head.headers.get(CONTENT_TYPE).map(|value| value.to_str().unwrap());
    match (&head.method, content_type) {
        (&Method::GET, _) if parameter("watch") == "true" => Verb::Watch {
            selector,
            version: parameter("resourceVersion").parse().unwrap(),
            timeout: Duration::from_secs(parameter("timeoutSeconds").parse().unwrap()),
        },
        (&Method::GET, _) if key.name.is_empty() => Verb::List(selector),
        (&Method::GET, _) => Verb::Get,
        (&Method::POST, _) if head.uri.path().ends_with("/eviction") => {
            Verb::Evict { dry_run: !parameter("dryRun").is_empty() }
        }
        (&Method::POST, _) => Verb::Create,
        (&Method::PUT, _) => Verb::Update,
        (&Method::DELETE, _) => Verb::Delete,
        (&Method::PATCH, Some("application/merge-patch+json")) => Verb::MergePatch,
        (&Method::PATCH, Some("application/strategic-merge-patch+json")) => Verb::StrategicPatch,
        (&Method::PATCH, Some("application/apply-patch+yaml")) => Verb::Apply,
        other => panic!("the model has no verb {other:?}"),
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", <&str>::from(&self.verb), self.key)
    }
}
