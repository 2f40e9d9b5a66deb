//! A set of named scalar metrics, such as those of one training step.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::statistics::{largest, mean, smallest};

/// Older releases logged this metric when they had reported the rows without a data source twice: under their files'
/// names, and pooled as the source `unknown`.
const POOLED_UNKNOWN_MARKER: &str = "val-aux/unknown/files";

/// Metric values by name, in alphabetical order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Map<String, Value>")]
pub struct Metrics(BTreeMap<String, f64>);

impl From<Map<String, Value>> for Metrics {
    /// Reads stored metrics. `null` becomes NaN. The pooled `unknown` duplicates of older releases are dropped, so that
    /// they do not count twice in the core score of a report or a resumed run.
    fn from(mut json: Map<String, Value>) -> Self {
        if json.contains_key(POOLED_UNKNOWN_MARKER) {
            json.retain(|name, _| !name.starts_with("val-core/unknown/") && !name.starts_with("val-aux/unknown/"));
        }
        Self(json.into_iter().map(|(name, value)| (name, value.as_f64().unwrap_or(f64::NAN))).collect())
    }
}

impl Metrics {
    pub fn set(&mut self, name: impl Into<String>, value: f64) {
        self.0.insert(name.into(), value);
    }

    /// Adds `value` to a metric. A metric that is not set yet starts at zero.
    pub fn add(&mut self, name: impl Into<String>, value: f64) {
        *self.0.entry(name.into()).or_default() += value;
    }

    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name).copied()
    }

    pub fn remove(&mut self, name: &str) -> Option<f64> {
        self.0.remove(name)
    }

    /// Sets `name/mean`, `name/max` and `name/min`. Does nothing if there are no values.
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

    /// Averages each metric over the elements of `all` that have it.
    pub fn mean(all: &[Self]) -> Self {
        let mut sums = Self::default();
        let mut counts = Self::default();
        for (name, value) in all.iter().flat_map(Self::iter) {
            sums.add(name, value);
            counts.add(name, 1.0);
        }
        for (sum, count) in sums.0.values_mut().zip(counts.0.values()) {
            *sum /= count;
        }
        sums
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }

    /// Returns the main validation metric of each data source.
    pub fn core_scores(&self) -> impl Iterator<Item = (&str, f64)> {
        self.iter().filter(|(name, _)| is_core_score(name))
    }

    /// Returns the mean of the core scores, or `None` if these metrics hold no validation.
    pub fn core_score(&self) -> Option<f64> {
        let scores: Vec<f64> = self.core_scores().map(|(_, score)| score).collect();
        (!scores.is_empty()).then(|| scores.iter().sum::<f64>() / scores.len() as f64)
    }

    /// Converts the metrics to JSON. NaN and infinities become `null`, because JSON cannot represent them.
    pub fn to_json(&self) -> Map<String, Value> {
        self.iter().map(|(name, value)| (name.to_owned(), value.into())).collect()
    }
}

/// Returns whether `name` has the form `val-core/.../mean@N`.
pub(crate) fn is_core_score(name: &str) -> bool {
    name.starts_with("val-core/") && name.rsplit('/').next().is_some_and(|end| end.starts_with("mean@"))
}
