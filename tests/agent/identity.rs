//! Devices' identities on emulated NVMe, virtio-scsi and virtio-blk. The harness runs these in a guest that has the
//! disks which `tests/harness/with-disks` lists. Each is found by a serial that begins with `berth-`.

use std::{fs, os::unix::fs::FileExt, path::Path};

use berth_shared::proto::*;
use support::{
    agent::{
        inventory::is_free,
        node::{TestNode, await_phase},
        requests::{MIB, NODE_NAME, prepare_request},
    },
    loop_device::MARKER,
    wait::{eventually, until},
};

/// The kernel's names of the disks with this serial.
fn disks(serial: &str) -> Vec<String> {
    let has_serial = |disk: &Path| {
        let files =
            ["serial", "device/serial", "device/vpd_pg80"].map(|file| fs::read(disk.join(file)).unwrap_or_default());
        files.iter().any(|text| String::from_utf8_lossy(text).contains(serial))
    };
    let is_hidden = |disk: &Path| fs::read_to_string(disk.join("hidden")).is_ok_and(|hidden| hidden.trim() == "1");
    let all = fs::read_dir("/sys/block").unwrap().map(|entry| entry.unwrap().path());
    let found = all.filter(|disk| has_serial(disk) && !is_hidden(disk));
    let mut names: Vec<_> = found.map(|disk| disk.file_name().unwrap().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

fn attribute(disk: &str, file: &str) -> String {
    fs::read_to_string(format!("/sys/block/{disk}/{file}")).unwrap().trim().into()
}

/// Links the `count` disks with these serials, as udev would, and offers them.
fn offer(node: &TestNode, serials: &[&str], count: usize, expected_devices: Vec<ExpectedDevice>) -> Vec<Pool> {
    let found = || serials.iter().flat_map(|serial| disks(serial)).collect::<Vec<_>>();
    let names = until("the disks are attached", found, |names| names.len() == count);
    node.sh("rm -rf links; mkdir links");
    for (n, name) in names.iter().enumerate() {
        std::os::unix::fs::symlink(format!("/dev/{name}"), node.path(&format!("links/{n}"))).unwrap();
    }
    let devices =
        vec![DeviceSpec { storage: "raw".into(), path: node.path("links/*").display().to_string(), cleanup: None }];
    node.send(ConfigureRequest { node: NODE_NAME.into(), devices, expected_devices, ..Default::default() }).devices
}

fn read_start(path: &str) -> String {
    let mut start = [0; 128];
    fs::File::open(path).unwrap().read_exact_at(&mut start, 0).unwrap();
    String::from_utf8_lossy(&start).trim_end_matches('\0').into()
}

fn content(volume: &Volume) -> String {
    format!("{} {MARKER}", volume.id)
}

/// A volume with its name written on it, and what its PersistentVolume says.
fn occupy(node: &TestNode, device: &Pool, claim: &str) -> (Volume, ExpectedDevice) {
    assert!(is_free(device), "{device:?}");
    let prepared = node.prepare(PrepareRequest { block: true, ..prepare_request(device, claim, MIB) }).unwrap();
    let volume = node.commit(&prepared, &format!("pv-{claim}")).unwrap();
    let file = fs::OpenOptions::new().write(true).open(&volume.path).unwrap();
    file.write_all_at(content(&volume).as_bytes(), 0).and_then(|()| file.sync_all()).unwrap();
    let identifiers = device.device.clone().unwrap().identifiers;
    let named = ExpectedDevice {
        id: device.id.clone(),
        volume: Some(volume.clone()),
        block: true,
        identifiers,
        ..Default::default()
    };
    (volume, named)
}

fn assert_own_data(volume: &Volume) {
    eventually("it has its link", || fs::read_link(&volume.path).is_ok());
    assert_eq!(read_start(&volume.path), content(volume));
}

/// Wipes each volume in turn, and checks that exactly its own disk is zeroed.
fn wipe_in_turn(node: &TestNode, volumes: &[Volume]) {
    for (n, volume) in volumes.iter().enumerate() {
        volumes[n..].iter().for_each(assert_own_data);
        let disk = fs::read_link(&volume.path).unwrap().display().to_string();
        await_phase(&mut node.clean(volume).unwrap(), CleanPhase::Done);
        assert_eq!(node.sh(&format!("tr -d '\\0' <{disk} | wc -c")), "0");
    }
}

/// Stands for a boot at which the NVMe drives with these serials are probed in this order, and the others not at all.
fn reboot(node: &mut TestNode, addresses: &[(&str, String)], order: &[&str]) {
    node.kill();
    node.sh("rm -r ../run");
    for (serial, address) in addresses.iter().filter(|(serial, _)| !disks(serial).is_empty()) {
        fs::write("/sys/bus/pci/drivers/nvme/unbind", address).unwrap();
        eventually("the drive is gone", || disks(serial).is_empty());
    }
    for serial in order {
        let (_, address) = addresses.iter().find(|(own, _)| own == serial).unwrap();
        fs::write("/sys/bus/pci/drivers/nvme/bind", address).unwrap();
        eventually("the drive is probed", || disks(serial).iter().any(|name| Path::new("/dev").join(name).exists()));
    }
    node.restart();
}

fn addresses<'a>(serials: &[&'a str]) -> Vec<(&'a str, String)> {
    let address = |serial: &&'a str| {
        let names = until("the drive is attached", || disks(serial), |names| !names.is_empty());
        (*serial, attribute(&names[0], "device/address"))
    };
    serials.iter().map(address).collect()
}

