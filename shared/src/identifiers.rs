//! The identifiers that a block device shows, and when two sets of them stand for one disk.

use std::collections::BTreeMap;

/// Values by kind, such as `wwid`, `serial` and `nsid`.
pub type Identifiers = BTreeMap<String, String>;

/// The kinds that a device's identity is taken from, the best first.
const IDENTITY_KINDS: [&str; 6] = ["partuuid", "loop", "wwid", "dm", "md", "serial"];

/// Of two NVMe drives that report one EUI or NGUID, Linux leaves these to the one that it probes first.
const PASS_BETWEEN_NVME_DRIVES: [&str; 3] = ["wwid", "eui", "nguid"];

/// The best identifier as `kind:value`. A device's ID is a hash of it, unless another disk has that ID.
pub fn identity(identifiers: &Identifiers) -> Option<String> {
    IDENTITY_KINDS.iter().find_map(|kind| Some(format!("{kind}:{}", identifiers.get(*kind)?)))
}

/// Whether both are one NVMe namespace, once with its EUI or NGUID and once with the WWID that Linux makes up instead.
fn is_nvme_renamed(a: &Identifiers, b: &Identifiers) -> bool {
    let is_made_up = |identifiers: &Identifiers| identifiers.get("wwid").is_some_and(|wwid| wwid.starts_with("nvme."));
    let both_show = |kind: &str| a.contains_key(kind) && a.get(kind) == b.get(kind);
    is_made_up(a) != is_made_up(b) && both_show("serial") && both_show("nsid")
}

/// The kinds in `recorded` for which `shown` has another value or none.
fn mismatches<'a>(recorded: &'a Identifiers, shown: &'a Identifiers) -> impl Iterator<Item = &'a str> {
    let is_renamed = is_nvme_renamed(recorded, shown);
    recorded
        .iter()
        .filter(|(kind, value)| shown.get(*kind) != Some(value))
        .map(|(kind, _)| kind.as_str())
        .filter(move |kind| !(is_renamed && PASS_BETWEEN_NVME_DRIVES.contains(kind)))
}

/// The first recorded kind that the device does not confirm. With none, it is the disk that was recorded.
pub fn unconfirmed<'a>(recorded: &'a Identifiers, shown: &'a Identifiers) -> Option<&'a str> {
    mismatches(recorded, shown).next()
}

/// Whether these are surely different disks: both show an identifier of one kind, with different values.
pub fn conflict(a: &Identifiers, b: &Identifiers) -> bool {
    mismatches(a, b).any(|kind| b.contains_key(kind))
}

/// Whether this identity is known to be the same on many machines, so that it says nothing beyond its node.
pub fn is_constant(identity: &str) -> bool {
    /// Google's vendor ID and "nvme_card", in hexadecimal: every NVMe disk of a Compute Engine machine.
    const GCE_NVME: &str = "nvme.1ae0-6e766d655f63617264";
    let value = identity.split_once(':').map_or(identity, |(_, value)| value);
    let is_filler = |digits: &str| {
        // An NAA name begins with the number of its format.
        let mut rest = digits.chars().skip(1).filter(|c| *c != '-');
        rest.clone().all(|c| c == '0') || rest.all(|c| c.eq_ignore_ascii_case(&'f'))
    };
    let is_blank_wwn = ["naa.", "eui.", "uuid."].iter().filter_map(|form| value.strip_prefix(form)).any(is_filler);
    // A SCSI disk there is named for its place in the machine, such as local-ssd-0.
    let is_gce = value.starts_with(GCE_NVME) || value.starts_with("t10.Google ");
    // QEMU numbers the disks that were given no serial.
    let is_qemu = value.starts_with("t10.ATA QEMU HARDDISK QM0") || value.starts_with("drive-scsi");
    is_blank_wwn || is_gce || is_qemu
}

/// Whether no other disk anywhere should have this identity, so that two nodes which show it share one disk.
pub fn is_worldwide(identity: &str) -> bool {
    let is_wwn = ["wwid:naa.", "wwid:eui.", "wwid:uuid."].iter().any(|prefix| identity.starts_with(prefix));
    let is_multipath = identity.starts_with("dm:") && identity.contains("mpath-");
    (is_wwn || is_multipath) && !is_constant(identity)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(pairs: &[(&str, &str)]) -> Identifiers {
        pairs.iter().map(|(kind, value)| (kind.to_string(), value.to_string())).collect()
    }

    #[test]
    fn an_nvme_drive_is_known_by_its_serial_whichever_drive_has_the_eui() {
        let first = |serial| of(&[("wwid", "eui.01"), ("eui", "01"), ("serial", serial), ("nsid", "1")]);
        let second =
            |serial, nsid| of(&[("wwid", &format!("nvme.{serial}-{nsid}")), ("serial", serial), ("nsid", nsid)]);
        assert_eq!(unconfirmed(&first("A"), &second("A", "1")), None);
        assert_eq!(unconfirmed(&second("A", "1"), &first("A")), None);
        assert_eq!(unconfirmed(&first("A"), &first("B")), Some("serial"));
        assert!(conflict(&first("A"), &second("A", "2")) && conflict(&first("A"), &second("B", "1")));
    }

    #[test]
    fn an_identifier_that_is_no_longer_shown_confirms_nothing_and_proves_no_difference() {
        let (whole, part) = (of(&[("wwid", "naa.5"), ("serial", "A")]), of(&[("wwid", "naa.5")]));
        assert_eq!([unconfirmed(&whole, &part), unconfirmed(&part, &whole)], [Some("serial"), None]);
        assert!(!conflict(&whole, &part));
    }

    #[test]
    fn constants_are_not_worldwide_names() {
        for identity in [
            "wwid:naa.0000000000000000",
            "wwid:naa.5000000000000000",
            "wwid:eui.ffffffffffffffff",
            "wwid:nvme.1ae0-6e766d655f63617264-6e766d655f63617264-00000018",
            "wwid:t10.Google EphemeralDisk local-ssd-0",
        ] {
            assert!(is_constant(identity) && !is_worldwide(identity), "{identity}");
        }
        assert!(is_worldwide("wwid:naa.5000c500a1b2c3d4") && is_worldwide("dm:mpath-36"));
        assert!(!is_constant("serial:A") && !is_worldwide("serial:A"));
    }
}
