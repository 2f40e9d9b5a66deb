//! Supervised fine-tuning, as TRL's `SFTTrainer` does it: the loss is `-log p` of the tokens that are trained on.

use anyhow::Result;
use rlhf_data::{Batch, Detail, Draws};
use rlhf_model::Model;
use rlhf_track::Step;

use crate::learner::{Learner, UpdateLimits};
use crate::loss::weigh;
use crate::objective::{Chunks, Evaluation, Health, Objective};
use crate::passes::{Sequences, in_order};

pub struct Supervised {
    pub actor: Learner,
    pub seed: u64,
}

impl Objective for Supervised {
    fn step(&mut self, batch: &Batch, limits: UpdateLimits, step: &mut Step) -> Result<Option<Health>> {
        let all = batch.sequences();
        let sequences = Sequences::trained(&all);
        let mini_batches = self.actor.mini_batches(batch, Draws::MiniBatches.key(self.seed, step.number, 0, 0));
        let updates = self.actor.learn(&mini_batches, limits, step, |actor, mini_batch, bar| {
            let aggregator = actor.aggregator(&sequences.flat(mini_batch));
            actor.add_up(&actor.splitter.passes(&sequences, mini_batch)?, bar, |members, sums, tally| {
                let pass = actor.model.policy_pass(&actor.splitter.pack(&sequences, members)?, 1.0)?;
                let flat = sequences.flat(members);
                let log_probs = pass.stats.iter().map(|stats| stats.log_prob);
                let weights = aggregator.weights(&flat.offsets, &flat.mask);
                tally.loss -= weigh(&weights, &log_probs.collect::<Vec<_>>()).sum::<f64>();
                let entropy = aggregator.token_mean(pass.stats.iter().map(|stats| stats.entropy), &flat.mask);
                tally.metrics.add("actor/entropy", entropy);
                let d_log_probs: Vec<f32> = weights.iter().map(|weight| -weight).collect();
                pass.backward(&d_log_probs, &vec![0.0; weights.len()], sums)
            })
        })?;
        Ok(Some(Health::of(updates)))
    }

    /// Means over all the tokens.
    fn evaluate(&mut self, chunks: Chunks) -> Result<Option<Evaluation>> {
        let Learner { model, splitter, .. } = &self.actor;
        let mut total = 0.0;
        let mut tokens = 0;
        while let Some(episodes) = chunks(&self.actor.model)? {
            let sequences = Sequences::trained(&episodes);
            let all = sequences.indices();
            let view = (1.0, Detail::LogProbs);
            for stats in in_order(splitter.describe(model, (&sequences, &all), view, "validating")?) {
                total += stats.log_probs.iter().copied().map(f64::from).sum::<f64>();
                tokens += stats.log_probs.len();
            }
        }
        let loss = -total / tokens as f64;
        Ok(Some(Evaluation { core: ("log_prob", -loss), others: vec![("loss", loss), ("perplexity", loss.exp())] }))
    }

    fn policy(&self) -> &Model {
        &self.actor.model
    }

    fn learners(&self) -> Vec<&Learner> {
        vec![&self.actor]
    }

    fn learners_mut(&mut self) -> Vec<&mut Learner> {
        vec![&mut self.actor]
    }

    fn flops(&self) -> u64 {
        self.actor.model.flops.linear()
    }
}
