//! One script of requests, for the model and for a real API server. Their transcripts must be equal.
//!
//! It has each kind of request that the controller makes, and each rule that the model has. The server must have the
//! LocalStorage CRD, and no controller may be running against it.

use std::{collections::HashMap, pin::pin, time::Duration};

use futures::{AsyncBufReadExt, StreamExt};
use kube::Client;
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::sleep};

use super::{
    http::{self, Exchange, Response},
    object::Object,
    server::ApiServer,
    watch::Watch,
};

const PVS: &str = "/api/v1/persistentvolumes";
const CLAIMS: &str = "/api/v1/namespaces/default/persistentvolumeclaims";
const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
const PODS: &str = "/api/v1/namespaces/default/pods";
const NODES: &str = "/api/v1/nodes";
const STORAGES: &str = "/apis/storage.berth.dev/v1/localstorages";
const CAPACITIES: &str = "/apis/storage.k8s.io/v1/namespaces/default/csistoragecapacities";

const JSON: &str = "application/json";
const MERGE: &str = "application/merge-patch+json";
const STRATEGIC: &str = "application/strategic-merge-patch+json";
const APPLY: &str = "application/apply-patch+yaml";

const FINALIZER: &str = "example.com/first";
const OTHER_FINALIZER: &str = "example.com/second";

/// The fields that a transcript shows as they are.
const COMPARED: &[&str] = &[
    "/metadata/annotations",
    "/metadata/finalizers",
    "/metadata/generation",
    "/spec/capacity",
    "/spec/persistentVolumeReclaimPolicy",
    "/spec/cleanup/delay",
    "/status/phase",
    "/status/capacity",
    "/status/conditions",
    "/status/observedGeneration",
    "/data",
    "/capacity",
];

/// One line for each answer and each event of a watch.
pub async fn transcript(client: Client) -> Vec<String> {
    let mut script = Script { client, lines: Vec::new(), last_seen: HashMap::new() };
    let start = script.send("GET", PVS, JSON, Value::Null).await.unwrap();
    create_and_patch_pv(&mut script).await;
    delete_pv(&mut script).await;
    script.watch(PVS, "", &start).await;
    claim_status(&mut script).await;
    storage_generation(&mut script).await;
    config_map(&mut script).await;
    selectors(&mut script).await;
    apply(&mut script).await;
    eviction(&mut script).await;
    script.lines
}

/// The transcript of a new model.
pub async fn model_transcript() -> Vec<String> {
    let (sender, mut exchanges) = mpsc::unbounded_channel();
    let serve = async move {
        let (mut api, started) = (ApiServer::default(), tokio::time::Instant::now());
        while let Some(Exchange { request, respond }) = exchanges.recv().await {
            api.now = k8s_openapi::jiff::Timestamp::UNIX_EPOCH + started.elapsed();
            let response = match Watch::open(&api, &request) {
                Some((mut watch, lines)) => {
                    watch.send_changes(&api, usize::MAX);
                    Response::Stream(lines)
                }
                None => Response::Single(api.handle(&request)),
            };
            respond.send(response).ok();
        }
    };
    tokio::join!(transcript(http::client(move |exchange| drop(sender.send(exchange)))), serve).0
}

fn pv() -> Value {
    json!({"metadata": {"name": "pv", "finalizers": [FINALIZER]}, "status": {"phase": "Bound"}, "spec": {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "persistentVolumeReclaimPolicy": "Delete",
        "hostPath": {"path": "/nowhere"},
    }})
}

