//! The controller dies after each of its durable steps. A debug build stands in for the Deployment.

use std::{
    collections::BTreeSet,
    fs,
    process::{Command, Stdio},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use serde_json::{Value, json};

use crate::{
    api::*,
    bay::{Bay, NODE},
    disk::{self, Disk},
    imports,
    objects::{self, claim_on, with},
    plugin,
    scene::Scene,
    support::{attempt, eventually, from_harness, run, until},
};

/// The names of the controller's crash points, from its source.
fn crash_points() -> BTreeSet<String> {
    let source = format!("{}/controller/src", from_harness("BERTH_REPO"));
    let found = run(Command::new("grep").args(["-rhoPz", r#"(crash::point|\.write)\(\s*"\K[^"]+"#, &source]));
    found.split_terminator('\0').map(Into::into).collect()
}

/// Runs the controller, as the chart sets it up, again and again until the test ends.
fn supervise(scene: &Scene, crashes: &str) {
    let deployment = get("/apis/apps/v1/namespaces/berth-system/deployments/berth-controller");
    let environment = deployment["spec"]["template"]["spec"]["containers"][0]["env"].as_array().unwrap().iter();
    let mut command = Command::new(from_harness("BERTH_CONTROLLER"));
    command.envs(environment.filter_map(|set| Some((text(&set["name"]), set["value"].as_str()?.to_owned()))));
    let log = fs::File::create(format!("{crashes}.log")).unwrap();
    command.args(["--identity=doomed", "--http-port=0"]).env("BERTH_CRASH", crashes).stdout(Stdio::null()).stderr(log);
    let (running, stop) = mpsc::channel::<()>();
    let supervisor = thread::spawn(move || {
        let mut process = command.spawn().unwrap();
        while stop.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
            if process.try_wait().unwrap().is_some() {
                process = command.spawn().unwrap();
            }
        }
        process.kill().and_then(|()| process.wait()).unwrap();
    });
    scene.finally(move || {
        drop(running);
        supervisor.join().unwrap();
        let lease = "/apis/coordination.k8s.io/v1/namespaces/berth-system/leases/berth-controller";
        patch(lease, json!({"spec": {"holderIdentity": ""}}));
    });
}

fn add_storage(scene: &Scene, suffix: &str, spec: Value) -> String {
    let name = format!("{}-{suffix}", scene.name);
    scene.own(STORAGES, scene.storage_object(&name, spec));
    name
}

#[test]
fn everything_converges_when_the_controller_dies_after_each_of_its_steps() {
    let scene = Scene::alone("crashes");
    scene.clear_ledger();
    scene.finally(|| install_berth(&[]));
    install_berth(&["controller.replicas=0", "cleanup.jobs=true", "expansion.offline=true"]);
    let crashes = format!("{}/{}.crashes", from_harness("BERTH_CLUSTER"), scene.name);
    supervise(&scene, &crashes);
    annotate("/api/v1/namespaces/berth-system/secrets/berth-ca", "rotate", Some("true"));
    let owner = json!({"apiVersion": "v1", "kind": "LocalStorage", "name": "gone", "uid": "gone"});
    create(
        CLASSES,
        json!({"metadata": {"name": scene.name, "ownerReferences": [owner]}, "provisioner": "local.berth.dev"}),
    );
    scene.storage(3, json!({}));

    // It is handed back, made, kept, orphaned, adopted twice and wiped.
    scene.add_claim(claim_on("no-such-node", "nowhere", &scene.name));
    eventually("it is handed back", || {
        get(&scene.claim_url("nowhere"))["metadata"]["annotations"][objects::SELECTED_NODE].is_null()
    });
    let made = scene.volume_on("node-1", "first");
    annotate(&scene.claim_url("first"), "keep", Some("true"));
    eventually("the wish is recorded", || {
        get(&made.url())["metadata"]["annotations"].to_string().contains("kept-by-claim")
    });
    delete(&scene.claim_url("first"));
    let adopted = scene.readopt("node-1", &made, "second");
    delete(&scene.claim_url("second"));
    delete(&adopted.url());
    await_gone(&adopted.url());
    let adopted = scene.readopt("node-1", &adopted, "third");
    assert!(adopted.is_intact());
    patch(&adopted.url(), json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}}));
    patch(&scene.storage_url(), json!({"spec": {"cleanup": {"delay": "1h"}}}));
    scene.await_status("the change is seen", |status| status["observedGeneration"] == 2);
    delete(&scene.claim_url("third"));
    await_event(&adopted.0, "VolumeDeleteDelayed", "1h");
    patch(&scene.storage_url(), json!({"spec": {"cleanup": {"delay": "0s"}}}));
    await_gone(&adopted.url());
    assert_eq!(scene.volumes_in("node-1", &scene.pool()), [""; 0]);

    let (class, base) = (format!("{}-old", scene.name), format!("{}-old", scene.disk()));
    imports::install(
        &scene,
        "local-path",
        &[("name: local-path\n", &format!("name: {class}\n")), ("/opt/local-path-provisioner", &base)],
    );
    imports::foreign(&scene, "old", &class, imports::of_local_path("local", &format!("{base}/data")));
    plugin::expect("import local-path --apply --yes", 0, "complete");
    plugin::expect("import local-path --undo --apply --yes", 0, "undone");
    assert_eq!(on_node(NODE, &format!("cd {base}; ls -d data; ls volumes")), "data");

    let bay = Bay::new(&scene, &[16]);
    let devices = add_storage(&scene, "raw", disk::spec("Device", &format!("{}/*", scene.disk())));
    scene.add_claim(with(claim_on(NODE, "raw", &devices), json!({"spec": {"volumeMode": "Block"}})));
    let raw = scene.await_bound("raw");
    raw.await_recorded();
    bay.loops[0].mark();
    delete(&scene.claim_url("raw"));
    await_gone(&raw.url());
    assert!(bay.loops[0].is_zeroed() && list("/apis/batch/v1/namespaces/berth-system/jobs").is_empty());

    // A replica's volume grows offline, and then loses its disk.
    let ([lost, spare], at) =
        (["lost", "spare"].map(|name| Disk::new(&scene, name, 96)), format!("{}-images", scene.disk()));
    lost.mount(NODE, &at);
    let images = with(disk::spec("Image", &at), json!({"lostNodes": {"action": "Delete", "delay": "1s"}}));
    scene.add_stateful_set(&add_storage(&scene, "images", images), NODE);
    let set = format!("/apis/apps/v1/namespaces/{}/statefulsets/db", scene.name);
    annotate(&set, "offline-expansion", Some("true"));
    scene.await_running("db-0");
    scene.exec("db-0", "echo precious >/data/file");
    let (claim, image) = (scene.claim_url("data-db-0"), scene.await_bound("data-db-0"));
    patch(&claim, json!({"spec": {"resources": {"requests": {"storage": "32Mi"}}}}));
    until("it has grown", || get(&claim), |claim| claim["status"]["capacity"]["storage"] == "32Mi");
    until("it is scaled up", || get(&set), |set| set["spec"]["replicas"] == 1);
    scene.await_running("db-0");
    assert_eq!(scene.exec("db-0", "cat /data/file"), "precious");
    // The pod keeps the old disk busy until Berth has deleted it, so the new one is mounted over it.
    spare.mount(NODE, &at);
    await_gone(&image.url());
    let rebuilt = scene.await_bound("data-db-0");
    scene.await_running("db-0");
    delete(&set);
    scene.reclaim("data-db-0", &rebuilt);

    let passed: BTreeSet<_> = fs::read_to_string(&crashes).unwrap().lines().map(String::from).collect();
    println!("{} crash points", passed.len());
    assert_eq!(crash_points().symmetric_difference(&passed).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn the_images_have_no_crash_points() {
    let has_them = |file: &str| attempt(Command::new("grep").args(["--quiet", "BERTH_CRASH", file])).is_ok();
    assert!(has_them(&from_harness("BERTH_CONTROLLER")));
    for image in ["agent", "controller"].map(|part| format!("{}/dist/berth-{part}.tar", from_harness("BERTH_REPO"))) {
        run(Command::new("grep").args(["--quiet", "BERTH_LOG_FORMAT", &image]));
        assert!(!has_them(&image), "{image}");
    }
}
