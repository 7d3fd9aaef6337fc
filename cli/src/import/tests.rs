use clap::Parser;
use serde_json::{Value, json};

use super::{documents, plan::Plan};
use crate::options::{Command, Options};

const LOCAL_PATH: &str = include_str!("../../../tests/provisioners/local-path.yaml");
const STATIC: &str = include_str!("../../../tests/provisioners/static.yaml");
const ARANGO: &str = include_str!("../../../tests/provisioners/arango.yaml");

/// The LocalStorages' specs, the notes and the Helm values, or else the error.
fn converted(source: &str, text: &str) -> Result<(Vec<Value>, String, Value), String> {
    let Command::Import(options) = Options::parse_from(["kubectl-berth", "import", source]).command else { panic!() };
    let plan = documents::parse(text).and_then(|objects| Plan::offline(&options, &objects));
    let Plan { conversion, helm_values, .. } = plan.map_err(|error| format!("{error:#}"))?;
    let specs = conversion.storages.iter().map(|storage| json!(storage.spec)).collect();
    Ok((specs, Vec::from_iter(conversion.notes).join("\n"), helm_values))
}

#[test]
fn each_configuration_becomes_storages_values_and_notes() {
    let (specs, notes, values) = converted("local-path", LOCAL_PATH).unwrap();
    assert_eq!(specs[0]["localPath"], json!(["/opt/local-path-provisioner"]));
    assert_eq!(values["agent"]["hostRoots"], json!(["/var/lib/berth/pools", "/mnt", "/opt"]));
    assert!(
        ["setup", "teardown", "helperPod.yaml"].iter().all(|key| notes.contains(&format!("{key} has no equivalent")))
    );

    let (specs, notes, _) = converted("static", STATIC).unwrap();
    assert_eq!(
        (&specs[0]["localPath"], &specs[0]["volumes"]),
        (&json!(["/mnt/static-disks/*"]), &json!({"layout": "Dedicated"}))
    );
    assert_eq!(
        (&specs[1]["devices"], &specs[1]["volumes"]),
        (&json!(["/mnt/static-raw/*"]), &json!({"layout": "Device"}))
    );
    assert!(notes.contains("blockCleanerCommand") && notes.contains("setPVOwnerRef") && !notes.contains("mountDir"));

    let (specs, notes, _) = converted("arango", ARANGO).unwrap();
    assert_eq!(specs[0]["storageClass"]["reclaimPolicy"], "Retain");
    assert!(notes.contains("wipes released volumes even under Retain"));
}

#[test]
fn however_a_file_was_saved_it_gives_the_same() {
    for (source, text) in [("local-path", LOCAL_PATH), ("static", STATIC), ("arango", ARANGO)] {
        let objects = documents::parse(text).unwrap();
        let forms = [
            text.replace('\n', "\r\n"),
            format!("\u{feff}{text}"),
            format!("# mine\n---\n---\nkind: Namespace\n---\n{text}\n---\n# the end\n"),
            format!("{:#}", json!({"kind": "List", "items": objects})).replace("\n  ", "\n\t"),
            objects.iter().map(|object| format!("{object}\r\n")).collect(),
        ];
        for form in forms {
            assert_eq!(converted(source, &form), Ok(converted(source, text).unwrap()), "{form}");
        }
    }
}

#[test]
fn a_file_that_cannot_be_used_names_the_cause() {
    for (source, text, cause) in [
        ("local-path", STATIC, "no ConfigMap has the key config.json"),
        ("local-path", &format!("{LOCAL_PATH}---\n{LOCAL_PATH}"), "several configurations"),
        ("local-path", r#"{"nodePathMap": []}"#, "no StorageClass"),
        ("local-path", &LOCAL_PATH.replace("/opt/", "/opt/../"), "plain and absolute"),
        ("static", &STATIC.replace("hostDir", "hostdir"), "hostDir"),
        ("arango", "a: [", "neither JSON nor YAML"),
        ("arango", "", "no ArangoLocalStorage"),
    ] {
        assert!(converted(source, text).unwrap_err().contains(cause), "{cause}");
    }
}
