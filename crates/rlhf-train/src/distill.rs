//! Distillation: the loss is a divergence from a teacher's next-token distribution, over the whole vocabulary, at each
//! token of a response (Agarwal et al. 2023, arXiv:2306.13649). No gradient flows through the sampling.

use anyhow::{Context, Result};
use rlhf_data::{Batch, RandomStream};
use rlhf_dist::interrupt;
use rlhf_model::{Divergence, Model, PackedBatch, TeacherFeatures};
use rlhf_track::StepContext;

use crate::learner::{Learner, UpdateLimits};
use crate::loss::weighted;
use crate::micro_batcher::{MicroBatcher, Sequences, in_batch_order};
use crate::objective::{Evaluation, Objective, StepHealth, ValidationChunks};

pub struct Distill {
    pub actor: Learner,
    pub teacher: Teacher,
    pub seed: u64,
}

pub struct Teacher {
    pub model: Model,
    pub divergence: Divergence,
    /// The temperature of both the teacher's and the student's distribution.
    pub temperature: f32,
}

impl Teacher {
    /// Runs the teacher on each micro-batch, and then calls `work` with the student's packed batches and the teacher's
    /// features for them. Ranks that shard the teacher all-gather its blocks together, so all of the teacher's forward
    /// passes must come before the student's.
    fn with_features<T>(
        &self,
        batcher: &MicroBatcher,
        sequences: &Sequences,
        micro_batches: &[Vec<usize>],
        work: impl FnOnce(Vec<(PackedBatch, TeacherFeatures)>) -> Result<T>,
    ) -> Result<T> {
        let run_teacher = |members: &Vec<usize>| {
            interrupt::check()?;
            let mut pack = batcher.pack(sequences, members)?;
            let features = self.model.teacher_features(&pack, self.divergence, self.temperature)?;
            sequences.replay_routes(members, &mut pack);
            anyhow::Ok((pack, features))
        };
        let inputs = self.model.in_lockstep(|| micro_batches.iter().map(run_teacher).collect())?;
        self.model.in_lockstep(|| work(inputs))
    }
}

impl Objective for Distill {
    fn step(&mut self, batch: &Batch, limits: UpdateLimits, step: &mut StepContext) -> Result<Option<StepHealth>> {
        let all = batch.sequences();
        let sequences = Sequences::masked(&all).with_routes(&batch.routes);
        let mini_batches = self.actor.mini_batches(batch, RandomStream::MiniBatches.key(self.seed, step.number, 0, 0));
        let updates = self.actor.train_step(&mini_batches, limits, step, |actor, mini_batch, bar| {
            let aggregator = actor.aggregator(&sequences.flatten(mini_batch));
            let micro_batches = actor.batcher.micro_batches(&sequences, mini_batch)?;
            self.teacher.with_features(&actor.batcher, &sequences, &micro_batches, |inputs| {
                let mut inputs = inputs.into_iter();
                actor.accumulate(&micro_batches, bar, |members, gradients, totals| {
                    let (pack, features) = inputs.next().context("a micro-batch is missing")?;
                    let flat = sequences.flatten(members);
                    let weights = aggregator.weights(&flat.offsets, &flat.mask);
                    let tokens = actor.model.distill(&pack, &features, &weights, gradients)?;
                    let (divergences, entropies): (Vec<f32>, Vec<f32>) =
                        tokens.iter().map(|token| (token.divergence, token.entropy)).unzip();
                    totals.loss += weighted(&weights, &divergences).sum::<f64>();
                    totals.metrics.add("actor/entropy", aggregator.token_mean(entropies, &flat.mask));
                    Ok(())
                })
            })
        })?;
        Ok(Some(StepHealth::without_kl(updates)))
    }

    /// The divergence is a mean over all held-out tokens.
    fn evaluate(&mut self, chunks: ValidationChunks) -> Result<Option<Evaluation>> {
        let Learner { model, batcher, .. } = &self.actor;
        let mut total = 0.0;
        let mut tokens = 0;
        while let Some(episodes) = chunks(&self.actor.model)? {
            let sequences = Sequences::masked(&episodes);
            // The teacher's features are held in memory, so only a mini-batch is evaluated at a time.
            for part in sequences.indices().chunks(self.actor.mini_batch_size()) {
                let micro_batches = batcher.micro_batches(&sequences, part)?;
                let mut local = Vec::new();
                self.teacher.with_features(batcher, &sequences, &micro_batches, |inputs| {
                    model.in_lockstep(|| {
                        for (members, (pack, features)) in micro_batches.iter().zip(inputs) {
                            let divergences = sequences.split(members, model.divergences(&pack, &features)?);
                            local.extend(members.iter().copied().zip(divergences));
                        }
                        Ok(())
                    })
                })?;
                for token in in_batch_order(batcher.cluster.all_gather(local)?).into_iter().flatten() {
                    total += f64::from(token.divergence);
                    tokens += 1;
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
