//! A step's metrics about its data and its time, under verl's names.

use std::collections::{BTreeMap, HashSet};

use rlhf_settings::Settings;
use rlhf_track::Metrics;
use rlhf_track::statistics::{mean, variance};

use crate::learner::Learner;
use crate::loss::{Aggregator, weigh};
use crate::trajectory::{Flat, Trajectory};

pub fn describe(batch: &[Trajectory], settings: &Settings, actor: &Learner, metrics: &mut Metrics) {
    let each = |field: fn(&Trajectory) -> f64| batch.iter().map(field).collect::<Vec<_>>();
    let trained = |field: for<'a> fn(&'a Trajectory) -> &'a [f32]| {
        batch.iter().flat_map(|t| t.trained(field(t))).collect::<Vec<_>>()
    };
    let (returns, values) = (trained(|t| &t.returns), trained(|t| &t.values));
    metrics.summarise("critic/score", &each(|t| t.score));
    metrics.summarise("critic/rewards", &each(Trajectory::total_reward));
    metrics.summarise("critic/advantages", &trained(|t| &t.advantages));
    metrics.summarise("critic/returns", &returns);
    metrics.summarise("critic/values", &values);
    if values.len() > 1 {
        let errors: Vec<f64> = returns.iter().zip(&values).map(|(target, value)| target - value).collect();
        metrics.set("critic/vf_explained_var", 1.0 - variance(&errors) / (variance(&returns) + 1e-5));
    }

    let (data, response_lengths) = (&settings.data, each(|t| t.length() as f64));
    for (name, lengths, limit) in [
        ("prompt_length", &each(|t| t.example.prompt.len() as f64), data.max_prompt_length),
        ("response_length", &response_lengths, data.max_response_length),
        // verl counts a response with no tokens as aborted. Here every one has at least its end token.
        ("response_length_non_aborted", &response_lengths, data.max_response_length),
    ] {
        metrics.summarise(name, lengths);
        let at_limit = lengths.iter().filter(|&&length| length == limit as f64).count();
        metrics.set(format!("{name}/clip_ratio"), at_limit as f64 / lengths.len() as f64);
    }
    metrics.set("response/aborted_ratio", 0.0);
    metrics.set("response/truncated_ratio", mean(&each(|t| t.response.truncated.into())));
    metrics.set("response/repetition", mean(&each(repetition)));

    // Here verl leaves wholly masked sequences out of the count.
    let flat = Flat::all(batch);
    let sequences = batch.iter().filter(|trajectory| trajectory.response.mask.contains(&true)).count();
    let weights = Aggregator { sequences, ..actor.aggregator(&flat) }.weights(&flat.offsets, &flat.mask);
    metrics.set("actor/entropy", weigh(&weights, &flat.old(|stats| stats.entropy)).sum());
}

/// The share of a response's runs of three tokens that repeat an earlier one.
fn repetition(trajectory: &Trajectory) -> f64 {
    let runs = trajectory.response.tokens.windows(3);
    1.0 - (runs.clone().collect::<HashSet<_>>().len().max(1) as f64 / runs.len().max(1) as f64)
}

/// How far the sampler's log-probabilities were from the trainer's; nothing if there are none.
pub fn compare_with_sampler(sampled: &[f32], recomputed: &[f32], metrics: &mut Metrics) {
    for (name, convert) in
        [("rollout_log_probs", f64::from as fn(f32) -> f64), ("rollout_probs", |x| f64::from(x).exp())]
    {
        let gaps: Vec<f64> = sampled.iter().zip(recomputed).map(|(&a, &b)| (convert(a) - convert(b)).abs()).collect();
        if !gaps.is_empty() {
            metrics.set(format!("training/{name}_diff_mean"), mean(&gaps));
            metrics.set(format!("training/{name}_diff_max"), gaps.into_iter().fold(0.0, f64::max));
        }
    }
}

/// The score and each named detail, for every trajectory. One that lacks a detail has 0 for it, or its score if
/// its reward failed.
pub fn reward_components(batch: &[Trajectory]) -> BTreeMap<String, Vec<f32>> {
    let mut components = BTreeMap::new();
    let lacking = || batch.iter().map(|t| if t.has_failed { t.score as f32 } else { 0.0 }).collect::<Vec<_>>();
    for (index, trajectory) in batch.iter().enumerate() {
        for (name, value) in [("score", trajectory.score)].into_iter().chain(trajectory.details.iter()) {
            components.entry(name.to_owned()).or_insert_with(lacking)[index] = value as f32;
        }
    }
    components
}
