//! The critic's value predictions, and its update towards the returns.

use anyhow::Result;
use rlhf_data::Batch;
use rlhf_model::{Model, StreamKey};
use rlhf_track::Metrics;
use rlhf_track::console::Bar;

use super::Ppo;
use super::experience::Experience;
use crate::columns::FlatBatch;
use crate::learner::{Accumulated, Learner, UpdateLimits, UpdateReport};
use crate::loss::{value_loss, weighted};
use crate::micro_batcher::in_batch_order;

impl Ppo<'_> {
    pub(super) fn predict_values(&self, experience: &mut Experience) -> Result<()> {
        let Some(Learner { model, batcher, .. }) = &self.critic else { return Ok(()) };
        let all = experience.sequences.indices();
        let values = batcher.outputs(model, &experience.sequences, &all, "values", Model::values)?;
        experience.values.all = in_batch_order(values).concat();
        Ok(())
    }

    pub(super) fn update_critic(
        &mut self,
        experience: &Experience,
        batch: &Batch,
        key: StreamKey,
        limits: UpdateLimits,
        metrics: &mut Metrics,
    ) -> Result<UpdateReport> {
        let Some(critic) = &mut self.critic else { return Ok(UpdateReport::default()) };
        let mini_batches = critic.mini_batches(batch, key);
        let range = self.settings.critic.cliprange_value as f32;
        let bar = Bar::new("critic update", mini_batches.iter().map(Vec::len).sum());
        critic.update(&mini_batches, limits, metrics, |critic, mini_batch| {
            gradients(critic, experience, mini_batch, range, &bar)
        })
    }
}

fn gradients(
    critic: &Learner,
    experience: &Experience,
    mini_batch: &[usize],
    range: f32,
    bar: &Bar,
) -> Result<Accumulated> {
    let Experience { sequences, masks, values, returns, .. } = experience;
    let aggregator = critic.aggregator(&FlatBatch::new(masks, mini_batch));
    let micro_batches = critic.batcher.micro_batches(sequences, mini_batch)?;
    critic.accumulate(&micro_batches, bar, |members, gradients, totals| {
        let flat = FlatBatch::new(masks, members);
        let pass = critic.model.value_pass(&critic.batcher.pack(sequences, members)?)?;

        let weights = aggregator.weights(&flat.offsets, &flat.mask);
        let old_values = flat.gather(|index| &values[index]);
        let targets = flat.gather(|index| &returns[index]);
        let tokens = value_loss(&pass.values, &old_values, &targets, range);
        let loss: f64 = weighted(&weights, &tokens.losses).sum();
        totals.loss += loss;
        totals.metrics.add("critic/vf_loss", loss);
        totals.metrics.add("critic/vf_clipfrac", aggregator.token_mean(tokens.clipped, &flat.mask));
        totals.metrics.add("critic/vpred_mean", aggregator.token_mean(pass.values.iter().copied(), &flat.mask));

        let d_values = Vec::from_iter(weighted(&weights, &tokens.derivatives).map(|derivative| derivative as f32));
        pass.backward(&d_values, gradients)
    })
}
