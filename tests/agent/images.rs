//! The Image layout, and Expand.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use berth_shared::proto::*;
use support::{
    agent::{
        devices::DeviceFixture,
        node::{TestNode, await_phase},
        requests::{MIB, pool_spec, prepare_request},
    },
    wait::{eventually, until},
};
use tonic::Code;

fn images(node: &TestNode, disk: &Path) -> Pool {
    node.configure(vec![PoolSpec { layout: Layout::Image.into(), ..pool_spec(disk) }], &[]).remove(0)
}

fn allocated_mib(pool: &Pool, volume: &Volume) -> u64 {
    fs::metadata(format!("{}/volumes/{}/data/image", pool.path, volume.id)).unwrap().blocks() * 512 / MIB
}

fn sysfs(volume: &Volume) -> std::path::PathBuf {
    Path::new("/sys/block").join(fs::read_link(&volume.path).unwrap().file_name().unwrap())
}

#[test]
fn an_image_keeps_its_space_through_mkfs_and_fstrim_and_leaves_no_loop_device() {
    for (fs_type, mib) in [("ext4", 128), ("xfs", 320), ("btrfs", 256)] {
        let node = TestNode::start();
        let pool = images(&node, &node.disk("disk", fs_type, mib));
        let volume = node.commit(&node.prepare(prepare_request(&pool, "a", 31 * MIB + 1)).unwrap(), "pv").unwrap();
        let device = sysfs(&volume);
        assert_eq!((volume.size_bytes, fs::read_to_string(device.join("loop/dio")).unwrap().trim()), (32 * MIB, "1"));
        node.sh(&format!(
            "mkfs.ext4 -q {0}; mkdir pod; mount -o noinit_itable {0} pod
            if head -c 32M /dev/zero >pod/file; then exit 1; fi
            rm pod/file; sync -f pod; ! fstrim pod",
            volume.path
        ));
        assert_eq!(allocated_mib(&pool, &volume), 32, "{fs_type}");

        let mut wipe = node.clean(&volume).unwrap();
        assert!(
            await_phase(&mut wipe, CleanPhase::Waiting).detail.contains("/pod") && fs::read_link(&volume.path).is_err()
        );
        node.unmount("pod");
        await_phase(&mut wipe, CleanPhase::Done);
        assert_eq!(node.sh("ls disk/volumes"), "");
        eventually("the loop device is removed, with its settings", || !device.exists());
    }
}

#[test]
fn images_fill_a_pool_exactly_and_get_back_what_a_tenant_zeroes_away() {
    let node = TestNode::start();
    let pool = images(&node, &node.tmpfs("disk", 65));
    let volumes = ["a", "b", "c", "d"].map(|claim| node.sized_volume(&pool, claim, 16));
    assert_eq!(node.prepare(prepare_request(&pool, "e", MIB)).unwrap_err().code(), Code::ResourceExhausted);
    node.sh("fallocate --punch-hole --length 8M disk/volumes/pvc-a/data/image");
    until("it is allocated again", || allocated_mib(&pool, &volumes[0]), |mib| *mib == 16);
    volumes.iter().for_each(|volume| drop(await_phase(&mut node.clean(volume).unwrap(), CleanPhase::Done)));
}

#[test]
fn after_a_reboot_an_image_has_its_device_link_and_recorded_size_with_no_controller() {
    let mut node = TestNode::start();
    let pool = images(&node, &node.tmpfs("disk", 64));
    let volume = node.sized_volume(&pool, "a", 8);
    node.sh(&format!("echo precious | dd of={} conv=fsync status=none", volume.path));
    node.kill();
    // The agent died within an Expand, just after writing the record.
    node.sh(&format!("losetup --detach $(readlink {}); rm -r ../run", volume.path));
    node.sh("sed -i 's/\"sizeBytes\": 8388608/\"sizeBytes\": 16777216/' disk/volumes/pvc-a/record.json");
    node.restart();
    assert_eq!(node.sh(&format!("head -c 8 {0}; blockdev --getsize64 {0}", volume.path)), "precious16777216");
    await_phase(&mut node.clean(&volume).unwrap(), CleanPhase::Done);
}

