//! Validation metrics under verl's names, from each prompt's scored responses.
//!
//! As in verl, `best@k`, `worst@k` and `maj@k` are bootstrapped: over draws of k responses with replacement, `/mean` is
//! the mean of the best, the worst, or the one whose answer most of the k share. `pass@k` is the unbiased
//! estimate (Chen et al. 2021, arXiv:2107.03374) of the chance that one of k fresh responses is right.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rand::Rng;
use rlhf_data::{Draws, Episode, UNKNOWN, data_source, file_labels};
use rlhf_model::stream;
use rlhf_track::statistics::{deviation, mean};
use rlhf_track::{Metrics, UNNAMED_FILES};

use crate::dataset::Dataset;

const BOOTSTRAP: usize = 1000;
const ACCURACY: &str = "acc";
const SCORE: &str = "reward";

pub struct ValidationScores {
    /// Responses to each prompt.
    n: usize,
    /// `[BOOTSTRAP × n]` random numbers, which pick among a prompt's responses.
    picks: Vec<u32>,
    sources: BTreeMap<String, Columns>,
    /// What each file's rows are called if they have no data source.
    labels: HashMap<String, String>,
    /// Those of them that were needed.
    unnamed: BTreeSet<String>,
}

/// A data source's responses, each prompt's in a row.
#[derive(Default)]
struct Columns {
    /// The first of its prompt's responses that gave the same answer.
    answers: Vec<usize>,
    has_failed: Vec<bool>,
    /// Each ends at the last response that has it.
    variables: BTreeMap<String, Vec<Option<f64>>>,
}

impl Columns {
    fn add(&mut self, group: &[Episode]) {
        for episode in group {
            for (name, value) in episode.score.measures().filter(|_| !episode.score.has_failed) {
                let values = self.variables.entry(name.into()).or_default();
                values.resize(self.answers.len(), None);
                values.push(Some(value));
            }
            self.answers.push(group.iter().position(|other| answer(other) == answer(episode)).unwrap_or(0));
            self.has_failed.push(episode.score.has_failed);
        }
    }

    /// `acc`, unless no response has one and some have a score.
    fn core(&self) -> &'static str {
        if self.variables.contains_key(ACCURACY) || self.variables.is_empty() { ACCURACY } else { SCORE }
    }

    /// A variable's value for each response. The score stands in for a missing `acc`, so that the core covers them all.
    /// A response whose reward failed gets the lowest value of any, or 0 if that is lower.
    fn values(&self, name: &str) -> Vec<Option<f64>> {
        let given = |name: &str, at: usize| *self.variables.get(name)?.get(at)?;
        let value = |at| given(name, at).or_else(|| given(SCORE, at).filter(|_| name == ACCURACY));
        let lowest = (0..self.answers.len()).filter_map(value).fold(0.0, f64::min);
        self.has_failed.iter().enumerate().map(|(at, &failed)| if failed { Some(lowest) } else { value(at) }).collect()
    }
}

impl ValidationScores {
    pub fn new(n: usize, data: &Dataset) -> Self {
        let labels = file_labels(&Vec::from_iter(data.sources().iter().map(|file| &*file.name)));
        let mut rng = stream(Draws::Bootstrap.key(0, 0, 0, 0));
        Self {
            n,
            picks: (0..BOOTSTRAP * n).map(|_| rng.random()).collect(),
            sources: BTreeMap::new(),
            labels,
            unnamed: BTreeSet::new(),
        }
    }

    /// Takes all the responses to one prompt.
    pub fn add(&mut self, group: &[Episode]) {
        let row = &group[0].example.row;
        let label = self.labels.get(&row.origin.source.name).filter(|it| data_source(row) == UNKNOWN && *it != UNKNOWN);
        self.unnamed.extend(label.cloned());
        for source in label.map(String::as_str).into_iter().chain([data_source(row)]) {
            self.sources.entry(source.into()).or_default().add(group);
        }
    }