async fn create_and_patch_pv(script: &mut Script) {
    let (path, status) = (&format!("{PVS}/pv"), &format!("{PVS}/pv/status"));
    let annotate =
        |version: &Value, value: Value| json!({"metadata": {"resourceVersion": version, "annotations": {"a": value}}});
    script.record("get nothing", "GET", path, JSON, Value::Null).await;
    script.record("patch nothing", "PATCH", path, STRATEGIC, annotate(&json!("1"), "1".into())).await;
    script.record("delete nothing", "DELETE", path, JSON, json!({})).await;
    let first = script.record("create with a status", "POST", PVS, JSON, pv()).await;
    script.record("create again", "POST", PVS, JSON, pv()).await;

    let first_version = &first["metadata"]["resourceVersion"];
    let second = script.record("patch", "PATCH", path, STRATEGIC, annotate(first_version, "1".into())).await;
    let version = &second["metadata"]["resourceVersion"];
    script.record("patch an old version", "PATCH", path, STRATEGIC, annotate(first_version, "2".into())).await;
    script.record("repeat a patch", "PATCH", path, STRATEGIC, annotate(first_version, "1".into())).await;
    script.record("patch with no change", "PATCH", path, STRATEGIC, annotate(version, "1".into())).await;
    script.record("remove an annotation", "PATCH", path, STRATEGIC, annotate(version, Value::Null)).await;
    script.record("update an old version", "PUT", path, JSON, first).await;
    let mut current = script.record("get", "GET", path, JSON, Value::Null).await;
    current["spec"]["capacity"]["storage"] = "2Gi".into();
    let mut other = current.clone();
    other["metadata"]["uid"] = "other".into();
    script.record("update another UID", "PUT", path, JSON, other).await;
    script.record("update", "PUT", path, JSON, current).await;

    let both = |policy, phase| json!({"spec": {"persistentVolumeReclaimPolicy": policy}, "status": {"phase": phase}});
    script.record("patch spec and status", "PATCH", path, MERGE, both("Retain", "Bound")).await;
    // The phase's time has whole seconds.
    sleep(Duration::from_millis(1100)).await;
    script.record("patch both through the status", "PATCH", status, MERGE, both("Delete", "Released")).await;
    let finalizers = json!({"metadata": {"finalizers": [OTHER_FINALIZER]}});
    script.record("add a finalizer", "PATCH", path, STRATEGIC, finalizers).await;
}

async fn delete_pv(script: &mut Script) {
    let path = &format!("{PVS}/pv");
    let pv = script.record("get", "GET", path, JSON, Value::Null).await;
    let (uid, version) = (pv.uid(), pv.text("/metadata/resourceVersion"));
    let only_if = |uid: &str, version: &str| json!({"preconditions": {"uid": uid, "resourceVersion": version}});
    script.record("delete another UID", "DELETE", path, JSON, only_if("other", version)).await;
    script.record("delete an old version", "DELETE", path, JSON, only_if(uid, "1")).await;
    let deleted = script.record("delete", "DELETE", path, JSON, only_if(uid, version)).await;
    script.record("delete again, an old version", "DELETE", path, JSON, only_if(uid, version)).await;
    script.record("delete again", "DELETE", path, JSON, only_if(uid, deleted.text("/metadata/resourceVersion"))).await;
    script.record("create while it is being deleted", "POST", PVS, JSON, self::pv()).await;
    let late = json!({"metadata": {"finalizers": ["example.com/late"]}});
    script.record("add a finalizer while it is being deleted", "PATCH", path, STRATEGIC, late).await;

    let directive = "$deleteFromPrimitiveList/finalizers";
    let remove = |uid: &str, finalizers: &[&str]| json!({"metadata": {"uid": uid, directive: finalizers}});
    script.record("remove a finalizer of another UID", "PATCH", path, STRATEGIC, remove("other", &[FINALIZER])).await;
    script.record("remove a finalizer", "PATCH", path, STRATEGIC, remove(uid, &[FINALIZER])).await;
    script.record("remove it again", "PATCH", path, STRATEGIC, remove(uid, &[FINALIZER])).await;
    let rest = remove(uid, &[OTHER_FINALIZER, "kubernetes.io/pv-protection"]);
    script.record("remove the last finalizers", "PATCH", path, STRATEGIC, rest).await;
    script.record("get what is gone", "GET", path, JSON, Value::Null).await;
    script.record("create anew", "POST", PVS, JSON, self::pv()).await;
}

async fn claim_status(script: &mut Script) {
    let (path, status) = (&format!("{CLAIMS}/claim"), &format!("{CLAIMS}/claim/status"));
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let claim = script
        .record("create a claim", "POST", CLAIMS, JSON, json!({"metadata": {"name": "claim"}, "spec": spec}))
        .await;
    let resizing = json!({
        "metadata": {"resourceVersion": claim["metadata"]["resourceVersion"]},
        "status": {"capacity": {"storage": "1Gi"}, "conditions": [{"type": "Resizing", "status": "True"}]},
    });
    script.record("patch its status", "PATCH", status, MERGE, resizing.clone()).await;
    script.record("patch the status of an old version", "PATCH", status, MERGE, resizing).await;
    script.record("clear its conditions", "PATCH", status, MERGE, json!({"status": {"conditions": []}})).await;
    script.record("delete the claim", "DELETE", path, JSON, json!({"preconditions": {"uid": claim.uid()}})).await;
    script.record("clear its finalizers", "PATCH", path, MERGE, json!({"metadata": {"finalizers": []}})).await;
    script.record("get the claim", "GET", path, JSON, Value::Null).await;
}

