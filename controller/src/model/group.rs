use std::fmt;

use berth_shared::ids::short_hash;

use crate::api::names::{self, arango};

/// Claims whose volumes should be apart. It is a hash of their namespace and the labels that they share.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Group(String);

impl Group {
    /// The first set of keys that the labels have whole decides.
    pub fn of(namespace: &str, labels: &[(String, String)], group_by: &[String]) -> Option<Self> {
        let mut group_by: Vec<_> = group_by.iter().map(String::as_str).collect();
        group_by.sort_unstable();
        let value_of = |wanted: &str| labels.iter().find(|(key, _)| key == wanted).map(|(_, value)| value.as_str());
        [&[names::GROUP][..], &group_by, &arango::GROUP_LABELS].into_iter().filter(|keys| !keys.is_empty()).find_map(
            |keys| {
                let pairs: Option<Vec<_>> = keys.iter().map(|&key| Some([key, value_of(key)?])).collect();
                Some(Self(short_hash([namespace].into_iter().chain(pairs?.into_iter().flatten()))))
            },
        )
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group(namespace: &str, labels: &[(&str, &str)]) -> Option<Group> {
        let labels: Vec<_> = labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        Group::of(namespace, &labels, &["app".into(), "shard".into()])
    }

    #[test]
    fn a_group_is_one_namespace_and_equal_values_of_a_whole_set_of_labels() {
        let shard =
            |namespace, app, shard| group(namespace, &[("app", app), ("shard", shard), ("pod", namespace)]).unwrap();
        assert_eq!(Some(shard("db", "a", "1")), group("db", &[("app", "a"), ("shard", "1")]));
        assert_ne!(shard("db", "a", "1"), shard("other", "a", "1"));
        assert_ne!(shard("db", "a", "11"), shard("db", "a1", "1"));
        assert_eq!(group("db", &[("app", "a")]), None);
    }

    #[test]
    fn the_group_label_wins_and_arangodbs_labels_need_no_setting() {
        assert_eq!(
            group("db", &[(names::GROUP, "g"), ("app", "a"), ("shard", "1")]),
            group("db", &[(names::GROUP, "g")])
        );
        let role = |role| group("db", &[("arango_deployment", "graph"), ("role", role)]).unwrap();
        assert_ne!(role("dbserver"), role("agent"));
    }
}
