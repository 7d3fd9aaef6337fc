//! JSON files that carry the version of their format.

use std::io;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Dir;

const VERSION: u32 = 1;

#[derive(Serialize)]
struct Envelope<'a, T> {
    version: u32,
    #[serde(flatten)]
    content: &'a T,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

fn decode<T: DeserializeOwned>(json: &[u8], newest: u32) -> Result<(u32, T), String> {
    let damaged = |error| format!("is damaged ({error}): restore it from a backup");
    match serde_json::from_slice::<Header>(json).map_err(damaged)?.version {
        known if (VERSION..=newest).contains(&known) => Ok((known, serde_json::from_slice(json).map_err(damaged)?)),
        other => Err(format!("has version {other}, which this agent does not know: upgrade the agent")),
    }
}

/// A file that is damaged or of an unknown version is an error of the kind `InvalidData`.
pub fn read<T: DeserializeOwned>(dir: &Dir, name: &str) -> io::Result<Option<T>> {
    Ok(read_up_to(dir, name, VERSION)?.map(|(_, content)| content))
}

/// Like [`read`], for a file that has several versions. Returns its version too.
pub fn read_up_to<T: DeserializeOwned>(dir: &Dir, name: &str, newest: u32) -> io::Result<Option<(u32, T)>> {
    let invalid = |why| io::Error::new(io::ErrorKind::InvalidData, format!("{name} {why}"));
    dir.read(name)?.map(|json| decode(&json, newest).map_err(invalid)).transpose()
}

pub fn write<T: Serialize>(dir: &Dir, name: &str, content: &T) -> io::Result<()> {
    write_as(dir, name, VERSION, content)
}

pub fn write_as<T: Serialize>(dir: &Dir, name: &str, version: u32, content: &T) -> io::Result<()> {
    let mut json = serde_json::to_vec_pretty(&Envelope { version, content })?;
    json.push(b'\n');
    dir.write(name, &json)
}
