//! The layouts Device and Dedicated, through real pods.

use serde_json::{Value, json};

use crate::{
    api::*,
    bay::{Bay, NODE, await_metric, node_file},
    objects::{self, claim, with},
    scene::Scene,
    support::{eventually, run, until},
};

#[test]
fn a_claim_gets_the_smallest_device_that_fits_and_the_next_tenant_reads_zeroes() {
    let scene = Scene::shared("raw");
    let bay = Bay::new(&scene, &[48, 16, 32]);
    bay.offer(json!({}));
    let old = bay.tenant("old", "20Mi");
    assert_eq!(old.0["spec"]["capacity"]["storage"], "32Mi");
    assert_eq!((bay.read("old").0.as_str(), bay.loops[2].markers()), ("old", 3));
    bay.tenant("small", "1Mi");
    bay.tenant("large", "1Mi");
    bay.leave("old");
    bay.assert_next_tenant_reads_zeroes(&old, "new");
    assert_eq!([0, 1].map(|n| bay.loops[n].markers()), [3, 3]);
}

#[test]
fn a_filesystem_claim_gets_a_formatted_device_that_is_large_enough_for_xfs() {
    let scene = Scene::shared("formatted");
    let bay = Bay::new(&scene, &[16, 320]);
    bay.offer(json!({"volumes": {"fsType": "xfs"}}));
    scene.add_claim(claim("data", &scene.name, "1Mi"));
    scene.add_pod(with(
        objects::pod("db", &["data"]),
        json!({"spec": {"securityContext": {"runAsUser": 1000, "fsGroup": 1000}}}),
    ));
    scene.await_running("db");
    assert_eq!(scene.exec("db", "echo secret >/data/file; grep ' /data ' /proc/mounts | cut -d ' ' -f 3"), "xfs");
    let pv = scene.await_bound("data");
    assert_eq!(pv.annotation("size-enforced"), "true");
    delete(&scene.url("pods/db"));
    delete(&scene.claim_url("data"));
    await_gone(&pv.url());
    assert!(bay.loops[1].is_zeroed());
}

#[test]
fn a_used_device_is_never_offered_or_wiped_until_it_is_enrolled() {
    let scene = Scene::shared("used");
    let bay = Bay::new(&scene, &[16; 5]);
    bay.loops[..4].iter().for_each(|device| device.mark());
    bay.loops[0].sh("mkswap --quiet $DEVICE");
    bay.loops[1].sh("addpart $DEVICE 1 2048 2048");
    bay.loops[2].sh("losetup --find $DEVICE");
    let mount = format!("/opt/{}", scene.name);
    scene.finally_run(harness(&["node", NODE, "umount", &mount]));
    on_node(NODE, &format!("touch {mount}; mount --bind {} {mount}", bay.loops[3].node));
    let markers = || bay.loops[..4].iter().map(|device| device.markers()).collect::<Vec<_>>();
    let before = markers();
    bay.offer(json!({}));
    bay.tenant("first", "1Mi");
    await_event(&bay.ask("second", "1Mi"), "ProvisioningFailed", "full");
    assert_eq!(markers(), before);

    let status = scene
        .await_status("it explains all four", |status| status["problems"].as_array().is_some_and(|all| all.len() == 4));
    let problem = text(&status["problems"][0]);
    assert!(problem.contains("signature of swap"), "{problem}");
    let enrol = |token: Value| {
        patch(&format!("{NODES}/{NODE}"), json!({"metadata": {"annotations": {"storage.berth.dev/enrol": token}}}))
    };
    enrol(json!(problem.rsplit('=').next()));
    assert_eq!(bay.read("second"), (String::new(), 0));
    enrol(Value::Null);
    assert_eq!(markers()[1..], before[1..]);
}

#[test]
fn a_tenants_partitions_are_not_offered_and_a_held_device_is_not_wiped() {
    let scene = Scene::shared("held");
    let bay = Bay::new(&scene, &[16]);
    bay.offer(json!({}));
    let old = bay.tenant("old", "1Mi");
    bay.loops[0].partition();
    let partition = format!("{}p1", bay.loops[0].node);
    bay.link("0-part1", &partition);
    scene.await_status("the partition is refused", |status| {
        status["problems"].to_string().contains("lies within a device")
    });

    let holder = bay.loops[0].sh(&format!("losetup --find --show {partition}"));
    bay.leave("old");
    await_event(&old.0, "VolumeFailedDelete", "in use by the device loop");
    let markers = bay.loops[0].markers();
    bay.loops[0].sh(&format!("losetup --detach {holder}"));
    assert!(markers > 0);
    bay.assert_next_tenant_reads_zeroes(&old, "new");
}

