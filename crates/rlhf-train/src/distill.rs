//! Distillation: the loss is a divergence from a teacher's next-token distribution, over the whole vocabulary, at each
//! token of a response (Agarwal et al. 2023, arXiv:2306.13649). No gradient flows through the sampling.

use anyhow::{Context, Result};
use rlhf_data::{Batch, Draws};
use rlhf_dist::interrupt;
use rlhf_model::{Divergence, Model, Pack, Teaching};
use rlhf_track::Step;

use crate::learner::{Learner, UpdateLimits};
use crate::loss::weigh;
use crate::objective::{Chunks, Evaluation, Health, Objective};
use crate::passes::{Sequences, Splitter, in_order};

pub struct Distill {
    pub actor: Learner,
    pub teacher: Teacher,
    pub seed: u64,
}

pub struct Teacher {
    pub model: Model,
    pub divergence: Divergence,
    /// Of both models.
    pub temperature: f32,
}

impl Teacher {
    /// Lends `work` each pass's pack with the teacher's view of it. Ranks that shard the teacher walk through it
    /// together, so all its passes come first.
    fn with_views<T>(
        &self,
        splitter: &Splitter,
        sequences: &Sequences,
        passes: &[Vec<usize>],
        work: impl FnOnce(Vec<(Pack, Teaching)>) -> Result<T>,
    ) -> Result<T> {
        let view = |members: &Vec<usize>| {
            interrupt::check()?;
            let pack = splitter.pack(sequences, members)?;
            self.model.teach(&pack, self.divergence, self.temperature).map(|teaching| (pack, teaching))
        };
        let views = self.model.together(|| passes.iter().map(view).collect())?;
        self.model.together(|| work(views))
    }
}

impl Objective for Distill {
    fn step(&mut self, batch: &Batch, limits: UpdateLimits, step: &mut Step) -> Result<Option<Health>> {
        let all = batch.sequences();
        let sequences = Sequences::trained(&all);
        let mini_batches = self.actor.mini_batches(batch, Draws::MiniBatches.key(self.seed, step.number, 0, 0));
        let updates = self.actor.learn(&mini_batches, limits, step, |actor, mini_batch, bar| {
            let aggregator = actor.aggregator(&sequences.flat(mini_batch));
            let passes = actor.splitter.passes(&sequences, mini_batch)?;
            self.teacher.with_views(&actor.splitter, &sequences, &passes, |views| {
                let mut views = views.into_iter();
                actor.add_up(&passes, bar, |members, sums, tally| {
                    let (pack, teaching) = views.next().context("a pass is missing")?;
                    let flat = sequences.flat(members);
                    let weights = aggregator.weights(&flat.offsets, &flat.mask);
                    let tokens = actor.model.distill(&pack, &teaching, &weights, sums)?;
                    let (divergences, entropies): (Vec<f32>, Vec<f32>) =
                        tokens.iter().map(|token| (token.divergence, token.entropy)).unzip();
                    tally.loss += weigh(&weights, &divergences).sum::<f64>();
                    tally.metrics.add("actor/entropy", aggregator.token_mean(entropies, &flat.mask));
                    Ok(())
                })
            })
        })?;
        Ok(Some(Health::of(updates)))
    }

    /// The mean over all the tokens.
    fn evaluate(&mut self, chunks: Chunks) -> Result<Option<Evaluation>> {
        let Learner { model, splitter, .. } = &self.actor;
        let mut total = 0.0;
        let mut tokens = 0;
        while let Some(episodes) = chunks(&self.actor.model)? {
            let sequences = Sequences::trained(&episodes);
            // A mini-batch at a time, since the teacher's views are held for it.
            for part in sequences.indices().chunks(self.actor.mini_batch_size()) {
                let passes = splitter.passes(&sequences, part)?;
                let mut own = Vec::new();
                self.teacher.with_views(splitter, &sequences, &passes, |views| {
                    model.together(|| {
                        for (members, (pack, teaching)) in passes.iter().zip(views) {
                            let each = sequences.split(members, model.divergences(&pack, &teaching)?);
                            own.extend(members.iter().copied().zip(each));
                        }
                        Ok(())
                    })
                })?;
                for token in in_order(splitter.cluster.pool(own)?).into_iter().flatten() {
                    (total, tokens) = (total + f64::from(token.divergence), tokens + 1);
                }
            }
        }
        let divergence = total / f64::from(tokens);
        Ok(Some(Evaluation { core: ("closeness", -divergence), others: vec![("divergence", divergence)] }))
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
        self.actor.model.flops.linear() + self.teacher.model.flops.linear()
    }
}
