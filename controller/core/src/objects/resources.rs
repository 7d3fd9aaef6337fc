//! The compute resources that pods request and nodes have.

use std::collections::BTreeMap;

use berth_shared::quantity;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

/// Amounts of compute resources by name: CPU in thousandths, the rest in units.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resources(Vec<(Box<str>, u64)>);

impl Resources {
    pub fn parse(list: Option<&BTreeMap<String, Quantity>>) -> Self {
        let amount =
            |name: &str, text: &str| quantity::parse(text, if name == "cpu" { 3 } else { 0 }).unwrap_or(u64::MAX);
        Self(
            list.into_iter()
                .flatten()
                .map(|(name, quantity)| (name.as_str().into(), amount(name, &quantity.0)))
                .collect(),
        )
    }

    pub fn one_pod() -> Self {
        Self(vec![("pods".into(), 1)])
    }

    pub fn get(&self, name: &str) -> u64 {
        self.iter().find(|(known, _)| *known == name).map_or(0, |(_, amount)| amount)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, amount)| (&**name, *amount))
    }

    /// Sums wrap, so that [`Self::subtract`] undoes this exactly.
    pub fn add(&mut self, other: &Self) {
        self.merge(other, u64::wrapping_add);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.merge(other, u64::wrapping_sub);
    }

    pub fn raise_to(&mut self, other: &Self) {
        self.merge(other, u64::max);
    }

    fn merge(&mut self, other: &Self, combine: fn(u64, u64) -> u64) {
        for (name, amount) in other.iter() {
            match self.0.iter_mut().find(|(known, _)| **known == *name) {
                Some((_, own)) => *own = combine(*own, amount),
                None => self.0.push((name.into(), combine(0, amount))),
            }
        }
    }
}
