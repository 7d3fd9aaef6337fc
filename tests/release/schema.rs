//! Whether a JSON schema still takes all that an older one took, with the same defaults.

use std::{collections::BTreeSet, fs};

use serde_json::{Value, json};
use support::golden::{regressions, repository};

pub fn breaks(at: &str, old: &Value, new: &Value) -> Vec<String> {
    let keywords = [old, new].into_iter().filter_map(Value::as_object).flat_map(|schema| schema.keys());
    BTreeSet::from_iter(keywords).into_iter().flat_map(|keyword| of_keyword(at, keyword, old, new)).collect()
}

fn of_keyword(at: &str, keyword: &str, old: &Value, new: &Value) -> Vec<String> {
    let (was, is) = (&old[keyword], &new[keyword]);
    let is_kept = match keyword {
        _ if was == is => true,
        "description" | "title" => true,
        "properties" => {
            let of_field = |(name, field): (&String, &Value)| match is.get(name) {
                Some(now) => breaks(&format!("{at}.{name}"), field, now),
                None => vec![format!("{at}.{name} is gone")],
            };
            return was.as_object().into_iter().flatten().flat_map(of_field).collect();
        }
        "items" | "additionalProperties" if was.is_object() && is.is_object() => {
            return breaks(&format!("{at}[]"), was, is);
        }
        "x-kubernetes-validations" => {
            let rules = |list| Vec::from_iter(entries(list).into_iter().map(|entry| entry["rule"].as_str().unwrap()));
            let added = rules(is).into_iter().filter(|rule| !rules(was).contains(rule));
            let doubtful = added.filter(|rule| !is_for_a_new_field(rule, old) && !is_reviewed(at, rule));
            return doubtful.map(|rule| format!("a new rule may refuse what was valid: {at}: {rule}")).collect();
        }
        "additionalProperties" => was == false,
        "default" => !was.is_null() && regressions(at, was, is).is_empty() && (!was.is_array() || was == is),
        "pattern" => is.as_str().is_none_or(|pattern| is_reviewed(at, pattern)),
        "enum" => is.is_null() || !was.is_null() && includes(is, was),
        "type" => !was.is_null() && includes(is, was),
        "required" => includes(was, is),
        "nullable" => is == true,
        _ if keyword.starts_with("min") => is.is_null() || !was.is_null() && is.as_f64() <= was.as_f64(),
        _ if keyword.starts_with("max") => is.is_null() || !was.is_null() && is.as_f64() >= was.as_f64(),
        _ => false,
    };
    Vec::from_iter((!is_kept).then(|| format!("{at}: {keyword} was {was}, and is {is}")))
}

/// A list's entries. Any other value stands for a list of one, and null for an empty one.
fn entries(value: &Value) -> Vec<&Value> {
    match value {
        Value::Array(list) => list.iter().collect(),
        Value::Null => Vec::new(),
        one => vec![one],
    }
}

fn includes(all: &Value, some: &Value) -> bool {
    entries(some).iter().all(|entry| entries(all).contains(entry))
}

/// Whether it begins with `!has(self.<field>) ||`, so that it holds for every object which lacks a new field.
fn is_for_a_new_field(rule: &str, old: &Value) -> bool {
    let path = rule.strip_prefix("!has(self.").and_then(|rest| rest.split_once(')'));
    let path = path.filter(|(_, rest)| rest.starts_with(" || "));
    path.is_some_and(|(path, _)| path.split('.').fold(old, |schema, field| &schema["properties"][field]).is_null())
}

/// No program can tell whether one rule or pattern takes all that another does.
fn is_reviewed(at: &str, rule: &str) -> bool {
    let reviewed = fs::read_to_string(repository().join("tests/golden/reviewed-rules.txt")).unwrap();
    reviewed.lines().any(|line| line == format!("{at}: {rule}"))
}

#[test]
fn a_schema_may_be_loosened_and_not_tightened() {
    let rule = |rule: &str| json!({"x-kubernetes-validations": [{"rule": rule}]});
    for (tight, loose) in [
        (json!({"properties": {}}), json!({"properties": {"a": {}}})),
        (json!({"enum": ["a"]}), json!({"enum": ["a", "b"]})),
        (json!({"enum": ["a"]}), json!({})),
        (json!({"type": "string"}), json!({"type": ["string", "number"]})),
        (json!({"items": {"maxLength": 1}}), json!({"items": {"maxLength": 2}})),
        (json!({"minimum": 2}), json!({"minimum": 1})),
        (json!({"minimum": 2}), json!({})),
        (json!({"required": ["a"]}), json!({})),
        (json!({"pattern": "^a"}), json!({})),
        (json!({}), json!({"nullable": true})),
        (json!({"additionalProperties": false}), json!({})),
        (json!({"default": {"a": 1}}), json!({"default": {"a": 1, "b": 2}})),
        (rule("self.a > 1"), json!({})),
    ] {
        assert_eq!(breaks("", &tight, &loose), [""; 0]);
        assert_eq!(breaks("", &loose, &tight).len(), 1, "{tight}");
    }
    let old = json!({"properties": {"a": {}}});
    assert_eq!(of_keyword("", "x-kubernetes-validations", &old, &rule("!has(self.b) || self.a > 1")), [""; 0]);
    assert_eq!(of_keyword("", "x-kubernetes-validations", &old, &rule("!has(self.a) || self.a > 1")).len(), 1);
}
