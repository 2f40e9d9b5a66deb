//! Divides sequences among the data-parallel workers and into micro-batches, and runs a model over them.

use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;
use rlhf_data::{Episode, PolicyStats, StatsLevel, Tokenizer, TurnSpan};
use rlhf_dist::interrupt;
use rlhf_model::{
    BatchLimits, Cluster, Model, PackedBatch, RouteTable, Sequence, TokenMask, TokenStats, micro_batches_in_units,
};
use rlhf_track::console::Bar;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::columns::FlatBatch;
use crate::loss::count_unmasked;

/// Results for some sequences of a batch, each with the index of its sequence.
type Indexed<T> = Vec<(usize, T)>;

/// The sequences of a batch, in the form that a model reads.
pub struct Sequences<'a> {
    pub all: Vec<Sequence<'a>>,
    /// For each sequence, the response tokens that need an output. `None` selects all of them.
    pub masks: Option<Vec<&'a [bool]>>,
    /// This many consecutive sequences always stay together, on one worker and in one micro-batch.
    pub unit_size: usize,
    /// The experts that the sampler chose, which the policy's forward passes replay.
    pub routes: Option<&'a Arc<RouteTable>>,
    /// The turns of each sequence, whose grammars restrict a language model's distribution. It is empty where the model
    /// imitates stored text, and so must also learn the tokens that a grammar forced.
    pub turns: Vec<&'a [TurnSpan]>,
}

impl<'a> Sequences<'a> {
    /// Sequences with an output for every response token.
    pub fn new(episodes: &'a [Episode]) -> Self {
        let all =
            episodes.iter().map(|episode| Sequence { prompt: &episode.example.prompt, response: &episode.tokens });
        let turns = episodes.iter().map(|episode| &episode.turns[..]).collect();
        Self { all: all.collect(), masks: None, unit_size: 1, routes: None, turns }
    }

    /// Sequences with outputs only for the tokens that are trained on.
    pub fn masked(episodes: &'a [Episode]) -> Self {
        let masks = Some(episodes.iter().map(|episode| &episode.mask[..]).collect());
        Self { masks, turns: Vec::new(), ..Self::new(episodes) }
    }

    pub fn with_routes(self, routes: &'a Arc<RouteTable>) -> Self {
        Self { routes: Some(routes), ..self }
    }

    pub fn output_count(&self, index: usize) -> usize {
        match &self.masks {
            Some(masks) => count_unmasked(masks[index]),
            None => self.all[index].response.len(),
        }
    }

    /// Splits the outputs of a micro-batch into a list for each of its `members`.
    pub fn split<T>(&self, members: &[usize], outputs: Vec<T>) -> Vec<Vec<T>> {
        let mut outputs = outputs.into_iter();
        members.iter().map(|&index| outputs.by_ref().take(self.output_count(index)).collect()).collect()
    }

    /// The layout of the outputs of `members`. Masked tokens have no outputs, so its mask is all true.
    pub fn flatten(&self, members: &[usize]) -> FlatBatch {
        FlatBatch::from_fn(members, |index| vec![true; self.output_count(index)])
    }

    pub fn indices(&self) -> Vec<usize> {
        (0..self.all.len()).collect()
    }

    /// Makes a packed batch of `members` replay the sampler's routes. Only the policy may then run on it.
    pub fn replay_routes(&self, members: &[usize], pack: &mut PackedBatch) {
        if let Some(routes) = self.routes {
            pack.replay_routes(&self.select(members), routes);
        }
    }

    /// Gives a packed batch of `members` the masks that their constrained turns were sampled under.
    fn constrain(&self, members: &[usize], tokenizer: &Tokenizer, pack: &mut PackedBatch) -> Result<()> {
        let is_constrained = |turns: &&[TurnSpan]| turns.iter().any(|turn| turn.grammar.is_some());
        if !members.iter().any(|&index| self.turns.get(index).is_some_and(is_constrained)) {
            return Ok(());
        }
        let masks_of = |&index: &usize| {
            let response = self.all[index].response;
            let mut masks = vec![None; response.len()];
            for turn in self.turns[index] {
                if let Some(grammar) = &turn.grammar {
                    masks.splice(
                        turn.tokens(),
                        tokenizer.grammar_masks(grammar, &response[turn.tokens()])?.into_iter().map(Some),
                    );
                }
            }
            Ok(masks)
        };
        let masks: Vec<Vec<Option<TokenMask>>> = members.par_iter().map(masks_of).collect::<Result<_>>()?;
        pack.constrain(masks.into_iter().flatten().collect());
        Ok(())
    }

    fn select(&self, indices: &[usize]) -> Vec<Sequence<'a>> {
        indices.iter().map(|&index| self.all[index]).collect()
    }
}

