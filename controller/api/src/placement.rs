//! The parts of a LocalStorage that steer placement.

use k8s_openapi::api::core::v1;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::names::k8s;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct CapacitySpec {
    /// The part of a filesystem that is never promised. Default: 5, and 20 on the kubelet's filesystem, to stay clear of
    /// eviction.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0, max = 99))]
    pub reserve_percent: Option<u32>,
    /// How much of the rest may be promised. Above 100, volumes can run out of space before they reach their size.
    /// Default: 100.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 100, max = 10_000))]
    pub overcommit_percent: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct AntiAffinitySpec {
    /// Preferred lets members of a group share a domain only when no free one fits. Required makes a claim wait
    /// instead. Disabled ignores groups, but for claims that are annotated as strict.
    pub mode: AntiAffinityMode,
    /// Label keys. The claims of one namespace with equal values for all of them are a group. The label
    /// storage.berth.dev/group, and ArangoDB's labels, make groups without this.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(max = 317), regex(pattern = LABEL_KEY)))]
    #[schemars(extend("x-kubernetes-list-type" = "set"))]
    pub group_by: Vec<String>,
    /// The node label whose values are the domains that a group spreads over.
    #[schemars(length(max = 317), regex(pattern = LABEL_KEY))]
    pub topology_key: String,
}

const LABEL_KEY: &str = r"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$";

impl Default for AntiAffinitySpec {
    fn default() -> Self {
        Self { mode: AntiAffinityMode::Preferred, group_by: Vec::new(), topology_key: k8s::HOSTNAME.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum AntiAffinityMode {
    Preferred,
    Required,
    Disabled,
}

/// A toleration, written as in a pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "has(self.key) && self.key != '' || has(self.operator) && self.operator == 'Exists'",
        "message": "a toleration with no key needs operator: Exists"
    },
    {
        "rule": "!has(self.operator) || self.operator != 'Exists' || !has(self.value) || self.value == ''",
        "message": "a toleration with operator: Exists takes no value"
    },
]))]
pub struct Toleration {
    /// The taint's key. Default: every key.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 317))]
    pub key: Option<String>,
    /// Equal, the default, or Exists.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 6), regex(pattern = "^(Equal|Exists)?$"))]
    pub operator: Option<String>,
    /// The taint's value, for Equal.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub value: Option<String>,
    /// NoSchedule, PreferNoSchedule or NoExecute. Default: every effect.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = "^(NoSchedule|PreferNoSchedule|NoExecute)?$"))]
    pub effect: Option<String>,
    /// Accepted so that a pod's tolerations can be copied. A volume is never evicted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub toleration_seconds: Option<i64>,
}

impl From<&Toleration> for v1::Toleration {
    fn from(toleration: &Toleration) -> Self {
        let Toleration { key, operator, value, effect, toleration_seconds } = toleration.clone();
        Self { key, operator, value, effect, toleration_seconds }
    }
}
