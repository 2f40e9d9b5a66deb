//! The start of a step: samples or reads a batch, scores and shapes it, and replaces the groups that have no signal.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rlhf_core::Needs;
use rlhf_data::{Draws, Example};
use rlhf_model::Sampling;
use rlhf_track::Metrics;
use rlhf_track::statistics::mean;

use crate::clock::Clock;
use crate::rewards::{FAILURES, Round, with_response};
use crate::step::Trainer;
use crate::trajectory::{Trajectory, cut_to_length, group_numbers, grouped};

/// The share of the groups in which one response did better than another.
pub const SIGNAL: &str = "training/signal_ratio";

impl Trainer<'_> {
    pub fn collect(&mut self, step: usize, metrics: &mut Metrics, clock: &mut Clock) -> Result<Vec<Trajectory>> {
        let mut draws = Vec::new();
        let mut batch = self.draw(step, &mut draws, clock)?;
        if self.settings.algorithm.filter_groups.enable {
            batch = self.refill(step, batch, &mut draws, clock)?;
            metrics.set("train/num_gen_batches", draws.len() as f64);
        }
        metrics.extend(Metrics::mean(&draws));
        self.responder.iter().for_each(|responder| responder.report(metrics));
        metrics.set(FAILURES, draws.iter().filter_map(|draw| draw.get(FAILURES)).sum());
        metrics.set("training/epoch", draws.last().and_then(|draw| draw.get("training/epoch")).unwrap_or(0.0));

        // An estimator that knows no groups compares the whole batch.
        let numbers =
            if self.algorithm.advantage_needs(Needs::GROUPS) { group_numbers(&batch) } else { vec![0; batch.len()] };
        let groups = grouped(numbers, batch.iter().map(Trajectory::total_reward));
        metrics.set(SIGNAL, mean(&groups.iter().map(|rewards| has_signal(rewards).into()).collect::<Vec<_>>()));
        Ok(batch)
    }

    /// The next batch of the data, with its rewards. Its metrics are added to `draws`.
    fn draw(&mut self, step: usize, draws: &mut Vec<Metrics>, clock: &mut Clock) -> Result<Vec<Trajectory>> {
        clock.enter("gen")?;
        let (epoch, rows) = self.order.batch(self.position).context("the data has run out")?;
        self.position += 1;
        let examples = self.data.examples(&rows)?;
        let (mut batch, mut greedy) = (self.respond(&examples)?, self.respond_greedily(&examples)?);
        let most = self.settings.model.max_length.filter(|_| !self.data.is_offline);
        [&mut batch, &mut greedy].into_iter().try_for_each(|batch| cut_to_length(batch, most, self.tokenizer))?;

        clock.enter("reward")?;
        let sizes = group_sizes(&batch);
        let mut metrics = self.score(step, &mut batch)?;
        if !greedy.is_empty() {
            // Shaped like the rewards that they are compared with.
            metrics.add(FAILURES, self.score(step, &mut greedy)?.get(FAILURES).unwrap_or(0.0));
            let baselines: HashMap<_, _> = greedy.iter().map(|t| (t.example.index, t.total_reward() as f32)).collect();
            batch.iter_mut().for_each(|t| t.baseline = baselines.get(&t.example.index).copied());
            batch.retain(|trajectory| trajectory.baseline.is_some());
        }
        if self.algorithm.advantage_needs(Needs::GROUPS) {
            // Left alone by failed rewards, a response would get its raw reward as its advantage.
            let left = group_sizes(&batch);
            batch.retain(|trajectory| left[&trajectory.group] > 1 || sizes[&trajectory.group] == 1);
        }
        ensure!(!batch.is_empty(), "failed rewards left no group to train on; mend the reward");
        metrics.set("training/epoch", epoch as f64);
        draws.push(metrics);
        Ok(batch)
    }

    fn respond(&self, examples: &[Arc<Example>]) -> Result<Vec<Trajectory>> {
        let key = |row, sample| Draws::Sampling.key(self.settings.seed, self.position, row, sample);
        let mut batch = match &self.responder {
            Some(responder) => responder.respond(&self.actor.model, examples, key, "sampling")?,
            None => {
                let stored =
                    |example| Trajectory::new(example, example.stored.clone().unwrap_or_default(), self.tokenizer);
                examples.iter().map(stored).collect::<Result<_>>()?
            }
        };
        for Trajectory { example, group, .. } in &mut batch {
            let identity = if self.data.is_offline { self.data.group(example.index) } else { example.index as u64 };
            *group = (self.position, identity);
        }
        Ok(batch)
    }

    /// None, unless the estimator takes their scores as baselines.
    fn respond_greedily(&self, examples: &[Arc<Example>]) -> Result<Vec<Trajectory>> {
        let responder = self.responder.as_ref().filter(|_| self.algorithm.advantage_needs(Needs::BASELINES));
        let Some(greedy) = responder.map(|responder| responder.with(Sampling::GREEDY, 1)) else {
            return Ok(Vec::new());
        };
        greedy.respond(&self.actor.model, examples, |_, _| [0; 4], "greedy baseline")
    }

    /// Puts each score on its last trained token, and runs the shapers.
    fn score(&mut self, step: usize, batch: &mut Vec<Trajectory>) -> Result<Metrics> {
        let unscored = batch.iter().filter(|trajectory| trajectory.example.row.reward.is_none()).count();
        let mut round = Round::training(&self.settings.reward, step - 1, unscored);
        let mut metrics = self.rewards.score(batch, self.tokenizer, &mut round)?;
        let (count, shapers) = (batch.len() as f64, &mut self.algorithm.shapers);
        let total = |rewards: &[f32]| rewards.iter().copied().map(f64::from).sum::<f64>();
        for trajectory in batch {
            let (mut rewards, mut changes) = (vec![0.0; trajectory.length()], Vec::new());
            let shaped =
                with_response(trajectory, self.tokenizer, self.settings.data.max_response_length, |response| {
                    rewards[response.last_token()] = trajectory.score as f32;
                    for shaper in shapers.iter_mut() {
                        let before = total(&rewards);
                        shaper.shape(response, &mut rewards)?;
                        changes.push(total(&rewards) - before);
                    }
                    Ok(())
                });
            shaped.with_context(|| trajectory.example.row.origin.to_string())?;
            trajectory.rewards = rewards;
            for (shaper, change) in shapers.iter().zip(changes) {
                trajectory.details.add(&shaper.descriptor().name, change);
                metrics.add(format!("shaper/{}", shaper.descriptor().name), change / count);
            }
        }
        Ok(metrics)
    }

    /// DAPO's dynamic sampling: draws further batches until the groups that have a signal fill one.
    fn refill(
        &mut self,
        step: usize,
        first: Vec<Trajectory>,
        draws: &mut Vec<Metrics>,
        clock: &mut Clock,
    ) -> Result<Vec<Trajectory>> {
        let (wanted, is_offline) = (self.settings.data.batch_size, self.data.is_offline);
        let size = |group: &Vec<Trajectory>| if is_offline { group.len() } else { 1 };
        let [mut kept, spare] = self.sift(first)?;
        while kept.iter().map(size).sum::<usize>() < wanted {
            let most = self.settings.algorithm.filter_groups.max_num_gen_batches;
            if draws.len() == most || self.order.batch(self.position).is_none() {
                let message = format!(
                    "only {} groups of {} batches had a signal, so others fill the batch; raise rollout.n or \
                     algorithm.filter_groups.max_num_gen_batches, or use prompts that the model solves some of the \
                     time",
                    kept.len(),
                    draws.len()
                );
                self.events.raise("refill", message);
                kept.extend(spare);
                break;
            }
            let further = self.draw(step, draws, clock)?;
            let [more, _] = self.sift(further)?;
            kept.extend(more);
        }
        let mut room = wanted;
        let fits = |group: &Vec<Trajectory>| room.checked_sub(size(group)).map(|left| room = left).is_some();
        Ok(kept.into_iter().filter(fits).flatten().collect())
    }

    /// The groups that have a signal, and the others.
    fn sift(&self, batch: Vec<Trajectory>) -> Result<[Vec<Vec<Trajectory>>; 2]> {
        let (metric, mut sorted) = (&self.settings.algorithm.filter_groups.metric, [Vec::new(), Vec::new()]);
        for group in grouped(group_numbers(&batch), batch) {
            let values: Vec<f64> = group.iter().map(|trajectory| measure(trajectory, metric)).collect::<Result<_>>()?;
            sorted[usize::from(!has_signal(&values))].push(group);
        }
        Ok(sorted)
    }
}

fn group_sizes(batch: &[Trajectory]) -> HashMap<(usize, u64), usize> {
    let mut sizes = HashMap::new();
    batch.iter().for_each(|trajectory| *sizes.entry(trajectory.group).or_default() += 1);
    sizes
}

/// As in verl, a group of one has.
fn has_signal(values: &[f64]) -> bool {
    values.len() == 1 || values.iter().any(|value| *value != values[0])
}

fn measure(trajectory: &Trajectory, metric: &str) -> Result<f64> {
    let detail = trajectory.details.iter().find(|(name, _)| *name == metric).map(|(_, value)| value);
    match metric {
        "reward" | "seq_final_reward" => Ok(trajectory.total_reward()),
        "score" | "seq_reward" => Ok(trajectory.score),
        _ if metric == "acc" || trajectory.has_failed => Ok(detail.unwrap_or(trajectory.score)),
        _ => detail.with_context(|| {
            let origin = &trajectory.example.row.origin;
            format!(
                "{origin}: its reward gave no `{metric}`; set algorithm.filter_groups.metric to reward, score or \
                 one of its details"
            )
        }),
    }
}