/// Forms one model's micro-batches.
pub struct MicroBatcher {
    pub limits: BatchLimits,
    pub cluster: Arc<Cluster>,
    pub tokenizer: Arc<Tokenizer>,
}

impl MicroBatcher {
    /// Divides the sequences at `indices` among the workers, and returns the members of this worker's micro-batches.
    pub(crate) fn micro_batches(&self, sequences: &Sequences, indices: &[usize]) -> Result<Vec<Vec<usize>>> {
        let units: Vec<&[usize]> = indices.chunks(sequences.unit_size).collect();
        let response_len = |unit: &[usize]| unit.iter().map(|&index| sequences.all[index].response.len()).sum();
        let work: Vec<_> = units.iter().map(|unit| (sequences.all[unit[0]].prompt, response_len(unit))).collect();
        let local_units = self.cluster.local_indices(&work, self.cluster.ranks.workers, self.limits.tokens)?;
        let local: Vec<usize> = local_units.into_iter().flat_map(|unit| units[unit]).copied().collect();
        let mut micro_batches = micro_batches_in_units(&sequences.select(&local), sequences.unit_size, self.limits);
        for member in micro_batches.iter_mut().flatten() {
            *member = local[*member];
        }
        Ok(micro_batches)
    }

    /// Packs a micro-batch for a model other than the policy.
    pub(crate) fn pack(&self, sequences: &Sequences, members: &[usize]) -> Result<PackedBatch> {
        let mut pack = PackedBatch::new(&sequences.select(members), self.limits.share_prefixes)?;
        if let Some(masks) = &sequences.masks {
            pack.keep_outputs(&Vec::from_iter(members.iter().flat_map(|&index| masks[index]).copied()));
        }
        Ok(pack)
    }

    /// Packs a micro-batch for the policy, with the sampler's routes and masks.
    pub(crate) fn pack_for_policy(&self, sequences: &Sequences, members: &[usize]) -> Result<PackedBatch> {
        let mut pack = self.pack(sequences, members)?;
        sequences.replay_routes(members, &mut pack);
        sequences.constrain(members, &self.tokenizer, &mut pack)?;
        Ok(pack)
    }

    /// Runs `forward` over the sequences at `indices`, without route replay. Every rank gets the outputs of every
    /// sequence. `label` names the progress bar.
    pub(crate) fn outputs(
        &self,
        model: &Model,
        sequences: &Sequences,
        indices: &[usize],
        label: &str,
        forward: impl Fn(&Model, &PackedBatch) -> Result<Vec<f32>>,
    ) -> Result<Indexed<Vec<f32>>> {
        self.run(model, sequences, indices, label, |members| {
            let outputs = forward(model, &self.pack(sequences, members)?)?;
            Ok(sequences.split(members, outputs))
        })
    }

    /// Like [`outputs`](Self::outputs), for a language model's token stats. It replays any routes of `sequences`.
    pub(crate) fn token_stats(
        &self,
        model: &Model,
        sequences: &Sequences,
        indices: &[usize],
        temperature: f64,
        level: StatsLevel,
        label: &str,
    ) -> Result<Indexed<PolicyStats>> {
        self.run(model, sequences, indices, label, |members| {
            let stats = model.token_stats(&self.pack_for_policy(sequences, members)?, temperature as f32)?;
            Ok(sequences.split(members, stats).iter().map(|stats| policy_stats(stats, level)).collect())
        })
    }

    /// Calls `forward` on each local micro-batch, for a result for each of its members, and all-gathers the results.
    fn run<T: Serialize + DeserializeOwned>(
        &self,
        model: &Model,
        sequences: &Sequences,
        indices: &[usize],
        label: &str,
        forward: impl Fn(&[usize]) -> Result<Vec<T>>,
    ) -> Result<Indexed<T>> {
        if indices.is_empty() {
            return Ok(Vec::new());
        }
        let micro_batches = self.micro_batches(sequences, indices)?;
        let mut results = Vec::new();
        let bar = Bar::new(label, micro_batches.iter().map(Vec::len).sum());
        model.in_lockstep(|| {
            for members in micro_batches {
                interrupt::check()?;
                let outputs = forward(&members)?;
                bar.advance(members.len());
                results.extend(members.into_iter().zip(outputs));
            }
            Ok(())
        })?;
        self.cluster.all_gather(results)
    }
}

pub fn policy_stats(stats: &[TokenStats], level: StatsLevel) -> PolicyStats {
    PolicyStats::new(stats.iter().map(|token| token.of_policy()), level)
}

/// Sorts results by the index of their sequence, so that sums over them do not depend on the micro-batches or ranks.
pub fn in_batch_order<T>(mut results: Indexed<T>) -> Vec<T> {
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