async fn storage_generation(script: &mut Script) {
    let (path, status) = (&format!("{STORAGES}/fast"), &format!("{STORAGES}/fast/status"));
    let storage = json!({
        "apiVersion": "storage.berth.dev/v1",
        "kind": "LocalStorage",
        "metadata": {"name": "fast"},
        "spec": {"localPath": ["/mnt/a"], "cleanup": {"delay": "1m"}},
    });
    let storage = script.record("create a LocalStorage", "POST", STORAGES, JSON, storage).await;
    let observed =
        |uid: &str, generation: u8| json!({"metadata": {"uid": uid}, "status": {"observedGeneration": generation}});
    script.record("patch its status", "PATCH", status, MERGE, observed(storage.uid(), 1)).await;
    script.record("patch the status of another UID", "PATCH", status, MERGE, observed("other", 2)).await;
    script.record("annotate it", "PATCH", path, MERGE, json!({"metadata": {"annotations": {"a": "1"}}})).await;
    script.record("edit its spec", "PATCH", path, MERGE, json!({"spec": {"cleanup": {"delay": "2m"}}})).await;
}

async fn config_map(script: &mut Script) {
    let path = &format!("{CONFIG_MAPS}/records");
    let records = json!({"metadata": {"name": "records"}, "data": {"a": "1", "b": "2"}});
    let records = script.record("create a ConfigMap", "POST", CONFIG_MAPS, JSON, records).await;
    let version = &records["metadata"]["resourceVersion"];
    let change = json!({"metadata": {"resourceVersion": version}, "data": {"a": null, "c": "3"}});
    script.record("change its keys", "PATCH", path, MERGE, change.clone()).await;
    script.record("change an old version", "PATCH", path, MERGE, change).await;
    script.record_status("delete with no finalizer", "DELETE", path, json!({})).await;
    script.record("get the ConfigMap", "GET", path, JSON, Value::Null).await;
}

async fn selectors(script: &mut Script) {
    let start = script.send("GET", NODES, JSON, Value::Null).await.unwrap();
    let zone = |zone: &str| json!({"metadata": {"labels": {"zone": zone}}});
    for (name, labels) in [("b", json!({"zone": "x"})), ("a", json!({"zone": "y"})), ("c", json!({}))] {
        script
            .record("create a Node", "POST", NODES, JSON, json!({"metadata": {"name": name, "labels": labels}}))
            .await;
    }
    let queries = [
        "",
        "labelSelector=zone",
        "labelSelector=zone%3Dx",
        "fieldSelector=metadata.name%3Dc",
        "fieldSelector=metadata.name!%3Da,metadata.name!%3Db",
    ];
    for query in queries {
        let list = script.send("GET", &format!("{NODES}?{query}"), JSON, Value::Null).await.unwrap();
        let names: Vec<_> = list["items"].as_array().unwrap().iter().map(Object::name).collect();
        script.lines.push(format!("list {query}: {names:?}"));
    }
    script.record("label into the selector", "PATCH", &format!("{NODES}/a"), MERGE, zone("x")).await;
    script.record("label out of the selector", "PATCH", &format!("{NODES}/b"), MERGE, zone("y")).await;
    script.record_status("delete a Node", "DELETE", &format!("{NODES}/a"), json!({})).await;
    script.watch(NODES, "labelSelector=zone%3Dx", &start).await;
}

async fn apply(script: &mut Script) {
    let path = &format!("{CAPACITIES}/room?fieldManager=script&force=true");
    for (what, size) in [("apply to create", "1Gi"), ("apply to change", "2Gi"), ("apply with no change", "2Gi")] {
        let capacity = json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "CSIStorageCapacity",
            "metadata": {"name": "room"},
            "storageClassName": "fast",
            "capacity": size,
        });
        script.record(what, "PATCH", path, APPLY, capacity).await;
    }
}

