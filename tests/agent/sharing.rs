//! Two agents that have one directory, or a copy each.

use support::{
    agent::{
        inventory::{available_mib, is_intact},
        node::TestNode,
        requests::{MIB, pool_spec, prepare_request},
    },
    wait::until,
};

fn second_node() -> TestNode {
    let mut node = TestNode::start();
    node.name = "node-b";
    node.restart();
    node
}

#[test]
fn of_two_agents_on_one_filesystem_only_one_promises_its_space() {
    let (first, second) = (TestNode::start(), second_node());
    let pool = first.offer(&first.tmpfs("disk", 88));
    let volume = first.volume(&pool, "a");
    second.sh(&format!("mkdir disk; mount --bind {} disk", pool.path));
    let same = second.offer(&second.path("disk"));
    assert_eq!((&same.id, same.volume_count), (&pool.id, 1));

    // The first need not have surveyed since.
    assert!(first.prepare(prepare_request(&pool, "b", 60 * MIB)).unwrap_err().message().contains("node-b"));
    second.prepare(prepare_request(&same, "c", 60 * MIB)).unwrap();
    let shared = until("it is reported", || first.info().pools.remove(0), |pool| pool.shared_with == "node-b");
    assert!(shared.problem.contains("node-b") && !shared.offered && available_mib(&shared) == 0, "{shared:?}");
    assert!(first.prepare(prepare_request(&pool, "b", MIB)).unwrap_err().message().contains("node-b"));
    assert_eq!(first.sh("ls disk/volumes"), "pvc-a\npvc-c");

    assert!(is_intact(&volume));
    first.wipe(&volume);
    until("the other sees the wipe", || second.info().pools[0].volume_count, |count| *count == 1);
}

#[test]
fn a_shared_filesystem_that_has_lost_the_name_of_its_node_is_still_promised_once() {
    let (first, second) = (TestNode::start(), second_node());
    let pool = first.offer(&first.tmpfs("disk", 88));
    second.sh(&format!("mkdir disk; mount --bind {} disk", pool.path));
    let same = second.offer(&second.path("disk"));
    first.sh("rm disk/berth-node");
    let prepare_on_both = || {
        [
            first.prepare(prepare_request(&pool, "a", 60 * MIB)).is_ok(),
            second.prepare(prepare_request(&same, "b", 60 * MIB)).is_ok(),
        ]
    };
    let taken = until("a node takes the pool again", prepare_on_both, |taken| taken.contains(&true));
    assert!(taken.contains(&false) && prepare_on_both() == taken);
}

#[test]
fn the_copies_of_a_cloned_pool_are_both_served() {
    let (first, second) = (TestNode::start(), second_node());
    let pool = first.offer(&first.tmpfs("disk", 88));
    second.tmpfs("disk", 88);
    second.sh(&format!("cp -a {}/. disk", pool.path));
    let copy = second.offer(&second.path("disk"));
    assert_eq!(copy.id, pool.id);
    second.prepare(prepare_request(&copy, "a", 60 * MIB)).unwrap();
    first.prepare(prepare_request(&pool, "b", 60 * MIB)).unwrap();
    assert!(first.configure(vec![pool_spec(pool.path.as_ref())], &[])[0].takes_volumes());
}