    /// `answers` has the same number for the responses that gave one answer.
    fn statistics(&self, values: &[f64], answers: &[usize], can_pass: bool) -> Metrics {
        let mut statistics = Metrics::default();
        let n = self.n;
        statistics.set(format!("mean@{n}"), mean(values));
        if n == 1 {
            return statistics;
        }
        statistics.set(format!("std@{n}"), deviation(values));
        let sizes = || (0..).map(|power| 1 << power).take_while(|&k| k < n).chain([n]);
        sizes().filter(|_| can_pass).for_each(|k| statistics.set(format!("pass@{k}"), pass_at(k, values)));
        for k in sizes().skip(1) {
            let mut outcomes = [const { Vec::new() }; 3];
            let mut votes = vec![0; n];
            for picks in self.picks.chunks(n) {
                let drawn = || picks[..k].iter().map(|&pick| pick as usize % values.len());
                votes.fill(0);
                drawn().for_each(|at| votes[answers[at]] += 1);
                // A tie goes to the answer that was drawn first.
                let winner = drawn().rev().max_by_key(|&at| votes[answers[at]]).unwrap_or(0);
                outcomes[0].push(drawn().map(|at| values[at]).fold(f64::NEG_INFINITY, f64::max));
                outcomes[1].push(drawn().map(|at| values[at]).fold(f64::INFINITY, f64::min));
                outcomes[2].push(values[winner]);
            }
            for (name, outcomes) in ["best", "worst", "maj"].into_iter().zip(outcomes) {
                statistics.set(format!("{name}@{k}/mean"), mean(&outcomes));
                statistics.set(format!("{name}@{k}/std"), deviation(&outcomes));
            }
        }
        statistics
    }

    /// Means over prompts. The core is at the full count of responses.
    pub fn metrics(&self) -> Metrics {
        let mut metrics = Metrics::default();
        let main = ["mean", "best", "maj", "pass"].map(|name| format!("{name}@{}", self.n));
        for (source, columns) in &self.sources {
            let variables = columns.variables.keys().map(String::as_str).chain([SCORE, columns.core()]);
            for variable in BTreeSet::from_iter(variables) {
                let mut count = 0.0;
                let mut sums = Metrics::default();
                let all = columns.values(variable);
                let can_pass = variable == ACCURACY || all.iter().flatten().all(|value| [0.0, 1.0].contains(value));
                for (values, answers) in all.chunks(self.n).zip(columns.answers.chunks(self.n)) {
                    let known = values.iter().zip(answers).filter_map(|(value, &answer)| Some(((*value)?, answer)));
                    let (values, answers): (Vec<f64>, Vec<usize>) = known.unzip();
                    if !values.is_empty() {
                        count += 1.0;
                        self.statistics(&values, &answers, can_pass)
                            .iter()
                            .for_each(|(name, value)| sums.add(name, value));
                    }
                }
                for (statistic, sum) in sums.iter() {
                    let is_main = main.iter().any(|main| statistic.split('/').next() == Some(main));
                    let section = if variable == columns.core() && is_main { "val-core" } else { "val-aux" };
                    metrics.set(format!("{section}/{source}/{variable}/{statistic}"), sum / count);
                }
            }
        }
        if !self.unnamed.is_empty() {
            metrics.set(UNNAMED_FILES, self.unnamed.len() as f64);
        }
        metrics
    }
}

/// One less the chance that k of these, drawn without replacement, are all below 1.
fn pass_at(k: usize, values: &[f64]) -> f64 {
    let count = values.len();
    let wrong = values.iter().filter(|&&value| value < 1.0).count();
    1.0 - (0..k.min(count)).map(|drawn| wrong.saturating_sub(drawn) as f64 / (count - drawn) as f64).product::<f64>()
}

/// What the reward took for its answer, or else all that it said. Failures vote together, so that none helps a right
/// answer to a majority.
fn answer(episode: &Episode) -> Option<&str> {
    (!episode.score.has_failed).then(|| episode.score.answer.as_deref().unwrap_or(episode.text.trim()))
}
