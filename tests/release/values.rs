//! The chart's values. What each one does is checked by the cluster suite, which has Helm.

use std::fs;

use serde_json::Value;
use support::golden::{Release, releases, repository};

use crate::schema;

/// A file of the chart, as it was and as it is.
fn then_and_now(release: &Release, name: &str) -> [Value; 2] {
    let now = fs::read_to_string(repository().join("manifests/chart").join(name)).unwrap();
    [release.file(&format!("chart/{name}"), || now.clone()), now].map(|text| serde_saphyr::from_str(&text).unwrap())
}

/// Unlike in an answer, a longer list is another default.
fn changed_defaults(at: &str, old: &Value, new: &Value) -> Vec<String> {
    match old.as_object().filter(|fields| !fields.is_empty()) {
        Some(old) => {
            old.iter().flat_map(|(key, old)| changed_defaults(&format!("{at}.{key}"), old, &new[key])).collect()
        }
        None => Vec::from_iter((old != new).then(|| format!("{at} was {old}, and is {new}"))),
    }
}

#[test]
fn helm_values_keep_their_defaults() {
    for release in releases() {
        let [old, new] = then_and_now(&release, "values.yaml");
        release.assert_unbroken("chart/values.yaml", &changed_defaults("values", &old, &new));
    }
}

#[test]
fn the_chart_takes_the_values_that_it_took() {
    for release in releases() {
        let [old, new] = then_and_now(&release, "values.schema.json");
        release.assert_unbroken("chart/values.schema.json", &schema::breaks("values", &old, &new));
    }
}
