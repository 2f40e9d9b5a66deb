//! Computes validation metrics, under verl's names, from each prompt's scored responses.
//!
//! As in verl, `best@k`, `worst@k` and `maj@k` are bootstrapped. Each bootstrap sample is k responses picked with
//! replacement, and `/mean` is the mean value of the best of them, the worst, or the one with the majority answer.
//! `pass@k` is the unbiased estimate (Chen et al. 2021, arXiv:2107.03374) of the probability that at least one of k new
//! responses is correct.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rand::Rng;
use rlhf_data::{Episode, RandomStream, UNKNOWN_DATA_SOURCE, data_source, file_labels};
use rlhf_model::stream;
use rlhf_track::Metrics;
use rlhf_track::statistics::{mean, std_dev};

use crate::dataset::Dataset;

const BOOTSTRAP_SAMPLES: usize = 1000;
const ACCURACY: &str = "acc";
const REWARD: &str = "reward";

pub struct ValidationScores {
    /// The number of responses to each prompt.
    n: usize,
    /// `[BOOTSTRAP_SAMPLES, n]` random numbers, each of which picks one of a prompt's responses.
    bootstrap_picks: Vec<u32>,
    sources: BTreeMap<String, SourceScores>,
    /// For each file, the name under which its rows are reported if they have no `data_source`.
    file_labels: HashMap<String, String>,
}

/// The scores of one data source. Each vector has an entry for each response, and a prompt's responses are adjacent.
#[derive(Default)]
struct SourceScores {
    /// The index, within its group, of the first response that gave the same answer.
    answer_ids: Vec<usize>,
    has_failed: Vec<bool>,
    /// The values of the reward and of each of its details. A vector ends at the last response that has a value.
    variables: BTreeMap<String, Vec<Option<f64>>>,
}

impl SourceScores {
    fn add(&mut self, group: &[Episode]) {
        for episode in group {
            if !episode.score.has_failed {
                for (name, value) in episode.score.measures() {
                    let values = self.variables.entry(name.into()).or_default();
                    values.resize(self.answer_ids.len(), None);
                    values.push(Some(value));
                }
            }
            let answer_id = group.iter().position(|other| answer(other) == answer(episode)).unwrap_or(0);
            self.answer_ids.push(answer_id);
            self.has_failed.push(episode.score.has_failed);
        }
    }

    /// Returns the variable that is reported under `val-core`. It is `acc`, unless the responses have only a reward.
    fn core_variable(&self) -> &'static str {
        if self.variables.contains_key(ACCURACY) || self.variables.is_empty() { ACCURACY } else { REWARD }
    }

    fn value(&self, variable: &str, response: usize) -> Option<f64> {
        match self.variables.get(variable).and_then(|values| values.get(response)) {
            Some(&Some(value)) => Some(value),
            // The reward stands in for a missing `acc`, so that the core metric covers every response.
            _ if variable == ACCURACY => self.value(REWARD, response),
            _ => None,
        }
    }

    /// Returns a variable's value for each response. A response whose reward failed gets the lowest value of any
    /// response, or 0 if that is lower.
    fn values(&self, variable: &str) -> Vec<Option<f64>> {
        let responses = 0..self.answer_ids.len();
        let lowest = responses.clone().filter_map(|response| self.value(variable, response)).fold(0.0, f64::min);
        responses
            .map(|response| if self.has_failed[response] { Some(lowest) } else { self.value(variable, response) })
            .collect()
    }
}

impl ValidationScores {
    pub fn new(n: usize, data: &Dataset) -> Self {
        let file_names = Vec::from_iter(data.files().iter().map(|file| &*file.name));
        let mut rng = stream(RandomStream::Bootstrap.key(0, 0, 0, 0));
        Self {
            n,
            bootstrap_picks: (0..BOOTSTRAP_SAMPLES * n).map(|_| rng.random()).collect(),
            sources: BTreeMap::new(),
            file_labels: file_labels(&file_names),
        }
    }

    /// Adds all the responses to one prompt, in one role. A role is reported as a data source of its own.
    pub fn add(&mut self, group: &[Episode]) {
        let row = &group[0].example.row;
        let source = match self.file_labels.get(&row.origin.source.name) {
            Some(label) if data_source(row) == UNKNOWN_DATA_SOURCE => label,
            _ => data_source(row),
        };
        let source = group[0].role().map_or(source.into(), |role| format!("{source}/{role}"));
        let scores = self.sources.entry(source).or_default();
        scores.add(group);
        // A role may be missing from some episodes, which then have no value.
        let length = scores.answer_ids.len().next_multiple_of(self.n);
        scores.answer_ids.resize(length, 0);
        scores.has_failed.resize(length, false);
    }

