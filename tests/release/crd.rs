//! The CustomResourceDefinitions.

use serde_json::Value;
use support::golden::{regressions, releases};

use crate::{output, schema};

fn breaks(mut old: Value, all: &[Value]) -> Vec<String> {
    let kind = old["spec"]["names"]["kind"].as_str().unwrap().to_owned();
    let Some(new) = all.iter().find(|new| new["metadata"]["name"] == old["metadata"]["name"]) else {
        return vec![format!("{kind} is gone")];
    };
    let mut breaks = Vec::new();
    for version in old["spec"]["versions"].as_array_mut().unwrap() {
        // Another version may become the stored one.
        let [was, _] = ["schema", "storage"].map(|field| version[field].take());
        let same = new["spec"]["versions"].as_array().unwrap().iter().find(|new| new["name"] == version["name"]);
        let is = same.map_or(&Value::Null, |same| &same["schema"]);
        breaks.extend(schema::breaks(&kind, &was["openAPIV3Schema"], &is["openAPIV3Schema"]));
    }
    [breaks, regressions(&kind, &old, new)].concat()
}

#[test]
fn the_crds_keep_their_fields_defaults_and_columns_and_take_what_they_took() {
    let (printed, parse) = (output("berth-crd", &[]), |yaml: &str| serde_saphyr::from_multiple::<Value>(yaml).unwrap());
    for release in releases() {
        let (old, new) = (parse(&release.file("crd.yaml", || printed.clone())), parse(&printed));
        assert!(!old.is_empty());
        release.assert_unbroken("crd.yaml", &Vec::from_iter(old.into_iter().flat_map(|old| breaks(old, &new))));
    }
}
