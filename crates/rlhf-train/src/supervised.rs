//! Supervised fine-tuning, as TRL's `SFTTrainer` does it: the loss is `-log p` of the tokens that are trained on.

use anyhow::Result;
use rlhf_data::{Batch, RandomStream, StatsLevel};
use rlhf_model::Model;
use rlhf_track::StepContext;

use crate::learner::{Learner, UpdateLimits};
use crate::loss::weighted;
use crate::micro_batcher::{Sequences, in_batch_order};
use crate::objective::{Evaluation, Objective, StepHealth, ValidationChunks};

pub struct Supervised {
    pub actor: Learner,
    pub seed: u64,
}

impl Objective for Supervised {
    fn step(&mut self, batch: &Batch, limits: UpdateLimits, step: &mut StepContext) -> Result<Option<StepHealth>> {
        let all = batch.sequences();
        let sequences = Sequences::masked(&all).with_routes(&batch.routes);
        let mini_batches = self.actor.mini_batches(batch, RandomStream::MiniBatches.key(self.seed, step.number, 0, 0));
        let updates = self.actor.train_step(&mini_batches, limits, step, |actor, mini_batch, bar| {
            let aggregator = actor.aggregator(&sequences.flatten(mini_batch));
            let micro_batches = actor.batcher.micro_batches(&sequences, mini_batch)?;
            actor.accumulate(&micro_batches, bar, |members, gradients, totals| {
                let pack = actor.batcher.pack_for_policy(&sequences, members)?;
                let pass = actor.model.policy_pass(&pack, 1.0)?;
                let flat = sequences.flatten(members);
                let log_probs = Vec::from_iter(pass.stats.iter().map(|stats| stats.log_prob));
                let weights = aggregator.weights(&flat.offsets, &flat.mask);
                totals.loss -= weighted(&weights, &log_probs).sum::<f64>();
                let entropy = aggregator.token_mean(pass.stats.iter().map(|stats| stats.entropy), &flat.mask);
                totals.metrics.add("actor/entropy", entropy);
                let d_log_probs: Vec<f32> = weights.iter().map(|weight| -weight).collect();
                pass.backward(&d_log_probs, &vec![0.0; weights.len()], gradients)
            })
        })?;
        Ok(Some(StepHealth::without_kl(updates)))
    }

    /// The metrics are means over all held-out tokens.
    fn evaluate(&mut self, chunks: ValidationChunks) -> Result<Option<Evaluation>> {
        let Learner { model, batcher, .. } = &self.actor;
        let mut total = 0.0;
        let mut tokens = 0;
        while let Some(episodes) = chunks(&self.actor.model)? {
            let sequences = Sequences::masked(&episodes);
            let all = sequences.indices();
            let scored = batcher.token_stats(model, &sequences, &all, 1.0, StatsLevel::LogProbs, "validating")?;
            for stats in in_batch_order(scored) {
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
