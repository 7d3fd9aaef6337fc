//! The API server's rules: resource versions, UIDs, preconditions, finalizers and the status subresource.
//!
//! It validates no field and sets no default. It sends each list whole, and keeps no `managedFields`.

use std::sync::Arc;

use berth_controller::api::names::k8s::PV_PROTECTION;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    object::Object,
    patch::strategic_to_merge,
    request::{Part, Request, Verb},
    store::{Key, Resource, Store},
};

pub const PVC_PROTECTION: &str = "kubernetes.io/pvc-protection";

/// An answer with an error status. The variant's name is the status's `reason`.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Refusal {
    NotFound,
    AlreadyExists,
    Conflict,
    Invalid,
    Expired,
    TooManyRequests,
    InternalError,
}

impl Refusal {
    pub fn code(self) -> u16 {
        match self {
            Self::NotFound => 404,
            Self::AlreadyExists | Self::Conflict => 409,
            Self::Expired => 410,
            Self::Invalid => 422,
            Self::TooManyRequests => 429,
            Self::InternalError => 500,
        }
    }

    pub fn to_status(self) -> Value {
        let reason = self.to_string();
        json!({"kind": "Status", "status": "Failure", "code": self.code(), "reason": reason, "message": reason})
    }
}

pub type Answer = Result<Arc<Value>, Refusal>;

#[derive(Default)]
pub struct ApiServer {
    pub store: Store,
    pub now: Timestamp,
    /// Stands for a PodDisruptionBudget that allows no disruption.
    pub refuses_evictions: bool,
    uids_issued: u32,
}

impl ApiServer {
    /// Answers any request but a watch.
    pub fn handle(&mut self, Request { key, verb, part, body }: &Request) -> Answer {
        match verb {
            Verb::Get => self.get(key),
            Verb::List(selector) => {
                let mut items = self.store.list(key.resource);
                items.retain(|item| selector.matches(item));
                Ok(json!({"metadata": {"resourceVersion": self.store.version().to_string()}, "items": items}).into())
            }
            Verb::Watch { .. } => unreachable!("a watch has no single answer"),
            Verb::Create => self.create(key, body.clone()),
            Verb::Update => {
                check_preconditions(&*self.get(key)?, &body["metadata"])?;
                self.update(key, *part, body.clone())
            }
            Verb::Apply if self.get(key).is_err() => self.create(key, body.clone()),
            Verb::MergePatch | Verb::Apply => self.patch(key, *part, body),
            Verb::StrategicPatch => self.patch(key, *part, &strategic_to_merge(&*self.get(key)?, body)),
            Verb::Delete => self.delete_if(key, &body["preconditions"]),
            Verb::Evict { dry_run } => {
                let preconditions = &body["deleteOptions"]["preconditions"];
                let pod = self.get(key)?;
                check_preconditions(&pod, preconditions)?;
                if self.refuses_evictions {
                    Err(Refusal::TooManyRequests)
                } else if *dry_run {
                    Ok(pod)
                } else {
                    self.delete(key)
                }
            }
        }
    }

    pub fn get(&self, key: &Key) -> Answer {
        self.store.get(key).ok_or(Refusal::NotFound)
    }

    pub fn create(&mut self, key: &Key, mut object: Value) -> Answer {
        if self.get(key).is_ok() {
            return Err(Refusal::AlreadyExists);
        }
        self.uids_issued += 1;
        let metadata = json!({
            "name": key.name,
            "namespace": (!key.namespace.is_empty()).then_some(&key.namespace),
            "uid": format!("u{:04}", self.uids_issued),
            "creationTimestamp": self.time(),
            "deletionTimestamp": null,
            "generation": (key.resource.is_custom() || key.resource == Resource::Pods).then_some(1),
        });
        json_patch::merge(&mut object, &json!({"metadata": metadata}));
        match key.resource {
            Resource::PersistentVolumes => {
                add_finalizer(&mut object, PV_PROTECTION);
                object["status"] = json!({"phase": "Pending", "lastPhaseTransitionTime": self.time()});
            }
            Resource::PersistentVolumeClaims => {
                add_finalizer(&mut object, PVC_PROTECTION);
                object["status"] = json!({"phase": "Pending"});
            }
            resource if resource.is_custom() => set_status(&mut object, None),
            _ => {}
        }
        Ok(self.store.put(key, object))
    }

    /// Applies a JSON merge patch. A `resourceVersion` in it is a precondition.
    pub fn patch(&mut self, key: &Key, part: Part, patch: &Value) -> Answer {
        let mut object = Value::clone(&*self.get(key)?);
        json_patch::merge(&mut object, patch);
        self.update(key, part, object)
    }

    pub fn delete(&mut self, key: &Key) -> Answer {
        self.delete_if(key, &Value::Null)
    }

    fn update(&mut self, key: &Key, part: Part, sent: Value) -> Answer {
        let old = self.get(key)?;
        check_preconditions(&old, &json!({"resourceVersion": sent["metadata"]["resourceVersion"]}))?;
        let (mut new, status) = match part {
            Part::AllButStatus => (sent, old.get("status").cloned()),
            Part::Status => (Value::clone(&old), sent.get("status").cloned()),
        };
        set_status(&mut new, status);
        if new == *old {
            return Ok(old);
        }
        if key.resource.is_custom() && new["spec"] != old["spec"] {
            new["metadata"]["generation"] = json!(old["metadata"]["generation"].as_i64().unwrap() + 1);
        }
        if key.resource == Resource::PersistentVolumes && new.phase() != old.phase() {
            new["status"]["lastPhaseTransitionTime"] = self.time().into();
        }
        let has_new_finalizer = new.finalizers().iter().any(|finalizer| !old.finalizers().contains(finalizer));
        if new.uid() != old.uid() || old.is_deleting() && has_new_finalizer {
            return Err(Refusal::Invalid);
        }
        if old.is_deleting() && new.finalizers().is_empty() {
            self.store.remove(key);
            return Ok(new.into());
        }
        Ok(self.store.put(key, new))
    }

    fn delete_if(&mut self, key: &Key, preconditions: &Value) -> Answer {
        let old = self.get(key)?;
        check_preconditions(&old, preconditions)?;
        if old.finalizers().is_empty() {
            self.store.remove(key);
        } else if !old.is_deleting() {
            let mut new = Value::clone(&old);
            new["metadata"]["deletionTimestamp"] = self.time().into();
            return Ok(self.store.put(key, new));
        }
        Ok(old)
    }

    /// The API server's times have whole seconds.
    fn time(&self) -> String {
        Timestamp::from_second(self.now.as_second()).unwrap().to_string()
    }
}

fn check_preconditions(object: &Value, expected: &Value) -> Result<(), Refusal> {
    let differs = |field: &str| !expected[field].is_null() && expected[field] != object["metadata"][field];
    if differs("uid") || differs("resourceVersion") { Err(Refusal::Conflict) } else { Ok(()) }
}

fn set_status(object: &mut Value, status: Option<Value>) {
    let fields = object.as_object_mut().unwrap();
    match status {
        Some(status) => fields.insert("status".into(), status),
        None => fields.remove("status"),
    };
}

fn add_finalizer(object: &mut Value, finalizer: &str) {
    let mut finalizers = object.finalizers();
    if !finalizers.contains(&finalizer) {
        finalizers.push(finalizer);
    }
    object["metadata"]["finalizers"] = json!(finalizers);
}
