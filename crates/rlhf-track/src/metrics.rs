//! Named numbers, and the file that they are logged to.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default)]
pub struct Metrics(BTreeMap<String, f64>);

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
    pub fn summarise(&mut self, name: &str, values: &[f64]) {
        if !values.is_empty() {
            self.set(format!("{name}/mean"), values.iter().sum::<f64>() / values.len() as f64);
            self.set(format!("{name}/max"), values.iter().copied().fold(f64::NEG_INFINITY, f64::max));
            self.set(format!("{name}/min"), values.iter().copied().fold(f64::INFINITY, f64::min));
        }
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Each metric's mean over those of `all` that have it.
    pub fn mean(all: &[Self]) -> Self {
        let (mut sums, mut counts) = (Self::default(), Self::default());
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

    /// A value that is not finite becomes `null`, since JSON has no other word for it.
    pub fn to_json(&self) -> Map<String, Value> {
        self.iter().map(|(name, value)| (name.to_owned(), value.into())).collect()
    }
}

/// One flat JSON object a step.
pub struct MetricsFile {
    file: File,
    path: PathBuf,
}

impl MetricsFile {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { file, path: path.into() })
    }

    pub fn log(&mut self, step: usize, metrics: &Metrics) -> Result<()> {
        let record: Map<String, Value> =
            [("step".to_owned(), step.into())].into_iter().chain(metrics.to_json()).collect();
        // One write, so that a reader never meets half a line.
        let line = format!("{}\n", Value::Object(record));
        self.file.write_all(line.as_bytes()).with_context(|| format!("cannot write {}", self.path.display()))
    }
}
