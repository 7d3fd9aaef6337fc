//! Reading configuration as people save it.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

const MAX_BYTES: u64 = 4 << 20;

pub fn read(path: &Path) -> anyhow::Result<Vec<Value>> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than 4 MiB: give only the provisioner's objects");
        parse(
            str::from_utf8(&bytes)
                .ok()
                .filter(|text| !text.contains('\0'))
                .context("it is not UTF-8 text: save it as that")?,
        )
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// The objects in JSON, or in any number of YAML documents, with lists opened.
pub fn parse(text: &str) -> anyhow::Result<Vec<Value>> {
    let text = text.trim_start_matches('\u{feff}');
    let json = serde_json::Deserializer::from_str(text).into_iter().collect::<Result<Vec<Value>, _>>();
    let documents = json.or_else(|_| serde_saphyr::from_multiple(text)).map_err(|error| {
        anyhow::anyhow!("it is neither JSON nor YAML: {}", error.to_string().lines().next().unwrap_or_default())
    })?;
    let open = |document: Value| match document.get("items").unwrap_or(&document) {
        Value::Array(items) => items.clone(),
        _ => vec![document],
    };
    Ok(documents.into_iter().flat_map(open).filter(|object| !object.is_null()).collect())
}

/// A document that a ConfigMap holds as text, or that stands by itself.
pub fn embedded<T: DeserializeOwned>(key: &str, value: &Value) -> anyhow::Result<T> {
    let read = || {
        let value = match value {
            Value::String(text) => parse(text)?.into_iter().next().context("it is empty")?,
            value => value.clone(),
        };
        anyhow::Ok(serde_json::from_value(value)?)
    };
    read().with_context(|| format!("cannot read {key}"))
}

pub fn of_kind<'a>(objects: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| object.get("kind").and_then(Value::as_str) == Some(kind))
}

/// The one ConfigMap's data, or bare document, that has one of these keys.
pub fn settings<'a>(objects: &'a [Value], keys: &[&str]) -> anyhow::Result<&'a serde_json::Map<String, Value>> {
    let data = |object: &'a Value| object.get("data").unwrap_or(object).as_object();
    let is_meant = |object: &&'a Value| data(object).is_some_and(|data| keys.iter().any(|key| data.contains_key(*key)));
    let found: Vec<_> = objects.iter().filter(is_meant).collect();
    let name = |object: &&Value| {
        ["/metadata/namespace", "/metadata/name"]
            .map(|at| object.pointer(at).and_then(Value::as_str).unwrap_or("-"))
            .join("/")
    };
    ensure!(
        found.len() < 2,
        "there are several configurations ({}): give one, by --config-map or --from",
        found.iter().map(name).collect::<Vec<_>>().join(", ")
    );
    let wanted = keys.first().copied().unwrap_or_default();
    found.first().and_then(|object| data(object)).with_context(|| {
        format!("no ConfigMap has the key {wanted}: give the provisioner's, by --config-map or --from")
    })
}
