//! Pools, with directories, images, dedicated disks and imported volumes in each state.

use berth_shared::proto::{clean_request::Condition, *};
use support::{
    agent::{
        golden_node::{GoldenNode, allow_script, await_no_wipes, hold_wipe, import, pack, scrub, volume},
        inventory::{is_intact, volume_folder},
        node::{TestNode, await_phase},
        requests::{MIB, NODE_NAME, pool_spec, prepare_request},
    },
    golden::releases,
    runtime::block_on,
    wait::until,
};

/// The pool that the imported disk `pvc-disk` is.
const IMPORTED_DISK: &str = "disk-15dfe3d2528f68f28a80";

fn with_disks() -> TestNode {
    let node = TestNode::start();
    for name in ["directories", "no-quotas", "images", "dedicated", "imported"] {
        node.tmpfs(name, 100);
    }
    node
}

fn record() -> String {
    let mut node = with_disks();
    node.sh(
        "mkdir -p directories/old/data; printf moved-in >directories/old/data/precious; printf disk >imported/precious",
    );
    let of_layout = |name, layout: Layout| PoolSpec { layout: layout.into(), ..pool_spec(&node.path(name)) };
    let terms = PoolSpec {
        require_mount: Some(true),
        reserve_percent: Some(10),
        overcommit_percent: Some(300),
        ..pool_spec(&node.path("directories"))
    };
    let specs = vec![
        terms,
        PoolSpec { quota: QuotaMode::Disabled.into(), storage: "plain".into(), ..pool_spec(&node.path("no-quotas")) },
        of_layout("images", Layout::Image),
        of_layout("dedicated", Layout::Dedicated),
        of_layout("imported", Layout::Dedicated),
    ];
    let imported = Pool { id: IMPORTED_DISK.into(), path: specs[4].path.clone(), ..Default::default() };
    let pools = node.configure(specs, &[&imported]);
    let pool = |name| pools.iter().find(|pool| node.path(name) == *pool.path).unwrap();

    node.volume(pool("directories"), "directory");
    node.volume(pool("dedicated"), "dedicated");
    node.prepare(prepare_request(pool("directories"), "prepared", MIB)).unwrap();
    node.prepare(prepare_request(pool("images"), "prepared-image", MIB)).unwrap();
    let formatted = PrepareRequest {
        fs_type: "xfs".into(),
        cleanup: Some(scrub()),
        ..prepare_request(pool("images"), "image", MIB)
    };
    for request in [formatted, PrepareRequest { block: true, ..prepare_request(pool("images"), "raw-image", MIB) }] {
        let image = node.commit(&node.prepare(request).unwrap(), "pv-image").unwrap();
        node.sh(&format!("printf precious | dd of={} conv=fsync status=none", image.path));
    }
    import(&node, &pool("directories").id, "moved-in", "old/data");
    import(&node, IMPORTED_DISK, "disk", "");

    let wiping = [
        ("no-quotas", "wiping", Cleanup::default()),
        ("no-quotas", "scrubbed", scrub()),
        ("images", "wiping-image", Cleanup::default()),
    ];
    let _held = wiping.map(|(name, claim, cleanup)| {
        let volume =
            if name == "images" { node.sized_volume(pool(name), claim, 1) } else { node.volume(pool(name), claim) };
        let held = hold_wipe(&node.path(name).join("volumes").join(&volume.id));
        await_phase(&mut node.clean_with(&volume, cleanup).unwrap(), CleanPhase::Waiting);
        held
    });
    pack(&mut node)
}

#[test]
fn pools_open_with_no_controller_and_their_volumes_are_served_grown_and_wiped() {
    for release in releases() {
        let (golden, mut node) = (GoldenNode::new(&release, "pools", record), with_disks());
        allow_script(&mut node);
        let wipes = golden.restore(&mut node);
        golden.assert_understood(&node);
        let known = node.info().pools.into_iter().map(|pool| ExpectedPool { id: pool.id, path: pool.path });

        node.sh("mount -o remount,size=200M dedicated; mount -o remount,size=200M imported");
        let directories = ["directory", "dedicated", "moved-in", "disk"].map(|claim| volume(&node, claim));
        let images = ["image", "raw-image"].map(|claim| volume(&node, claim));
        for volume in directories.iter().chain(&images) {
            let size = volume.size_bytes + MIB;
            assert!(node.expand(volume, size, false).unwrap().volume.unwrap().size_bytes >= size, "{volume:?}");
        }
        assert!(directories.iter().all(is_intact));
        for image in &images {
            assert_eq!(node.sh(&format!("head -c 8 {0}; blockdev --getsize64 {0}", image.path)), "precious2097152");
        }
        golden.assert_rewritten_whole(&node, "record.json");

        drop(wipes);
        await_no_wipes(&node);
        assert!(node.sh("cat ../scrubbed").ends_with("/pvc-scrubbed/trash"));
        let prepared = node.commit(&volume(&node, "prepared"), "pv").unwrap();
        assert!(volume_folder(&prepared).join("data").is_dir());
        let unwanted = volume(&node, "prepared-image");
        await_phase(&mut node.clean_if(&unwanted, Some(Condition::OnlyIfUncommitted(true))).unwrap(), CleanPhase::Done);

        // One more pool makes the agent write pools.json.
        let pools = vec![pool_spec(&node.tmpfs("new", 1))];
        let request =
            ConfigureRequest { node: NODE_NAME.into(), pools, expected_pools: known.collect(), ..Default::default() };
        block_on(node.client().configure(request)).unwrap();
        until("it is remembered", || node.sh("cat ../state/pools.json"), |pools| pools.contains("/new"));
        golden.assert_rewritten_whole(&node, "pools.json");

        for volume in directories.iter().chain(&images).chain([&prepared]) {
            await_phase(&mut node.clean(volume).unwrap(), CleanPhase::Done);
        }
        assert_eq!((node.volumes(), node.sh("find . -type f ! -name berth-pool.json")), (Vec::new(), String::new()));
    }
}
