//! Learning from pairs, as TRL's `DPOTrainer` and `RewardTrainer` do. Each side gets one score, and a plugin gives the
//! pair's loss. A policy's score is the sum of its log-probabilities, and a reward model's is read at the last token.

use std::collections::HashMap;

use anyhow::Result;
use rlhf_core::Pair;
use rlhf_data::{Batch, Draws, Episode};
use rlhf_host::{Comparison, Instance};
use rlhf_model::{Model, Pack, Sequence};
use rlhf_track::Step;
use rlhf_track::statistics::mean;

use crate::learner::{Learner, Tally, UpdateLimits};
use crate::objective::{Chunks, Evaluation, Health, Objective};
use crate::passes::{Sequences, in_order};

pub struct Preference {
    actor: Learner,
    loss: Instance,
    scorer: Scorer,
    reference: Option<Model>,
    /// The reference's score of each row's two sides, in training and in validation. They never change.
    known: [HashMap<usize, [f64; 2]>; 2],
    seed: u64,
}

#[derive(Clone, Copy)]
pub enum Scorer {
    Policy,
    /// As in transformers, it reads the last token that is not `pad`.
    RewardModel {
        pad: u32,
    },
}

impl Scorer {
    /// For a reward model, each episode's tokens as far as the one that is read.
    fn inputs(self, episodes: &[Episode]) -> Vec<Vec<u32>> {
        let Self::RewardModel { pad } = self else { return Vec::new() };
        let input = |episode: &Episode| {
            let mut tokens = [&episode.example.prompt[..], &episode.tokens].concat();
            tokens.truncate(tokens.iter().rposition(|&token| token != pad).unwrap_or(0) + 1);
            tokens
        };
        episodes.iter().map(input).collect()
    }

    /// A side's score is the sum of its outputs.
    fn sequences<'a>(self, episodes: &'a [Episode], inputs: &'a [Vec<u32>]) -> Sequences<'a> {
        match self {
            Self::Policy => Sequences { run: 2, ..Sequences::trained(episodes) },
            Self::RewardModel { .. } => {
                // An output is read at the token before its own, so one token that is never read stands after each.
                let all = inputs.iter().map(|prompt| Sequence { prompt, response: &[0] }).collect();
                Sequences { all, masks: None, run: 2 }
            }
        }
    }

    fn outputs(self, model: &Model, pack: &Pack) -> Result<Vec<f32>> {
        match self {
            Self::Policy => Ok(model.token_stats(pack, 1.0)?.iter().map(|stats| stats.log_prob).collect()),
            Self::RewardModel { .. } => model.values(pack),
        }
    }
}

impl Preference {
    pub fn new(actor: Learner, loss: Instance, scorer: Scorer, reference: Option<Model>, seed: u64) -> Self {
        Self { actor, loss, scorer, reference, known: Default::default(), seed }
    }

    /// The batch's pairs, with all but the scores of the model that learns.
    fn pairs(&mut self, episodes: &[Episode], sequences: &Sequences, is_validation: bool) -> Result<Vec<Pair>> {
        let known = &mut self.known[usize::from(is_validation)];
        let row = |at: usize| episodes[at].example.index;
        if let Some(reference) = &self.reference {
            let wanted: Vec<usize> = (0..episodes.len()).filter(|&at| !known.contains_key(&row(at))).collect();
            let outputs = |model: &Model, pack: &Pack| self.scorer.outputs(model, pack);
            for (at, outputs) in self.actor.splitter.evaluate(reference, (sequences, &wanted), "reference", outputs)? {
                known.entry(row(at)).or_default()[at % 2] = sum(&outputs);
            }
        }
        let pair = |at: usize| {
            let mut pair = Pair::default();
            [pair.chosen.reference, pair.rejected.reference] = known.get(&row(at)).copied().unwrap_or_default();
            (pair.chosen.length, pair.rejected.length) = (sequences.outputs(at), sequences.outputs(at + 1));
            pair.margin = episodes[at].example.row.margin.unwrap_or(0.0);
            pair
        };
        Ok((0..episodes.len()).step_by(2).map(pair).collect())
    }
}

