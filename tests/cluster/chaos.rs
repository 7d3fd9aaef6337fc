//! Pods write checksummed data on all layouts while processes, nodes, disks and the API server fail.
//!
//! `BERTH_CHAOS` is a seed, a number of volume lives and a number of faults. The seed fixes the faults and their order,
//! not the moments at which they strike.

use std::{
    collections::BTreeMap,
    fs,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    api::*,
    disk::{self, Disk},
    loops::Loop,
    objects::{self, IMAGE, with},
    scene::Scene,
    support::{attempt, eventually, from_harness, run, until},
};

const NODES: [&str; 3] = ["node-1", "node-2", "node-3"];
const LAYOUTS: [&str; 4] = ["directory", "image", "dedicated", "device"];
const FAULTS: [&str; 9] = [
    "agent killed",
    "leader killed",
    "power cut",
    "network cut",
    "disk unmounted",
    "API server killed",
    "disk hung",
    "ID file damaged",
    "cleanup edited",
];
const TENANTS: usize = 6;
/// How long one step of a life may take, however many faults come in a row.
const STUCK_AFTER: Duration = Duration::from_secs(900);

/// It may be run again after a power cut, so only a volume that has another's name on it is an error.
const WRITE: &str = r#"
for file in /directory/data /image/data /dedicated/data /raw; do
  found=$(head -c 64 $file 2>/dev/null | tr -d '\0' | head -n 1)
  [ -z "$found" ] || [ "$found" = "$0" ] || exit 42
  yes "$0" | head -c 1048576 | dd of=$file bs=64k conv=fsync,notrunc 2>/dev/null || exit 1
done
sync /directory /image /dedicated || exit 1"#;
const READ: &str = r#"
for file in /directory/data /image/data /dedicated/data /raw; do
  [ "$(head -c 1048576 $file | md5sum)" = "$(yes "$0" | head -c 1048576 | md5sum)" ] || exit 42
done"#;

/// The Events of the object at `url`, which the rest of a long run would bury.
fn events_of(url: &str) -> String {
    let about = format!("--field-selector=involvedObject.name={}", url.rsplit('/').next().unwrap());
    kubectl(&["get", "events", "--all-namespaces", &about])
}

/// Asks until the answer holds, through outages of the API server.
fn persist(method: &str, url: &str, body: &Value, holds: impl Fn(&Result<Value, (u16, String)>) -> bool) -> Value {
    let start = Instant::now();
    loop {
        let answer = send(method, url, body);
        if holds(&answer) {
            return answer.unwrap_or_default();
        }
        assert!(start.elapsed() < STUCK_AFTER, "stuck at {method} {url}: {answer:?}\n{}", events_of(url));
        sleep(Duration::from_millis(300));
    }
}

fn write(method: &str, url: &str, body: &Value) {
    persist(method, url, body, |answer| matches!(answer, Ok(_) | Err((404 | 409, _))));
}

/// A power cut between a container's creation and its start ends a pod too: the kubelet gives it no new sandbox, and
/// leaves it Pending. It had its volumes by then.
fn has_ended(pod: &Value) -> bool {
    let status = &pod["status"];
    let lacks_sandbox = |state: &Value| state["type"] == "PodReadyToStartContainers" && state["status"] == "False";
    match status["phase"].as_str() {
        Some("Pending") => {
            status["containerStatuses"][0]["containerID"].is_string()
                && status["conditions"].as_array().is_some_and(|states| states.iter().any(lacks_sandbox))
        }
        phase => matches!(phase, Some("Succeeded" | "Failed")),
    }
}

/// Runs a script to its end on a life's four volumes.
fn run_pod(namespace: &str, life: &str, script: &str) {
    let claims = LAYOUTS.map(|layout| format!("{life}-{layout}"));
    let mut pod = objects::pod(life, &claims.each_ref().map(String::as_str));
    let mounts = LAYOUTS
        .iter()
        .zip(&claims)
        .take(3)
        .map(|(layout, claim)| json!({"name": claim, "mountPath": format!("/{layout}")}));
    pod["spec"]["containers"][0] = json!({
        "name": "main",
        "image": IMAGE,
        "command": ["sh", "-c", script, life],
        "volumeMounts": mounts.collect::<Vec<_>>(),
        "volumeDevices": [{"name": claims[3], "devicePath": "/raw"}],
    });
    let (pod, pods) =
        (with(pod, json!({"spec": {"restartPolicy": "Never"}})), format!("/api/v1/namespaces/{namespace}/pods"));
    for _ in 0..20 {
        write("POST", &pods, &pod);
        let url = format!("{pods}/{life}");
        let ended =
            persist("GET", &url, &Value::Null, |pod| pod.as_ref().map_or_else(|(code, _)| *code == 404, has_ended));
        assert_ne!(
            ended["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"], 42,
            "wrong bytes: {ended:#}"
        );
        write("DELETE", &url, &Value::Null);
        persist("GET", &url, &Value::Null, |pod| matches!(pod, Err((404, _))));
        if ended["status"]["phase"] == "Succeeded" {
            return;
        }
    }
    panic!("the pod of {life} keeps failing");
}

fn live(namespace: &str, life: &str) {
    let claims = format!("/api/v1/namespaces/{namespace}/persistentvolumeclaims");
    for layout in LAYOUTS {
        let claim = objects::claim(&format!("{life}-{layout}"), &format!("{namespace}-{layout}"), "8Mi");
        let mode = if layout == "device" { "Block" } else { "Filesystem" };
        write("POST", &claims, &with(claim, json!({"spec": {"volumeMode": mode}})));
    }
    run_pod(namespace, life, WRITE);
    let growth = json!({"spec": {"resources": {"requests": {"storage": "9Mi"}}}});
    persist("PATCH", &format!("{claims}/{life}-directory"), &growth, Result::is_ok);
    run_pod(namespace, life, READ);
    LAYOUTS.iter().for_each(|layout| write("DELETE", &format!("{claims}/{life}-{layout}"), &Value::Null));
}

fn // A hang and a damaged ID file take up to 10 s to be noticed.
                let is_slow = ["network cut", "disk hung", "ID file damaged"].contains(&fault);
                strike(fault, namespace, node, &disk, &devices, Duration::from_secs(random.u64(1..if is_slow { 25 } else { 6 })));
                *tally.entry(fault).or_default() += 1;
            }
        }));
        struck.store(faults, SeqCst);
        dealt.unwrap();
    });

    let is_own = |pv: &Value| text(&pv["spec"]["storageClassName"]).starts_with(namespace);
    until("every PV is gone", || list(PVS).into_iter().filter(is_own).collect::<Vec<_>>(), Vec::is_empty);
    for node in NODES {
        let left = format!(
            "find {} -name 'pvc-*' -o -name data; losetup --list | grep -F {namespace} | grep /image || true",
            scene.disk()
        );
        until("nothing has leaked", || on_node(node, &left), String::is_empty);
    }
    eventually("every device is zeroed", || devices.iter().all(Loop::is_zeroed));
    for layout in LAYOUTS {
        let is_whole =
            |status: &Value| status["volumes"] == 0 && status["nodes"]["ready"] == 3 && status["problems"] == json!([]);
        until("all is free again", || get(&format!("{STORAGES}/{namespace}-{layout}"))["status"].take(), is_whole);
    }
    println!("{} volume lives and {faults} faults in {} s: {tally:?}", begun.into_inner(), started.elapsed().as_secs());
}