    /// Returns each statistic's mean over the prompts. The core variable's statistics over all n responses go under
    /// `val-core`, and everything else under `val-aux`.
    pub fn metrics(&self) -> Metrics {
        let mut metrics = Metrics::default();
        let core_statistics = ["mean", "best", "maj", "pass"].map(|name| format!("{name}@{}", self.n));
        for (source, scores) in &self.sources {
            let core_variable = scores.core_variable();
            let variables = scores.variables.keys().map(String::as_str).chain([REWARD, core_variable]);
            for variable in BTreeSet::from_iter(variables) {
                let (sums, prompt_count) = self.sum_over_prompts(scores, variable);
                for (statistic, sum) in sums.iter() {
                    let is_core_statistic =
                        core_statistics.iter().any(|core| statistic.split('/').next() == Some(core));
                    let section = if variable == core_variable && is_core_statistic { "val-core" } else { "val-aux" };
                    metrics.set(format!("{section}/{source}/{variable}/{statistic}"), sum / prompt_count as f64);
                }
            }
        }
        metrics
    }

    /// Sums each statistic of `variable` over the prompts that have a value for it, and counts those prompts.
    fn sum_over_prompts(&self, scores: &SourceScores, variable: &str) -> (Metrics, usize) {
        let all_values = scores.values(variable);
        let has_pass_at_k = variable == ACCURACY || all_values.iter().flatten().all(|value| [0.0, 1.0].contains(value));
        let mut sums = Metrics::default();
        let mut prompt_count = 0;
        for (group_values, group_answer_ids) in all_values.chunks(self.n).zip(scores.answer_ids.chunks(self.n)) {
            let mut values = Vec::new();
            let mut answer_ids = Vec::new();
            for (value, &answer_id) in group_values.iter().zip(group_answer_ids) {
                if let Some(value) = *value {
                    values.push(value);
                    answer_ids.push(answer_id);
                }
            }
            if values.is_empty() {
                continue;
            }
            prompt_count += 1;
            for (name, value) in self.prompt_statistics(&values, &answer_ids, has_pass_at_k).iter() {
                sums.add(name, value);
            }
        }
        (sums, prompt_count)
    }

    /// Computes the statistics of one prompt's responses. Responses with the same answer have the same entry in
    /// `answer_ids`.
    fn prompt_statistics(&self, values: &[f64], answer_ids: &[usize], has_pass_at_k: bool) -> Metrics {
        let mut statistics = Metrics::default();
        let n = self.n;
        statistics.set(format!("mean@{n}"), mean(values));
        if n == 1 {
            return statistics;
        }
        statistics.set(format!("std@{n}"), std_dev(values));
        // k takes each power of two below n, and then n itself.
        let sample_sizes = || (0..).map(|power| 1 << power).take_while(|&k| k < n).chain([n]);
        if has_pass_at_k {
            for k in sample_sizes() {
                statistics.set(format!("pass@{k}"), pass_at_k(k, values));
            }
        }
        for k in sample_sizes().skip(1) {
            let mut best = Vec::new();
            let mut worst = Vec::new();
            let mut majority = Vec::new();
            let mut votes = vec![0; n];
            for picks in self.bootstrap_picks.chunks(n) {
                let sample = || picks[..k].iter().map(|&pick| pick as usize % values.len());
                votes.fill(0);
                for response in sample() {
                    votes[answer_ids[response]] += 1;
                }
                // A tie goes to the answer that was picked first.
                let winner = sample().rev().max_by_key(|&response| votes[answer_ids[response]]).unwrap_or(0);
                best.push(sample().map(|response| values[response]).fold(f64::NEG_INFINITY, f64::max));
                worst.push(sample().map(|response| values[response]).fold(f64::INFINITY, f64::min));
                majority.push(values[winner]);
            }
            for (name, outcomes) in [("best", best), ("worst", worst), ("maj", majority)] {
                statistics.set(format!("{name}@{k}/mean"), mean(&outcomes));
                statistics.set(format!("{name}@{k}/std"), std_dev(&outcomes));
            }
        }
        statistics
    }
}

/// Returns the probability that k of `values`, picked without replacement, include one that is at least 1.
fn pass_at_k(k: usize, values: &[f64]) -> f64 {
    let count = values.len();
    let wrong = values.iter().filter(|&&value| value < 1.0).count();
    let all_wrong: f64 =
        (0..k.min(count)).map(|picked| wrong.saturating_sub(picked) as f64 / (count - picked) as f64).product();
    1.0 - all_wrong
}

/// Returns what a response votes for: the answer that the reward extracted, or else its whole text. All responses whose
/// reward failed vote for `None`, so that they never help a correct answer to a majority.
fn answer(episode: &Episode) -> Option<&str> {
    if episode.score.has_failed {
        return None;
    }
    Some(episode.score.answer.as_deref().unwrap_or(episode.text.trim()))
}
