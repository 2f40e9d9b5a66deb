//! The critic: its values, and its update towards the returns.

use anyhow::Result;
use rlhf_data::Batch;
use rlhf_model::{Model, StreamKey};
use rlhf_track::Metrics;
use rlhf_track::console::Bar;

use super::Ppo;
use super::experience::Experience;
use crate::columns::Flat;
use crate::learner::{Learner, Sums, UpdateLimits, Updates};
use crate::loss::{value_loss, weigh};
use crate::passes::in_order;

impl Ppo<'_> {
    pub(super) fn predict_values(&self, experience: &mut Experience) -> Result<()> {
        let Some(Learner { model, splitter, .. }) = &self.critic else { return Ok(()) };
        let all = experience.sequences.indices();
        experience.values.all =
            in_order(splitter.evaluate(model, (&experience.sequences, &all), "values", Model::values)?).concat();
        Ok(())
    }

    pub(super) fn update_critic(
        &mut self,
        experience: &Experience,
        batch: &Batch,
        key: StreamKey,
        limits: UpdateLimits,
        metrics: &mut Metrics,
    ) -> Result<Updates> {
        let Some(critic) = &mut self.critic else { return Ok(Updates::default()) };
        let mini_batches = critic.mini_batches(batch, key);
        let range = self.settings.critic.cliprange_value as f32;
        let bar = Bar::new("critic update", mini_batches.iter().map(Vec::len).sum());
        critic.update(&mini_batches, limits, metrics, |critic, mini_batch| {
            gradients(critic, experience, mini_batch, range, &bar)
        })
    }
}

fn gradients(critic: &Learner, experience: &Experience, mini_batch: &[usize], range: f32, bar: &Bar) -> Result<Sums> {
    let Experience { sequences, masks, values, returns, .. } = experience;
    let aggregator = critic.aggregator(&Flat::of(masks, mini_batch));
    critic.add_up(&critic.splitter.passes(sequences, mini_batch)?, bar, |members, sums, tally| {
        let flat = Flat::of(masks, members);
        let pass = critic.model.value_pass(&critic.splitter.pack(sequences, members)?)?;

        let weights = aggregator.weights(&flat.offsets, &flat.mask);
        let tokens = value_loss(&pass.values, &flat.gather(|at| &values[at]), &flat.gather(|at| &returns[at]), range);
        let loss: f64 = weigh(&weights, &tokens.losses).sum();
        tally.loss += loss;
        tally.metrics.add("critic/vf_loss", loss);
        tally.metrics.add("critic/vf_clipfrac", aggregator.token_mean(tokens.clipped, &flat.mask));
        tally.metrics.add("critic/vpred_mean", aggregator.token_mean(pass.values.iter().copied(), &flat.mask));

        pass.backward(&weigh(&weights, &tokens.slopes).map(|slope| slope as f32).collect::<Vec<_>>(), sums)
    })
}