#[test]
fn growth_beyond_the_pool_changes_nothing_and_no_call_shrinks_a_volume() {
    for layout in [Layout::Directory, Layout::Image] {
        let node = TestNode::start();
        let pool = node
            .configure(vec![PoolSpec { layout: layout.into(), ..pool_spec(&node.tmpfs("disk", 64)) }], &[])
            .remove(0);
        let volume = node.sized_volume(&pool, "a", 16);
        let before = node.sh("du -s disk; cat disk/volumes/pvc-a/record.json");
        assert_eq!(node.expand(&volume, 65 * MIB, false).unwrap_err().code(), Code::ResourceExhausted);
        assert_eq!(
            node.expand(&Volume { pv_uid: "other".into(), ..volume.clone() }, 32 * MIB, false).unwrap_err().code(),
            Code::Aborted
        );
        assert_eq!(node.sh("du -s disk; cat disk/volumes/pvc-a/record.json"), before);
        for asked in [48, 48, 32, 0] {
            assert_eq!(node.expand(&volume, asked * MIB, false).unwrap().volume.unwrap().size_bytes, 48 * MIB);
        }
        assert_eq!(node.info().pools[0].filesystem.as_ref().unwrap().available_bytes / MIB, 15);
        await_phase(&mut node.clean(&volume).unwrap(), CleanPhase::Done);
    }
}

#[test]
fn a_filesystem_is_grown_only_while_it_is_unmounted() {
    let node = TestNode::start();
    let volume = node.sized_volume(&images(&node, &node.tmpfs("disk", 64)), "a", 16);
    node.sh(&format!("mkfs.ext4 -q {0}; mkdir pod; mount {0} pod; echo precious >pod/file", volume.path));
    assert!(node.expand(&volume, 48 * MIB, true).unwrap().in_use_by.contains("/pod"));
    node.unmount("pod");
    until("it is grown", || node.expand(&volume, 48 * MIB, true).unwrap().in_use_by, String::is_empty);
    assert_eq!(
        node.sh(&format!("mount {} pod; head -c 32M /dev/zero >pod/more; cat pod/file", volume.path)),
        "precious"
    );
    node.unmount("pod");
    await_phase(&mut node.clean(&volume).unwrap(), CleanPhase::Done);
}

#[test]
fn a_whole_disk_grows_only_when_the_disk_has() {
    let fixture = DeviceFixture::new(&[16]);
    fixture.configure_devices(&[], &[]);
    let device = fixture.marked_volume(0, "a");
    assert!(fixture.expand(&device, 20 * MIB, false).unwrap_err().message().contains("enlarge the disk"));
    fixture.loops[0]
        .sh(&format!("truncate -s 32M {}; losetup --set-capacity $DEVICE", fixture.loops[0].file.display()));
    let grown = until("it grows", || fixture.expand(&device, 20 * MIB, false), Result::is_ok).unwrap();
    assert_eq!(grown.volume.unwrap().size_bytes, 32 * MIB);

    let pool = fixture
        .configure(vec![PoolSpec { layout: Layout::Dedicated.into(), ..pool_spec(&fixture.tmpfs("disk", 16)) }], &[])
        .remove(0);
    let dedicated = fixture.volume(&pool, "b");
    assert!(fixture.expand(&dedicated, 20 * MIB, false).unwrap_err().message().contains("enlarge the disk"));
    fixture.sh("mount -o remount,size=32M disk");
    assert_eq!(fixture.expand(&dedicated, 20 * MIB, false).unwrap().volume.unwrap().size_bytes / MIB, 31);
}

#[test]
fn an_image_grows_in_a_well_filled_pool_also_after_a_growth_that_was_cut_short() {
    for (fs_type, mib) in [("ext4", 256), ("xfs", 320)] {
        let mut node = TestNode::start();
        let pool = images(&node, &node.disk("disk", fs_type, mib));
        let volume = node.sized_volume(&pool, "a", 140);
        node.kill();
        node.sh("fallocate --keep-size --offset 140M --length 60M disk/volumes/pvc-a/data/image");
        node.restart();
        until("it grows", || node.expand(&volume, 190 * MIB, false), Result::is_ok).unwrap();
        assert_eq!(allocated_mib(&pool, &volume), 190, "{fs_type}");
        await_phase(&mut node.clean(&volume).unwrap(), CleanPhase::Done);
    }
}
