//! A pool with nearly as many images as a node can have. The harness runs this alone, since it takes most of the
//! machine's loop devices for images.

use std::{fs, time::Instant};

use berth_shared::proto::*;
use support::{
    agent::{
        node::TestNode,
        requests::{MIB, pool_config, pool_spec},
    },
    wait::until,
};

/// Leaves a few for a test cluster that may be running.
const COUNT: usize = 2000;

#[test]
fn a_pool_that_is_slow_to_link_is_ready_before_that_and_never_counts_as_hung() {
    let mut node = TestNode::start();
    let specs = vec![PoolSpec { layout: Layout::Image.into(), ..pool_spec(&node.tmpfs("disk", 4096)) }];
    let pool = node.configure(specs.clone(), &[]).remove(0);
    node.sized_volume(&pool, "0", 1);
    node.kill();
    let record = fs::read_to_string(node.path("disk/volumes/pvc-0/record.json")).unwrap();
    for id in (1..COUNT).map(|n| format!("pvc-{n}")) {
        let folder = node.path("disk/volumes").join(&id);
        fs::create_dir_all(folder.join("data")).unwrap();
        fs::write(folder.join("record.json"), record.replace("pvc-0", &id)).unwrap();
        fs::File::create(folder.join("data/image")).unwrap().set_len(MIB).unwrap();
    }

    let links = |node: &TestNode| fs::read_dir(node.path("../run/volumes")).unwrap().count();
    for start in ["after a reboot", "with its images attached"] {
        let started = Instant::now();
        node.restart();
        let found = node.info().pools.remove(0);
        assert_eq!((found.state(), found.volume_count), (PoolState::Ready, COUNT as u64));
        let ready = started.elapsed();
        let while_ready = || {
            assert_eq!(node.info().pools[0].state(), PoolState::Ready);
            links(&node)
        };
        until("all are linked", while_ready, |links| *links == COUNT);
        println!("{COUNT} images {start}: Ready in {ready:.1?}, all linked in {:.1?}", started.elapsed());
    }

    let idle_volumes = (0..COUNT).map(|n| format!("pvc-{n}")).collect();
    node.send(ConfigureRequest { idle_volumes, ..pool_config(specs, &[]) });
    until("all are detached", || links(&node), |links| *links == 0);
    node.unmount("disk");
}
