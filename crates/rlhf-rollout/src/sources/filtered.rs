//! DAPO's dynamic sampling: draws further batches from a source, until the groups that have a signal fill one.

use anyhow::{Context, Result};
use rlhf_data::{Batch, Episode, group_numbers, grouped, has_signal};
use rlhf_model::Model;
use rlhf_settings::Settings;
use rlhf_track::{Metrics, Step};

use super::{Ahead, Source};
use crate::order::Order;
use crate::rewards::Rewards;

pub struct Filtered<'a> {
    pub source: Box<dyn Source + 'a>,
    pub settings: &'a Settings,
}

impl Source for Filtered<'_> {
    fn next(&mut self, policy: &Model, rewards: &mut Rewards, step: &mut Step) -> Result<Batch> {
        let wanted = self.settings.data.batch_size;
        let filter = &self.settings.algorithm.filter_groups;
        let first = self.source.next(policy, rewards, step)?;
        let Batch { episodes, per_row, mut epoch, mut failures, metrics, is_scored } = first;
        let rows = |group: &Vec<Episode>| group.len().div_ceil(per_row);
        let [mut kept, spare] = sift(episodes, &filter.metric)?;
        let mut draws = vec![metrics];
        while kept.iter().map(rows).sum::<usize>() < wanted {
            if draws.len() == filter.max_num_gen_batches || self.order().has_run_out() {
                let message = format!(
                    "only {} groups of {} batches had a signal, so others fill the batch; raise rollout.n or \
                     algorithm.filter_groups.max_num_gen_batches, or use prompts that the model solves some of the \
                     time",
                    kept.len(),
                    draws.len()
                );
                step.events.raise("refill", message);
                kept.extend(spare);
                break;
            }
            let further = self.source.next(policy, rewards, step)?;
            let [more, _] = sift(further.episodes, &filter.metric)?;
            kept.extend(more);
            draws.push(further.metrics);
            (epoch, failures) = (further.epoch, failures + further.failures);
        }
        step.metrics.set("train/num_gen_batches", draws.len() as f64);
        let mut room = wanted;
        let fits = |group: &Vec<Episode>| room.checked_sub(rows(group)).map(|left| room = left).is_some();
        let episodes = kept.into_iter().filter(fits).flatten().collect();
        Ok(Batch { episodes, per_row, epoch, is_scored, failures, metrics: Metrics::mean(&draws) })
    }

    fn report(&mut self, step: &mut Step) {
        self.source.report(step);
    }

    fn order(&mut self) -> &mut Order {
        self.source.order()
    }

    fn ahead(&mut self) -> Option<&mut dyn Ahead> {
        self.source.ahead()
    }
}

/// The groups that have a signal, and the others.
fn sift(episodes: Vec<Episode>, metric: &str) -> Result<[Vec<Vec<Episode>>; 2]> {
    let mut sorted = [Vec::new(), Vec::new()];
    for group in grouped(group_numbers(&episodes), episodes) {
        let values: Vec<f64> = group.iter().map(|episode| measure(episode, metric)).collect::<Result<_>>()?;
        sorted[usize::from(!has_signal(&values))].push(group);
    }
    Ok(sorted)
}

fn measure(episode: &Episode, metric: &str) -> Result<f64> {
    let detail = episode.score.details.iter().find(|(name, _)| *name == metric).map(|(_, value)| value);
    match metric {
        "reward" | "seq_final_reward" => Ok(episode.score.shaped()),
        "score" | "seq_reward" => Ok(episode.score.value),
        _ if metric == "acc" || episode.score.has_failed => Ok(detail.unwrap_or(episode.score.value)),
        _ => detail.with_context(|| {
            let origin = &episode.example.row.origin;
            format!(
                "{origin}: its reward gave no `{metric}`; set algorithm.filter_groups.metric to reward, score or \
                 one of its details"
            )
        }),
    }
}