async fn eviction(script: &mut Script) {
    let account = json!({"metadata": {"name": "default"}});
    script.record("create an account", "POST", "/api/v1/namespaces/default/serviceaccounts", JSON, account).await;
    let (path, eviction) = (&format!("{PODS}/pod"), &format!("{PODS}/pod/eviction"));
    let pod = json!({"metadata": {"name": "pod"}, "spec": {"containers": [{"name": "main", "image": "none"}]}, "status": {"phase": "Pending"}});
    let pod = script.record("create a pod", "POST", PODS, JSON, pod).await;
    let of = |uid: &str| {
        json!({
            "apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "pod"},
            "deleteOptions": {"preconditions": {"uid": uid}},
        })
    };
    script.record_status("evict another UID", "POST", eviction, of("other")).await;
    script.record_status("evict as a dry run", "POST", &format!("{eviction}?dryRun=All"), of(pod.uid())).await;
    script.record("get the pod", "GET", path, JSON, Value::Null).await;
    script.record_status("evict", "POST", eviction, of(pod.uid())).await;
    script.record_status("evict again", "POST", eviction, of(pod.uid())).await;
}

struct Script {
    client: Client,
    lines: Vec<String>,
    /// By name.
    last_seen: HashMap<String, Value>,
}

impl Script {
    /// Returns the object, or the error's code and reason.
    async fn send(&self, method: &str, path: &str, content_type: &str, body: Value) -> Result<Value, String> {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
        let request = ::http::Request::builder().method(method).uri(path).header("Content-Type", content_type);
        self.client.request(request.body(body).unwrap()).await.map_err(|error| match error {
            kube::Error::Api(status) => format!("{} {}", status.code, status.reason),
            other => panic!("{method} {path}: {other}"),
        })
    }

    /// Returns the object, or null.
    async fn record(&mut self, what: &str, method: &str, path: &str, content_type: &str, body: Value) -> Value {
        let answer = self.send(method, path, content_type, body).await;
        let summary = answer.as_ref().map_or_else(Clone::clone, |object| self.summarize(object));
        self.lines.push(format!("{what}: {summary}"));
        answer.unwrap_or_default()
    }

    /// For a request whose answer is the object for some kinds, and a Status for others. The controller reads neither.
    async fn record_status(&mut self, what: &str, method: &str, path: &str, body: Value) {
        let answer = self.send(method, path, JSON, body).await.map(drop);
        self.lines.push(format!("{what}: {answer:?}"));
    }

    /// Records the events since `list`, until the server ends the watch.
    async fn watch(&mut self, path: &str, query: &str, list: &Value) {
        let version = list.text("/metadata/resourceVersion");
        let uri = format!("{path}?watch=true&timeoutSeconds=2&resourceVersion={version}&{query}");
        let body = self.client.request_stream(::http::Request::get(uri).body(Vec::new()).unwrap()).await.unwrap();
        let events: Vec<_> = pin!(body).lines().collect().await;
        self.last_seen.clear();
        for event in events {
            let event: Value = event.unwrap().parse().unwrap();
            let summary = self.summarize(&event["object"]);
            self.lines.push(format!("watch {}: {summary}", event.text("/type")));
        }
    }

    /// UIDs, versions and times differ between servers, so a summary says only whether they have changed.
    fn summarize(&mut self, object: &Value) -> String {
        let last = self.last_seen.insert(object.name().into(), object.clone()).unwrap_or_default();
        let mut words = vec![object.name().to_owned()];
        for field in ["/metadata/uid", "/metadata/resourceVersion", "/metadata/deletionTimestamp"] {
            words.extend((object.text(field) != last.text(field)).then(|| format!("{field} changed")));
        }
        let phase_time = "/status/lastPhaseTransitionTime";
        if object.uid() == last.uid() && object.text(phase_time) != last.text(phase_time) {
            words.push(format!("{phase_time} changed"));
        }
        for field in COMPARED {
            let value = object.pointer(field).map(without_empty_values).unwrap_or_default();
            words.extend((!value.is_null()).then(|| format!("{field}={value}")));
        }
        words.join(", ")
    }
}

/// The real server leaves out an empty list or map, and writes an absent time as null. Berth reads all as absent.
fn without_empty_values(value: &Value) -> Value {
    match value {
        Value::Array(items) if !items.is_empty() => items.iter().map(without_empty_values).collect(),
        Value::Object(fields) if !fields.is_empty() => {
            fields.iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key, value.clone())).collect()
        }
        Value::Array(_) | Value::Object(_) => Value::Null,
        other => other.clone(),
    }
}