#[test]
fn namespaces_large_sectors_and_virtio_disks_each_live_a_whole_life() {
    let mut node = TestNode::start();
    let serials = ["berth-namespaces", "berth-scsi", "berth-blk"];
    let devices = offer(&node, &serials, 4, Vec::new());
    let shown: Vec<_> = devices.iter().map(|device| device.device.clone().unwrap()).collect();
    assert_eq!([&shown[0].identifiers["nsid"], &shown[1].identifiers["nsid"]], ["1", "2"]);
    assert_eq!(attribute(&shown[1].name, "queue/logical_block_size"), "4096");
    assert_eq!([&shown[2].identity, &shown[3].identity], ["serial:berth-scsi", "serial:berth-blk"]);

    let (volumes, named): (Vec<_>, Vec<_>) = (0..4).map(|n| occupy(&node, &devices[n], &format!("c{n}"))).unzip();
    reboot(&mut node, &[], &[]);
    offer(&node, &serials, 4, named);
    wipe_in_turn(&node, &volumes);
    assert!(offer(&node, &serials, 4, Vec::new()).iter().all(is_free));
}

#[test]
fn nvme_drives_that_swap_names_keep_their_volumes() {
    let (mut node, serials) = (TestNode::start(), ["berth-swap-a", "berth-swap-b"]);
    let addresses = addresses(&serials);
    reboot(&mut node, &addresses, &serials);
    let devices = offer(&node, &serials, 2, Vec::new());
    let (volumes, named): (Vec<_>, Vec<_>) = (0..2).map(|n| occupy(&node, &devices[n], &format!("c{n}"))).unzip();
    let name_of_first = disks(serials[0]);
    reboot(&mut node, &addresses, &[serials[1], serials[0]]);
    assert_eq!(disks(serials[1]), name_of_first);
    offer(&node, &serials, 2, named);
    wipe_in_turn(&node, &volumes);
}

#[test]
fn a_wwid_that_passes_to_another_nvme_drive_takes_no_volume_with_it() {
    let (mut node, serials) = (TestNode::start(), ["berth-eui-a", "berth-eui-b"]);
    let addresses = addresses(&serials);
    // Linux ignores the EUI of QEMU's drives. An entry for their PCI ID that has no quirks takes precedence.
    fs::write("/sys/bus/pci/drivers/nvme/new_id", "1b36 0010 ffffffff ffffffff 0 0 0").unwrap();
    reboot(&mut node, &addresses, &serials);
    let devices = offer(&node, &serials, 2, Vec::new());
    let wwid = attribute(&disks(serials[0])[0], "wwid");
    assert_eq!(wwid, "eui.5254000000000003");
    let (first, named_first) = occupy(&node, &devices[0], "first");

    // The other drive has its WWID, and it is absent itself.
    reboot(&mut node, &addresses, &serials[1..]);
    assert_eq!(attribute(&disks(serials[1])[0], "wwid"), wwid);
    let alone = offer(&node, &serials, 1, vec![named_first.clone()]);
    assert!(alone.iter().all(|device| device.problem.contains("its serial is berth-eui-b")), "{alone:?}");
    assert!(node.clean(&first).is_err() && fs::read_link(&first.path).is_err());

    reboot(&mut node, &addresses, &[serials[1], serials[0]]);
    let devices = offer(&node, &serials, 2, vec![named_first.clone()]);
    assert_eq!((&devices[0].id, attribute(&disks(serials[1])[0], "wwid")), (&first.pool_id, wwid));
    assert_own_data(&first);
    let (second, named_second) = occupy(&node, &devices[1], "second");

    // They swap back on a node that was reinstalled, and has only the PersistentVolumes to go by.
    node.kill();
    node.sh("rm -r ../state");
    reboot(&mut node, &addresses, &serials);
    offer(&node, &serials, 2, vec![named_first.clone(), named_second.clone()]);
    [&first, &second].into_iter().for_each(assert_own_data);

    reboot(&mut node, &addresses, &[serials[1], serials[0]]);
    offer(&node, &serials, 2, vec![named_first, named_second]);
    wipe_in_turn(&node, &[first, second]);
}