impl Objective for Preference {
    fn step(&mut self, batch: &Batch, limits: UpdateLimits, step: &mut Step) -> Result<Option<Health>> {
        let inputs = self.scorer.inputs(&batch.episodes);
        let sequences = self.scorer.sequences(&batch.episodes, &inputs);
        step.enter("ref")?;
        let pairs = self.pairs(&batch.episodes, &sequences, false)?;

        let Self { actor, loss, scorer, seed, .. } = self;
        let mini_batches = actor.mini_batches_in_runs(batch, 2, Draws::MiniBatches.key(*seed, step.number, 0, 0));
        let updates = actor.learn(&mini_batches, limits, step, |actor, mini_batch, bar| {
            let share = 2.0 / mini_batch.len() as f64;
            actor.add_up(&actor.splitter.passes(&sequences, mini_batch)?, bar, |members, sums, tally| {
                let mut derivatives = |outputs: Vec<f32>| {
                    let scored = with_scores(&pairs, members, &sequences.split(members, outputs));
                    let results = loss.compare(&scored)?;
                    scored.iter().zip(&results).for_each(|(pair, result)| note(pair, result, *scorer, share, tally));
                    let slopes = results.iter().flat_map(|result| result.derivatives).zip(members);
                    anyhow::Ok(
                        slopes
                            .flat_map(|(slope, &at)| vec![share as f32 * slope; sequences.outputs(at)])
                            .collect::<Vec<_>>(),
                    )
                };
                let pack = actor.splitter.pack(&sequences, members)?;
                if let Scorer::RewardModel { .. } = scorer {
                    let pass = actor.model.value_pass(&pack)?;
                    let d_scores = derivatives(pass.values.clone())?;
                    return pass.backward(&d_scores, sums);
                }
                let pass = actor.model.policy_pass(&pack, 1.0)?;
                let d_log_probs = derivatives(pass.stats.iter().map(|stats| stats.log_prob).collect())?;
                pass.backward(&d_log_probs, &vec![0.0; d_log_probs.len()], sums)
            })
        })?;
        Ok(Some(Health::of(updates)))
    }

    /// A tie is half right, so that a model which cannot tell the sides apart is at chance.
    fn evaluate(&mut self, chunks: Chunks) -> Result<Option<Evaluation>> {
        let [mut losses, mut margins, mut length_gaps] = [const { Vec::new() }; 3];
        while let Some(episodes) = chunks(&self.actor.model)? {
            let inputs = self.scorer.inputs(&episodes);
            let sequences = self.scorer.sequences(&episodes, &inputs);
            let pairs = self.pairs(&episodes, &sequences, true)?;
            let all = sequences.indices();
            let outputs = |model: &Model, pack: &Pack| self.scorer.outputs(model, pack);
            let outputs = self.actor.splitter.evaluate(&self.actor.model, (&sequences, &all), "validating", outputs)?;
            for result in self.loss.compare(&with_scores(&pairs, &all, &in_order(outputs)))? {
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

/// The pairs of `members`, which have these outputs.
fn with_scores(pairs: &[Pair], members: &[usize], outputs: &[Vec<f32>]) -> Vec<Pair> {
    let scored = |(sides, outputs): (&[usize], &[Vec<f32>])| {
        let mut pair = pairs[sides[0] / 2];
        (pair.chosen.score, pair.rejected.score) = (sum(&outputs[0]), sum(&outputs[1]));
        pair
    };
    members.chunks(2).zip(outputs.chunks(2)).map(scored).collect()
}

/// Under TRL's names, and as there a tie is wrong.
fn note(pair: &Pair, result: &Comparison, scorer: Scorer, share: f64, tally: &mut Tally) {
    let [chosen, rejected] = result.rewards.map(f64::from);
    tally.loss += share * f64::from(result.loss);
    tally.metrics.add("rewards/chosen", share * chosen);
    tally.metrics.add("rewards/rejected", share * rejected);
    tally.metrics.add("rewards/margins", share * (chosen - rejected));
    tally.metrics.add("rewards/accuracies", share * f64::from(chosen > rejected));
    if let Scorer::Policy = scorer {
        tally.metrics.add("logps/chosen", share * pair.chosen.score);
        tally.metrics.add("logps/rejected", share * pair.rejected.score);
    }
}

fn sum(outputs: &[f32]) -> f64 {
    outputs.iter().copied().map(f64::from).sum()
}

/// Of gaps within pairs, this is the correlation of the two measures once each pair's mean is taken away. It is 0 if
/// either never varies.
fn cosine(a: &[f64], b: &[f64]) -> f64 {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt().max(f64::MIN_POSITIVE)
}
