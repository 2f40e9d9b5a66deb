//! Learning from preference pairs, as TRL's `DPOTrainer` and `RewardTrainer` do. Each side of a pair gets one score,
//! and a plugin computes the pair's loss. A policy's score is the sum of its log-probabilities, and a reward model's
//! score is its output at the last token.

use std::collections::HashMap;

use anyhow::Result;
use rlhf_core::Pair;
use rlhf_data::{Batch, Episode, RandomStream};
use rlhf_host::{Instance, PreferenceOutput};
use rlhf_model::{Model, PackedBatch, Sequence};
use rlhf_track::StepContext;
use rlhf_track::statistics::mean;

use crate::learner::{Learner, LossTotals, UpdateLimits};
use crate::micro_batcher::{Sequences, in_batch_order};
use crate::objective::{Evaluation, Objective, StepHealth, ValidationChunks};

pub struct Preference {
    actor: Learner,
    loss: Instance,
    scorer: PairScorer,
    reference: Option<Model>,
    /// The reference model's scores of the two sides of each row, which never change. The first map is for the training
    /// data, and the second for the validation data.
    reference_scores: [HashMap<usize, [f64; 2]>; 2],
    seed: u64,
}

/// The kind of model that scores each side.
#[derive(Clone, Copy)]
pub enum PairScorer {
    Policy,
    /// As in transformers, the score is read at the last token that is not `pad`.
    RewardModel {
        pad: u32,
    },
}

impl PairScorer {
    /// For a reward model, each episode's tokens up to the one at which the score is read. A policy needs none.
    fn inputs(self, episodes: &[Episode]) -> Vec<Vec<u32>> {
        let Self::RewardModel { pad } = self else { return Vec::new() };
        let input = |episode: &Episode| {
            let mut tokens = [&episode.example.prompt[..], &episode.tokens].concat();
            tokens.truncate(tokens.iter().rposition(|&token| token != pad).unwrap_or(0) + 1);
            tokens
        };
        episodes.iter().map(input).collect()
    }

    /// The sequences to run. A side's score is the sum of its sequence's outputs.
    fn sequences<'a>(self, episodes: &'a [Episode], inputs: &'a [Vec<u32>]) -> Sequences<'a> {
        match self {
            Self::Policy => Sequences { unit_size: 2, ..Sequences::masked(episodes) },
            Self::RewardModel { .. } => {
                let all = inputs.iter().map(|tokens| Sequence::last_position(tokens)).collect();
                Sequences { all, masks: None, unit_size: 2, routes: None, turns: Vec::new() }
            }
        }
    }

    fn outputs(self, model: &Model, pack: &PackedBatch) -> Result<Vec<f32>> {
        match self {
            Self::Policy => Ok(model.token_stats(pack, 1.0)?.iter().map(|stats| stats.log_prob).collect()),
            Self::RewardModel { .. } => model.values(pack),
        }
    }
}

impl Preference {
    pub fn new(actor: Learner, loss: Instance, scorer: PairScorer, reference: Option<Model>, seed: u64) -> Self {
        Self { actor, loss, scorer, reference, reference_scores: Default::default(), seed }
    }

    /// The batch's pairs, with everything filled in except the scores of the model that is trained.
    fn pairs(&mut self, episodes: &[Episode], sequences: &Sequences, is_validation: bool) -> Result<Vec<Pair>> {
        let reference_scores = &mut self.reference_scores[usize::from(is_validation)];
        let row = |index: usize| episodes[index].example.index;
        if let Some(reference) = &self.reference {
            let wanted: Vec<usize> =
                (0..episodes.len()).filter(|&index| !reference_scores.contains_key(&row(index))).collect();
            let outputs = |model: &Model, pack: &PackedBatch| self.scorer.outputs(model, pack);
            for (index, outputs) in self.actor.batcher.outputs(reference, sequences, &wanted, "reference", outputs)? {
                reference_scores.entry(row(index)).or_default()[index % 2] = sum(&outputs);
            }
        }
        let pair = |index: usize| {
            let mut pair = Pair::default();
            let [chosen, rejected] = reference_scores.get(&row(index)).copied().unwrap_or_default();
            pair.chosen.reference = chosen;
            pair.rejected.reference = rejected;
            pair.chosen.length = sequences.output_count(index);
            pair.rejected.length = sequences.output_count(index + 1);
            pair.margin = episodes[index].example.row.margin.unwrap_or(0.0);
            pair
        };
        Ok((0..episodes.len()).step_by(2).map(pair).collect())
    }
}

