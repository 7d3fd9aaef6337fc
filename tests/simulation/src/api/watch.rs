//! An open watch. It sends changes only when it is told to, so it can fall behind.

use bytes::Bytes;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{
    request::{Request, Verb},
    selector::Selector,
    server::{ApiServer, Refusal},
    store::{Change, Resource},
};

/// Dropping it ends the response.
pub struct Watch {
    pub resource: Resource,
    pub ends_at: Timestamp,
    selector: Selector,
    /// The changes up to this resource version have been sent.
    version: usize,
    lines: mpsc::UnboundedSender<Bytes>,
}

impl Watch {
    /// Returns the watch and the lines of its response, or `None` if the request is no watch.
    pub fn open(api: &ApiServer, request: &Request) -> Option<(Self, mpsc::UnboundedReceiver<Bytes>)> {
        let Verb::Watch { selector, version, timeout } = request.verb.clone() else { return None };
        let (lines, receiver) = mpsc::unbounded_channel();
        Some((Self { resource: request.key.resource, ends_at: api.now + timeout, selector, version, lines }, receiver))
    }

    pub fn is_abandoned(&self) -> bool {
        self.lines.is_closed()
    }

    /// Sends at most `limit` events, and returns how many it sent.
    pub fn send_changes(&mut self, api: &ApiServer, limit: usize) -> usize {
        let mut sent = 0;
        for change in api.store.changes_since(self.version) {
            if sent == limit {
                break;
            }
            self.version += 1;
            if let Some((kind, mut object)) = self.event_for(change) {
                object["metadata"]["resourceVersion"] = self.version.to_string().into();
                self.send(kind, &object);
                sent += 1;
            }
        }
        sent
    }

    /// Ends the watch as the API server does when it no longer has the changes that the client needs.
    pub fn expire(self) {
        self.send("ERROR", &Refusal::Expired.to_status());
    }

    /// An object that starts or stops matching the selector counts as added or deleted.
    fn event_for(&self, Change { key, old, new }: &Change) -> Option<(&'static str, Value)> {
        let is_selected = |object: &&Value| key.resource == self.resource && self.selector.matches(object);
        match (old.as_deref().filter(is_selected), new.as_deref().filter(is_selected)) {
            (None, Some(new)) => Some(("ADDED", new.clone())),
            (Some(_), Some(new)) => Some(("MODIFIED", new.clone())),
            (Some(old), None) => Some(("DELETED", old.clone())),
            (None, None) => None,
        }
    }

    fn send(&self, kind: &str, object: &Value) {
        self.lines.send(format!("{{\"type\":{},\"object\":{object}}}\n", json!(kind)).into()).ok();
    }
}
