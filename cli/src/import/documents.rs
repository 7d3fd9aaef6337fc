//! Reading objects from JSON or YAML, however the file was saved.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const MAX_FILE_BYTES: u64 = 4 << 20;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// The objects in a file.
pub fn read(path: &Path) -> anyhow::Result<Vec<Value>> {
    read_text(path).and_then(|text| parse(&text)).with_context(|| format!("cannot read {}", path.display()))
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than 4 MiB: give only the provisioner's objects");
    match String::from_utf8(bytes) {
        // UTF-16 can be valid UTF-8 that is full of zeroes.
        Ok(text) if !text.contains('\0') => Ok(text),
        _ => bail!("it is not UTF-8 text: save it as that"),
    }
}

/// The objects in any number of JSON or YAML documents. A list is replaced by its items.
pub fn parse(text: &str) -> anyhow::Result<Vec<Value>> {
    let text = text.trim_start_matches(BYTE_ORDER_MARK);
    let as_json: Result<Vec<Value>, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
    let documents = as_json.or_else(|_| serde_saphyr::from_multiple(text)).map_err(|error| {
        anyhow!("it is neither JSON nor YAML: {}", error.to_string().lines().next().unwrap_or_default())
    })?;
    let mut objects = Vec::new();
    for document in documents {
        match document.get("items").unwrap_or(&document) {
            Value::Array(items) => objects.extend(items.iter().cloned()),
            _ => objects.push(document),
        }
    }
    objects.retain(|object| !object.is_null());
    Ok(objects)
}

/// Decodes a value, or the document in it if it is text, as a ConfigMap's values are. `what` names it in an error.
pub fn decode<T: DeserializeOwned>(what: &str, value: &Value) -> anyhow::Result<T> {
    let decode = || {
        let document = match value {
            Value::String(text) => parse(text)?.into_iter().next().context("it is empty")?,
            value => value.clone(),
        };
        anyhow::Ok(serde_json::from_value(document)?)
    };
    decode().with_context(|| format!("cannot read {what}"))
}

pub fn of_kind<'a>(objects: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| object.get("kind").and_then(Value::as_str) == Some(kind))
}

/// The `data` of the only ConfigMap that has one of these keys. A document that has no `data` counts as its own data.
pub fn find_settings<'a>(objects: &'a [Value], keys: &[&str]) -> anyhow::Result<&'a Map<String, Value>> {
    let mut found = Vec::new();
    for object in objects {
        if let Some(data) = object.get("data").unwrap_or(object).as_object()
            && keys.iter().any(|key| data.contains_key(*key))
        {
            found.push((object, data));
        }
    }
    match found.as_slice() {
        [(_, data)] => Ok(data),
        [] => {
            let key = keys.first().copied().unwrap_or_default();
            bail!("no ConfigMap has the key {key}: give the provisioner's, by --config-map or --from")
        }
        several => {
            let names: Vec<_> = several.iter().map(|(object, _)| namespaced_name(object)).collect();
            bail!("there are several configurations ({}): give one, by --config-map or --from", names.join(", "))
        }
    }
}

fn namespaced_name(object: &Value) -> String {
    let field = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or("-");
    format!("{}/{}", field("/metadata/namespace"), field("/metadata/name"))
}
