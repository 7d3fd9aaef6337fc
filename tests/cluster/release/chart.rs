//! What the Helm values do: how the manifests differ when every value is set.

use std::{collections::BTreeSet, fs, io::Write};

use serde_json::Value;
use support::{
    cluster::{api::text, nodes::harness},
    golden::{releases, repository},
    process::run,
};

/// A longer text is a document of its own, which may change.
const LONGEST: usize = 80;

/// One line for each leaf. A list's entries are known by their names, and not by their places.
fn flatten(at: &str, value: &Value) -> Vec<String> {
    match value {
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, field)| flatten(&format!("{at}.{key}"), field)).collect()
        }
        Value::Array(entries) => {
            let of_entry = |entry: &Value| flatten(&format!("{at}[{}]", entry["name"].as_str().unwrap_or("")), entry);
            entries.iter().flat_map(of_entry).collect()
        }
        Value::String(text) if text.len() > LONGEST => vec![format!("{at} is set")],
        leaf => vec![format!("{at} = {leaf}")],
    }
}

fn render(values: &str) -> BTreeSet<String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(values.as_bytes()).unwrap();
    let mut helm = harness(&["run", "helm", "template", "berth", "-n", "berth-system", "--values"]);
    let manifests = run(helm.arg(file.path()).arg(repository().join("manifests/chart")));
    let of_object = |object: &Value| {
        let name = format!("{}/{}", text(&object["kind"]), text(&object["metadata"]["name"]));
        let part = match object["kind"].as_str() {
            Some("Role" | "ClusterRole" | "RoleBinding" | "ClusterRoleBinding") => return Vec::new(),
            // The alerts' queries are tested on a real Prometheus.
            Some("PrometheusRule") => "metadata",
            _ => "spec",
        };
        let mut lines = flatten(&format!("{name} {part}"), &object[part]);
        lines.extend(flatten(&format!("{name} metadata"), &object["metadata"]));
        lines.retain(|line| !line.contains("app.kubernetes.io/version") && !line.ends_with(" = null"));
        lines
    };
    serde_saphyr::from_multiple::<Value>(&manifests).unwrap().iter().flat_map(of_object).collect()
}

#[test]
fn helm_values_have_the_effects_that_they_had() {
    for release in releases() {
        let every_value = || fs::read_to_string(repository().join("tests/golden/every-value.yaml")).unwrap();
        let now = render(&release.file("chart/every-value.yaml", every_value));
        let effects = || Vec::from_iter(now.difference(&render("{}")).cloned()).join("\n");
        let old = release.file("chart/effects.txt", effects);
        let gone = old.lines().filter(|line| !now.contains(*line)).map(|line| format!("no longer so: {line}"));
        release.assert_unbroken("chart/effects.txt", &Vec::from_iter(gone));
    }
}
