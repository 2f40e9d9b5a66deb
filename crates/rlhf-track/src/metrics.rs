//! Named numbers.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::statistics::{largest, mean, smallest};

/// Rows with no data source count under their files' names, and once more all together as `unknown`. This says so,
/// with the number of those files.
pub const UNNAMED_FILES: &str = "val-aux/unknown/files";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Map<String, Value>")]
pub struct Metrics(BTreeMap<String, f64>);

impl From<Map<String, Value>> for Metrics {
    fn from(json: Map<String, Value>) -> Self {
        Self(json.into_iter().map(|(name, value)| (name, value.as_f64().unwrap_or(f64::NAN))).collect())
    }
}

impl Metrics {
    pub fn set(&mut self, name: impl Into<String>, value: f64) {
        self.0.insert(name.into(), value);
    }

    /// Adds to a metric, which starts at zero.
    pub fn add(&mut self, name: impl Into<String>, value: f64) {
        *self.0.entry(name.into()).or_default() += value;
    }

    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name).copied()
    }

    pub fn remove(&mut self, name: &str) -> Option<f64> {
        self.0.remove(name)
    }

    /// Sets `name/mean`, `name/max` and `name/min`, unless there are no values.
    pub fn summarise(&mut self, name: &str, values: impl IntoIterator<Item: Borrow<f64>> + Clone) {
        if values.clone().into_iter().next().is_some() {
            self.set(format!("{name}/mean"), mean(values.clone()));
            self.set(format!("{name}/max"), largest(values.clone()));
            self.set(format!("{name}/min"), smallest(values));
        }
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Each metric's mean over those of `all` that have it.
    pub fn mean(all: &[Self]) -> Self {
        let mut sums = Self::default();
        let mut counts = Self::default();
        for (name, value) in all.iter().flat_map(Self::iter) {
            sums.add(name, value);
            counts.add(name, 1.0);
        }
        sums.0.values_mut().zip(counts.0.values()).for_each(|(sum, count)| *sum /= count);
        sums
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }

    /// Each data source's main validation metric.
    pub fn core_scores(&self) -> impl Iterator<Item = (&str, f64)> {
        let is_repeat = |name: &str| name.starts_with("val-core/unknown/") && self.get(UNNAMED_FILES).is_some();
        self.iter().filter(move |(name, _)| is_core_score(name) && !is_repeat(name))
    }

    /// The mean of those, if there was a validation.
    pub fn core_score(&self) -> Option<f64> {
        let scores: Vec<f64> = self.core_scores().map(|(_, score)| score).collect();
        (!scores.is_empty()).then(|| scores.iter().sum::<f64>() / scores.len() as f64)
    }

    /// A value that is not finite becomes `null`, since JSON has no other word for it.
    pub fn to_json(&self) -> Map<String, Value> {
        self.iter().map(|(name, value)| (name.to_owned(), value.into())).collect()
    }
}

pub(crate) fn is_core_score(name: &str) -> bool {
    name.starts_with("val-core/") && name.rsplit('/').next().is_some_and(|end| end.starts_with("mean@"))
}
