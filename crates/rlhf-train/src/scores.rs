//! Validation metrics under verl's names, from each prompt's scored responses.
//!
//! As in verl, `best@k`, `worst@k` and `maj@k` are bootstrapped: over draws of k responses with replacement, `/mean` is
//! the mean of the best, the worst, or the one whose answer most of the k share.

use std::collections::BTreeMap;

use rand::Rng;
use rlhf_model::stream;
use rlhf_track::Metrics;

use crate::Draws;
use crate::example::data_source;
use crate::statistics::{deviation, mean};
use crate::trajectory::Trajectory;

const BOOTSTRAP: usize = 1000;

pub struct Scores {
    /// Responses to each prompt.
    n: usize,
    /// `[BOOTSTRAP × n]` random numbers, which pick among a prompt's responses.
    picks: Vec<u32>,
    /// By data source and variable: the count of prompts, and each statistic's sum over them.
    sums: BTreeMap<(String, String), (usize, Metrics)>,
}

impl Scores {
    pub fn new(n: usize) -> Self {
        let mut rng = stream(Draws::Bootstrap.key(0, 0, 0, 0));
        Self { n, picks: (0..BOOTSTRAP * n).map(|_| rng.random()).collect(), sums: BTreeMap::new() }
    }

    /// Takes the responses to one prompt.
    pub fn add(&mut self, group: &[Trajectory]) {
        let mut variables: BTreeMap<&str, (Vec<f64>, Vec<usize>)> = BTreeMap::new();
        for trajectory in group {
            let answer = group.iter().position(|other| answer(other) == answer(trajectory)).unwrap_or(0);
            for (name, value) in trajectory.measures() {
                let (values, answers) = variables.entry(name).or_default();
                values.push(value);
                answers.push(answer);
            }
        }
        for (name, (values, answers)) in variables {
            let statistics = self.statistics(&values, &answers);
            let (count, sums) = self.sums.entry((data_source(&group[0].example.row).into(), name.into())).or_default();
            *count += 1;
            statistics.iter().for_each(|(statistic, value)| sums.add(statistic, value));
        }
    }

    /// `answers` has the same number for the responses that gave one answer.
    fn statistics(&self, values: &[f64], answers: &[usize]) -> Metrics {
        let (mut statistics, n) = (Metrics::default(), self.n);
        statistics.set(format!("mean@{n}"), mean(values));
        if n == 1 {
            return statistics;
        }
        statistics.set(format!("std@{n}"), deviation(values));
        for k in (1..).map(|power| 1 << power).take_while(|&k| k < n).chain([n]) {
            let (mut outcomes, mut votes) = ([const { Vec::new() }; 3], vec![0; n]);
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

    /// Means over prompts. The core is `acc`, or else `reward`, at the full count of responses.
    pub fn metrics(&self) -> Metrics {
        let mut metrics = Metrics::default();
        let main = ["mean", "best", "maj"].map(|name| format!("{name}@{}", self.n));
        for ((source, variable), (count, sums)) in &self.sums {
            let core = if self.sums.contains_key(&(source.clone(), "acc".into())) { "acc" } else { "reward" };
            for (statistic, sum) in sums.iter() {
                let is_main = main.iter().any(|main| statistic.split('/').next() == Some(main));
                let section = if variable == core && is_main { "val-core" } else { "val-aux" };
                metrics.set(format!("{section}/{source}/{variable}/{statistic}"), sum / *count as f64);
            }
        }
        metrics
    }
}

/// What the reward took for its answer, or else all that it said.
fn answer(trajectory: &Trajectory) -> &str {
    trajectory.answer.as_deref().unwrap_or(trajectory.text.trim())
}