#[test]
fn a_pv_that_another_finalizer_keeps_alive_is_wiped_once() {
    let scene = Scene::alone("lingering");
    scene.finally(await_berth);
    let bay = Bay::new(&scene, &[16]);
    bay.offer(json!({}));
    let old = bay.tenant("old", "1Mi");
    let mut finalizers = get(&old.url())["metadata"]["finalizers"].take();
    finalizers.as_array_mut().unwrap().push(json!("example.com/backup"));
    patch(&old.url(), json!({"metadata": {"finalizers": finalizers}}));
    bay.leave("old");
    bay.tenant("new", "1Mi");
    assert_eq!(get(&old.url())["metadata"]["finalizers"], json!(["example.com/backup"]));

    delete(&format!("{BERTH_PODS}?labelSelector=app.kubernetes.io/part-of=berth"));
    await_berth();
    await_event(&bay.ask("third", "1Mi"), "ProvisioningFailed", "full");
    patch(&old.url(), json!({"metadata": {"finalizers": null}}));
    assert_eq!((bay.read("new").0.as_str(), bay.loops[0].markers()), ("new", 3));
}

#[test]
fn with_the_state_folder_erased_a_bound_device_is_neither_offered_nor_wiped() {
    let scene = Scene::alone("erased");
    scene.finally(await_berth);
    let bay = Bay::new(&scene, &[16]);
    bay.offer(json!({}));
    let old = bay.tenant("old", "1Mi");
    let agent = agent_pod(NODE);
    signal(&agent, "SIGSTOP");
    on_node(NODE, "rm -r /var/lib/berth/state /run/berth/volumes");
    delete(&format!("{BERTH_PODS}/{}?gracePeriodSeconds=1", text(&agent["metadata"]["name"])));
    eventually("the link is back", || on_node(NODE, &format!("readlink {} || true", old.path())) == bay.loops[0].node);

    await_event(&bay.ask("rival", "1Mi"), "ProvisioningFailed", "full");
    assert_eq!(bay.loops[0].markers(), 3);
    bay.leave("old");
    assert_eq!(bay.read("rival"), (String::new(), 0));
}

#[test]
fn devices_that_swap_names_across_a_reboot_keep_their_owners() {
    let scene = Scene::alone("swap");
    let mut bay = Bay::new(&scene, &[16, 16]);
    bay.offer(json!({}));
    let [stays, goes] = ["stays", "goes"].map(|name| bay.tenant(name, "1Mi"));
    scene.power_off();
    let names = [1, 0].map(|n| bay.loops[n].node.clone());
    bay.loops.iter().for_each(|device| device.detach());
    bay.loops.iter_mut().zip(&names).for_each(|(device, name)| device.attach(name));
    // The links are left as they were, so each now leads to the other's disk.
    run(&mut harness(&["on", NODE]));

    for name in ["stays", "goes"] {
        bay.add_pod(name);
    }
    assert_eq!(["stays", "goes"].map(|pod| bay.read(pod).0), ["stays", "goes"]);
    bay.leave("goes");
    bay.assert_next_tenant_reads_zeroes(&goes, "new");
    assert_eq!(bay.read("stays").0, "stays");
    assert!(get(&stays.url())["metadata"]["deletionTimestamp"].is_null());
}

#[test]
fn a_wipe_survives_a_killed_agent_and_a_power_cut() {
    let scene = Scene::alone("power");
    let bay = Bay::new(&scene, &[96]);
    bay.offer(json!({"cleanup": {"method": "Shred", "passes": 100}}));
    let old = bay.tenant("old", "1Mi");
    let record =
        node_file(&format!("/var/lib/berth/state/devices/{}/{}/wiping.json", old.annotation("pool-id"), old.name()));
    let agent = agent_pod(NODE);
    bay.leave("old");
    await_metric("berth_agent_wipes_running 1");
    signal(&agent, "SIGKILL");
    let restarts = |pod: &Value| pod["status"]["containerStatuses"][0]["restartCount"].as_u64();
    until("the agent is restarted", || restarts(&agent_pod(NODE)), |count| *count > restarts(&agent));
    await_metric("berth_agent_wipes_running 1");
    scene.power_off();
    assert!(record.exists() && !get(&old.url()).is_null(), "the wipe was over before the cut");
    run(&mut harness(&["on", NODE]));
    bay.assert_next_tenant_reads_zeroes(&old, "new");
    patch(&scene.storage_url(), json!({"spec": {"cleanup": {"method": "Auto", "passes": null}}}));
}