impl Objective for Preference {
    fn step(&mut self, batch: &Batch, limits: UpdateLimits, step: &mut StepContext) -> Result<Option<StepHealth>> {
        let inputs = self.scorer.inputs(&batch.episodes);
        let sequences = self.scorer.sequences(&batch.episodes, &inputs).with_routes(&batch.routes);
        step.enter("ref")?;
        let pairs = self.pairs(&batch.episodes, &sequences, false)?;

        let Self { actor, loss, scorer, seed, .. } = self;
        let mini_batches =
            actor.mini_batches_in_units(batch, 2, RandomStream::MiniBatches.key(*seed, step.number, 0, 0));
        let updates = actor.train_step(&mini_batches, limits, step, |actor, mini_batch, bar| {
            let pair_weight = 2.0 / mini_batch.len() as f64;
            let micro_batches = actor.batcher.micro_batches(&sequences, mini_batch)?;
            actor.accumulate(&micro_batches, bar, |members, gradients, totals| {
                // This computes the loss from the model's outputs, and returns its derivative for each output.
                let mut derivatives = |outputs: Vec<f32>| {
                    let scored = with_scores(&pairs, members, &sequences.split(members, outputs));
                    let results = loss.compare(&scored)?;
                    for (pair, result) in scored.iter().zip(&results) {
                        add_pair_metrics(pair, result, *scorer, pair_weight, totals);
                    }
                    let mut d_outputs = Vec::new();
                    for (d_score, &index) in results.iter().flat_map(|result| result.derivatives).zip(members) {
                        d_outputs
                            .extend(std::iter::repeat_n(pair_weight as f32 * d_score, sequences.output_count(index)));
                    }
                    anyhow::Ok(d_outputs)
                };
                let pack = actor.batcher.pack_for_policy(&sequences, members)?;
                if let PairScorer::RewardModel { .. } = scorer {
                    let pass = actor.model.value_pass(&pack)?;
                    let d_scores = derivatives(pass.values.clone())?;
                    return pass.backward(&d_scores, gradients);
                }
                let pass = actor.model.policy_pass(&pack, 1.0)?;
                let d_log_probs = derivatives(pass.stats.iter().map(|stats| stats.log_prob).collect())?;
                pass.backward(&d_log_probs, &vec![0.0; d_log_probs.len()], gradients)
            })
        })?;
        Ok(Some(StepHealth::without_kl(updates)))
    }

    /// A tie counts as half right, so that a model that cannot tell the sides apart scores at chance.
    fn evaluate(&mut self, chunks: ValidationChunks) -> Result<Option<Evaluation>> {
        let mut losses: Vec<f64> = Vec::new();
        let mut margins = Vec::new();
        let mut length_gaps = Vec::new();
        while let Some(episodes) = chunks(&self.actor.model)? {
            let inputs = self.scorer.inputs(&episodes);
            let sequences = self.scorer.sequences(&episodes, &inputs);
            let pairs = self.pairs(&episodes, &sequences, true)?;
            let all = sequences.indices();
            let outputs = |model: &Model, pack: &PackedBatch| self.scorer.outputs(model, pack);
            let outputs = self.actor.batcher.outputs(&self.actor.model, &sequences, &all, "validating", outputs)?;
            for result in self.loss.compare(&with_scores(&pairs, &all, &in_batch_order(outputs)))? {
                losses.push(result.loss.into());
                margins.push(f64::from(result.rewards[0] - result.rewards[1]));
            }
            let length = |episode: &Episode| (episode.example.prompt.len() + episode.tokens.len()) as f64;
            length_gaps.extend(episodes.chunks(2).map(|pair| length(&pair[0]) - length(&pair[1])));
        }
        let wins = |gaps: &[f64]| {
            mean(gaps.iter().map(|&gap| if gap == 0.0 { 0.5 } else { f64::from(gap > 0.0) }).collect::<Vec<_>>())
        };
        let others = vec![
            ("loss", mean(&losses)),
            ("margin", mean(&margins)),
            ("length_correlation", cosine(&margins, &length_gaps)),
            ("longer_acc", wins(&length_gaps)),
        ];
        Ok(Some(Evaluation { core: ("acc", wins(&margins)), others }))
    }

    fn plugins(&mut self) -> Vec<(&'static str, &mut Instance)> {
        vec![("preference_loss", &mut self.loss)]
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
        self.actor.model.flops.linear() + self.reference.as_ref().map_or(0, |model| model.flops.linear())
    }
}

/// The pairs that `members` belong to, with scores from the members' `outputs`.
fn with_scores(pairs: &[Pair], members: &[usize], outputs: &[Vec<f32>]) -> Vec<Pair> {
    let scored = |(sides, outputs): (&[usize], &[Vec<f32>])| {
        let mut pair = pairs[sides[0] / 2];
        pair.chosen.score = sum(&outputs[0]);
        pair.rejected.score = sum(&outputs[1]);
        pair
    };
    members.chunks(2).zip(outputs.chunks(2)).map(scored).collect()
}

/// Adds one pair to the loss and to the metrics, which have TRL's names. As in TRL, a tie counts as wrong here.
fn add_pair_metrics(
    pair: &Pair,
    result: &PreferenceOutput,
    scorer: PairScorer,
    pair_weight: f64,
    totals: &mut LossTotals,
) {
    let [chosen, rejected] = result.rewards.map(f64::from);
    totals.loss += pair_weight * f64::from(result.loss);
    totals.metrics.add("rewards/chosen", pair_weight * chosen);
    totals.metrics.add("rewards/rejected", pair_weight * rejected);
    totals.metrics.add("rewards/margins", pair_weight * (chosen - rejected));
    totals.metrics.add("rewards/accuracies", pair_weight * f64::from(chosen > rejected));
    if let PairScorer::Policy = scorer {
        totals.metrics.add("logps/chosen", pair_weight * pair.chosen.score);
        totals.metrics.add("logps/rejected", pair_weight * pair.rejected.score);
    }
}

fn sum(outputs: &[f32]) -> f64 {
    outputs.iter().copied().map(f64::from).sum()
}

/// The cosine similarity of two vectors, or 0 if either is zero. For differences within pairs, it equals the
/// correlation of the two quantities after each pair's mean is subtracted.
fn cosine(a: &[f64], b: &[f64]) -> f64 {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt().max(f64::MIN_POSITIVE)
}
