//! DAPO's dynamic sampling. Groups whose episodes all have the same reward give no gradient, so they are filtered out,
//! and further batches are sampled until the remaining groups fill one.

use anyhow::{Result, bail};
use rlhf_data::{Batch, Episode, dense_group_ids, has_signal, split_by_id};
use rlhf_host::Instance;
use rlhf_model::{Model, merge_routes};
use rlhf_rewards::Rewards;
use rlhf_settings::Settings;
use rlhf_track::{Metrics, StepContext};

use super::{AsyncRollouts, Source};
use crate::order::BatchOrder;

pub struct DynamicSampling<'a> {
    pub source: Box<dyn Source + 'a>,
    pub settings: &'a Settings,
}

#[derive(Default)]
struct FilteredGroups {
    with_signal: Vec<Vec<Episode>>,
    without_signal: Vec<Vec<Episode>>,
}

impl Source for DynamicSampling<'_> {
    fn next(&mut self, policy: &Model, rewards: &mut Rewards, step: &mut StepContext) -> Result<Batch> {
        let filter = &self.settings.algorithm.filter_groups;
        let mut batch = self.source.next(policy, rewards, step)?;
        // Each role has a group of its own, which counts here as a row.
        let batch_size = self.settings.data.batch_size * batch.groups_per_row();
        let episodes_per_row = batch.per_row.div_ceil(batch.groups_per_row());
        let row_count = |group: &Vec<Episode>| group.len().div_ceil(episodes_per_row);

        let first_groups = filter_groups(std::mem::take(&mut batch.episodes), &filter.metric)?;
        let mut kept = first_groups.with_signal;
        let mut batch_metrics = vec![std::mem::take(&mut batch.metrics)];
        while kept.iter().map(row_count).sum::<usize>() < batch_size {
            if batch_metrics.len() == filter.max_num_gen_batches || self.order().is_exhausted() {
                let message = format!(
                    "only {} groups of {} batches had a signal, so groups without one fill the batch; raise \
                     rollout.n or algorithm.filter_groups.max_num_gen_batches, or use prompts that the model solves \
                     some of the time",
                    kept.len(),
                    batch_metrics.len()
                );
                step.events.raise("refill", message);
                kept.extend(first_groups.without_signal);
                break;
            }
            let further = self.source.next(policy, rewards, step)?;
            kept.extend(filter_groups(further.episodes, &filter.metric)?.with_signal);
            batch_metrics.push(further.metrics);
            merge_routes(&mut batch.routes, further.routes);
            batch.epoch = further.epoch;
            batch.failures += further.failures;
        }
        step.metrics.set("train/num_gen_batches", batch_metrics.len() as f64);

        let mut free_rows = batch_size;
        for group in kept {
            if row_count(&group) <= free_rows {
                free_rows -= row_count(&group);
                batch.episodes.extend(group);
            }
        }
        batch.metrics = Metrics::mean(&batch_metrics);
        Ok(batch)
    }

    fn report(&mut self, step: &mut StepContext) {
        self.source.report(step);
    }

    fn order(&mut self) -> &mut BatchOrder {
        self.source.order()
    }

    fn curriculum(&mut self) -> Option<&mut Instance> {
        self.source.curriculum()
    }

    fn async_rollouts(&mut self) -> Option<&mut dyn AsyncRollouts> {
        self.source.async_rollouts()
    }
}

/// Sorts groups by whether `metric` varies among their episodes.
fn filter_groups(episodes: Vec<Episode>, metric: &str) -> Result<FilteredGroups> {
    let mut groups = FilteredGroups::default();
    for group in split_by_id(dense_group_ids(&episodes), episodes) {
        let values: Vec<f64> = group.iter().map(|episode| metric_value(episode, metric)).collect::<Result<_>>()?;
        if has_signal(&values) {
            groups.with_signal.push(group);
        } else {
            groups.without_signal.push(group);
        }
    }
    Ok(groups)
}

/// Returns an episode's value for `algorithm.filter_groups.metric`.
fn metric_value(episode: &Episode, metric: &str) -> Result<f64> {
    let score = &episode.score;
    match metric {
        "reward" | "seq_final_reward" => Ok(score.shaped()),
        "score" | "seq_reward" => Ok(score.value),
        detail => match score.details.iter().find(|(name, _)| *name == detail) {
            Some((_, value)) => Ok(value),
            None if detail == "acc" || score.has_failed => Ok(score.value),
            None => bail!(
                "{}: its reward gave no `{metric}`; set algorithm.filter_groups.metric to reward, score or one of its \
                 details",
                episode.example.row.origin
            ),
        },
    }
}
