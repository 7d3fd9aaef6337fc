//! Seeded mutation fuzzing of the parsers that Berth wrote. `BERTH_FUZZ_INPUTS` sets how many inputs each one gets.

use std::{io, path::Path};

use berth_shared::{bytes::Bytes, quantity};
use fastrand::Rng;

use crate::{fs::Dir, host::mounts::MountTable, volume::record::Record};

/// Calls `parse`, which says whether it accepted the input. Accepted inputs are mutated further.
fn fuzz(seeds: &[&str], words: &[&str], mut parse: impl FnMut(&[u8]) -> bool) {
    let inputs = std::env::var("BERTH_FUZZ_INPUTS").map_or(5000, |count| count.parse().unwrap());
    let mut corpus: Vec<Vec<u8>> = seeds.iter().map(|seed| seed.as_bytes().into()).collect();
    let (mut random, mut accepted) = (Rng::with_seed(1), 0);
    for _ in 0..inputs {
        let mut input = corpus[random.usize(..corpus.len())].clone();
        for _ in 0..random.usize(1..4) {
            let start = random.usize(..=input.len());
            let span = start..(start + random.usize(..12)).min(input.len());
            let new = match random.u8(..5) {
                0 => vec![random.u8(..)],
                1 => input[span.clone()].repeat(random.usize(..9)),
                2 => Vec::new(),
                _ => words[random.usize(..words.len())].into(),
            };
            input.splice(if random.bool() { span } else { start..start }, new);
        }
        if parse(&input) {
            accepted += 1;
            corpus.truncate(seeds.len().max(random.usize(1..4096)));
            corpus.push(input);
        }
    }
    assert!(accepted > 0 && accepted < inputs, "{accepted} of {inputs} were accepted");
}

#[test]
fn a_quantity_is_refused_or_read_exactly() {
    let words = ["0", "9", ".", "e", "E", "-", "+", "Ki", "Ei", "m", "2147483647", "9223372036854775807", "é"];
    fuzz(&["1.5Gi", "100", "12e-1", "500m"], &words, |input| {
        let text = String::from_utf8_lossy(input);
        let Ok(size) = text.parse::<Bytes>() else { return false };
        assert_eq!(size.to_quantity().parse(), Ok(size), "{text}");
        assert!(
            quantity::parse(&text, 3).ok().is_none_or(|thousandths| thousandths.div_ceil(1000) == size.0),
            "{text}"
        );
        if let Ok(near) = text.parse::<f64>() {
            assert!((size.0 as f64 - near).abs() <= 1.0 + near * 1e-12, "{text}");
        }
        true
    });
}

#[test]
fn a_record_is_refused_or_never_passes_for_uncommitted() {
    let seed = r#"{"version":1,"id":"pvc-a","layout":"Image","sizeBytes":1024,"pvUid":"b","quota":{"project":7},
        "claim":{"namespace":"db","name":"c","uid":"a"},"cleanup":{"method":"Shred","passes":3,"stallTimeoutSeconds":1,"byJob":false}}"#;
    let words = ["null", "\"", ",", "{", "}", "[", "-1", "1e99", " ", "\\u0000", "../", "\"pvUid\":\"c\",", "7"];
    let temp = tempfile::tempdir().unwrap();
    let (folder, id) = (Dir::open_trusted(temp.path()).unwrap(), "pvc-a".parse().unwrap());
    fuzz(&[seed], &words, |input| {
        folder.remove_file("record.json").unwrap();
        std::fs::write(temp.path().join("record.json"), input).unwrap();
        crate::pool::space::recorded_size(&folder);
        let record = match Record::read(&folder, &id) {
            Ok(record) => record.unwrap(),
            Err(error) => {
                assert_eq!(error.kind(), io::ErrorKind::InvalidData);
                return false;
            }
        };
        let said = &serde_json::from_slice::<serde_json::Value>(input).ok();
        assert!(said.iter().all(|said| said.get("pvUid") == Some(&serde_json::json!(record.pv_uid))));
        assert_eq!(serde_json::from_value::<Record>(serde_json::json!(record)).unwrap(), record);
        true
    });
}

#[test]
fn a_mount_table_is_refused_or_read_whole() {
    let seed = "20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n21 20 8:16 /a /mnt/a\\040b ro - xfs /dev/sdb rw\n\
                22 21 0:5 / /mnt/a\\040b rw - tmpfs none rw\n";
    let words = [" ", "\n", "-", "\\", "\\777", "\\012", "/", "..", "20", "21", ":", "99999999999999999999"];
    fuzz(&[seed], &words, |input| {
        let Ok(table) = MountTable::parse(input) else { return false };
        assert_eq!(table.points().count(), input.split(|&c| c == b'\n').filter(|line| !line.is_empty()).count());
        for path in table.points().chain([Path::new("/mnt/a b/c")]) {
            assert!(table.covering(path).is_none_or(|mount| mount.location_of(path).is_some()));
        }
        true
    });
}