#[test]
fn scripts_and_jobs_wipe_a_device_and_their_failures_are_reported_and_retried() {
    let scene = Scene::alone("jobs");
    let can_create_jobs = || {
        let ask = [
            "run",
            "kubectl",
            "auth",
            "can-i",
            "create",
            "jobs",
            "-n",
            "berth-system",
            "--as=system:serviceaccount:berth-system:berth-controller",
        ];
        crate::support::attempt(&mut harness(&ask)).is_ok()
    };
    assert!(!can_create_jobs());
    let scripts = [
        r#"agent.cleanupScripts.zero={/bin/bash,-ec,test $$ != '$'; blkdiscard -zf "$LOCAL_PV_BLKDEVICE"}"#,
        "agent.cleanupScripts.broken={/bin/sh,-c,echo out of cheese; exit 7}",
        "agent.cleanupScripts.hangs={/bin/sleep,10m}",
    ];
    scene.finally(|| install_berth(&[]));
    install_berth(&scripts);
    let bay = Bay::new(&scene, &[16]);
    let use_script = |name: &str| patch(&scene.storage_url(), json!({"spec": {"cleanup": {"script": name}}}));
    bay.offer(json!({"cleanup": {"method": "Script", "script": "hangs", "stallTimeout": "2s"}}));
    let first = bay.tenant("first", "1Mi");
    bay.leave("first");
    await_event(&first.0, "VolumeFailedDelete", "showed no progress");
    assert_eq!(bay.loops[0].markers(), 3);
    use_script("zero");
    let second = bay.tenant("second", "1Mi");

    install_berth(&[&scripts[..], &["cleanup.jobs=true"]].concat());
    assert!(can_create_jobs());
    use_script("broken");
    scene.await_status("the change is seen", |status| status["observedGeneration"] == 3);
    bay.leave("second");
    await_event(&second.0, "VolumeFailedDelete", "out of cheese");
    let job = format!("/apis/batch/v1/namespaces/berth-system/jobs/berth-wipe-{}", second.name());
    assert_eq!(get(&job)["spec"]["template"]["spec"]["nodeName"], NODE);
    assert_eq!(bay.loops[0].markers(), 3);

    use_script("zero");
    scene.await_status("the change is seen", |status| status["observedGeneration"] == 4);
    delete(&format!("{job}?propagationPolicy=Background"));
    await_gone(&second.url());
    assert!(get(&job).is_null() && bay.loops[0].is_zeroed());
    await_metric(r#"berth_agent_wipes_total{mode="Block",runner="job",method="Script""#);
}

#[test]
fn each_dedicated_disk_goes_whole_to_one_claim() {
    let scene = Scene::shared("dedicated");
    let disks = scene.disk();
    for (name, mib) in [("large", 64), ("small", 32)] {
        scene.finally_unmount(NODE, &format!("{disks}/{name}"));
        on_node(
            NODE,
            &format!(
                "mkdir -p {disks}/{name}; cd {disks}; truncate -s {mib}M {name}.img; mkfs.ext4 -q {name}.img; mount {name}.img {name}"
            ),
        );
    }
    let mut storage = scene
        .storage_object(&scene.name, json!({"localPath": [format!("{disks}/*")], "volumes": {"layout": "Dedicated"}}));
    storage["spec"]["capacity"].take();
    scene.own(STORAGES, storage);
    scene.await_status("it enforces sizes", |status| status["nodes"]["ready"] == 1 && status["sizesEnforced"] == true);
    let use_disk = |name: &str| {
        let claim = scene.add_claim(claim(name, &scene.name, "1Mi"));
        scene.add_pod(objects::pod(name, &[name]));
        claim
    };
    let [first, second] = ["first", "second"].map(|name| {
        use_disk(name);
        scene.await_running(name);
        scene.await_bound(name).fill()
    });
    assert_eq!(
        [&first, &second].map(|pv| pv.annotation("pool-path")),
        ["small", "large"].map(|name| format!("{disks}/{name}"))
    );
    await_event(&use_disk("third"), "ProvisioningFailed", "full");
    delete(&scene.url("pods/first"));
    scene.reclaim("first", &first);
    scene.await_running("third");
    assert!(scene.exec("third", "ls -A /third").is_empty() && second.is_intact());
}
