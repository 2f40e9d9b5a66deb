//! Splits a batch among the workers and then into passes, and runs a model over them.

use std::sync::Arc;

use anyhow::Result;
use rlhf_data::{Detail, Episode, PolicyStats};
use rlhf_dist::interrupt;
use rlhf_model::{Cluster, Limits, Model, Pack, Sequence, TokenStats, micro_batches_in_runs};
use rlhf_track::console::Bar;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::columns::Flat;
use crate::loss::count;

/// The indices of some of a batch's sequences, and then each of those with its result.
type Wanted<'a> = (&'a Sequences<'a>, &'a [usize]);
type Each<T> = Vec<(usize, T)>;

/// A batch as a model reads it.
pub struct Sequences<'a> {
    pub all: Vec<Sequence<'a>>,
    /// For each, the tokens whose outputs are wanted, unless all are.
    pub masks: Option<Vec<&'a [bool]>>,
    /// So many neighbours stay together, on one worker and in one pass.
    pub run: usize,
}

impl<'a> Sequences<'a> {
    pub fn of(episodes: &'a [Episode]) -> Self {
        let all = episodes.iter().map(|each| Sequence { prompt: &each.example.prompt, response: &each.tokens });
        Self { all: all.collect(), masks: None, run: 1 }
    }

    /// With outputs only for the tokens that are trained on.
    pub fn trained(episodes: &'a [Episode]) -> Self {
        Self { masks: Some(episodes.iter().map(|episode| &episode.mask[..]).collect()), ..Self::of(episodes) }
    }

    pub fn outputs(&self, at: usize) -> usize {
        self.masks.as_ref().map_or(self.all[at].response.len(), |masks| count(masks[at]))
    }

    /// The outputs of a pass over `members`, as one `Vec` for each.
    pub fn split<T>(&self, members: &[usize], outputs: Vec<T>) -> Vec<Vec<T>> {
        let mut outputs = outputs.into_iter();
        members.iter().map(|&at| outputs.by_ref().take(self.outputs(at)).collect()).collect()
    }

    /// The outputs of `members`, none of which is masked.
    pub fn flat(&self, members: &[usize]) -> Flat {
        Flat::with(members, |at| vec![true; self.outputs(at)])
    }

    pub fn indices(&self) -> Vec<usize> {
        (0..self.all.len()).collect()
    }

    fn some(&self, indices: &[usize]) -> Vec<Sequence<'a>> {
        indices.iter().map(|&at| self.all[at]).collect()
    }
}

pub struct Splitter {
    pub limits: Limits,
    pub cluster: Arc<Cluster>,
}

impl Splitter {
    /// This rank's passes over the sequences at `indices`.
    pub fn passes(&self, sequences: &Sequences, indices: &[usize]) -> Result<Vec<Vec<usize>>> {
        let runs: Vec<&[usize]> = indices.chunks(sequences.run).collect();
        let length = |run: &[usize]| run.iter().map(|&at| sequences.all[at].response.len()).sum();
        let work: Vec<_> = runs.iter().map(|run| (sequences.all[run[0]].prompt, length(run))).collect();
        let own = self.cluster.own(&work, self.cluster.ranks.workers, self.limits.tokens)?;
        let own: Vec<usize> = own.into_iter().flat_map(|at| runs[at]).copied().collect();
        let positions = micro_batches_in_runs(&sequences.some(&own), sequences.run, self.limits);
        Ok(positions.into_iter().map(|pass| pass.into_iter().map(|position| own[position]).collect()).collect())
    }

    pub fn pack(&self, sequences: &Sequences, members: &[usize]) -> Result<Pack> {
        let mut pack = Pack::new(&sequences.some(members), self.limits.share_prefixes)?;
        if let Some(masks) = &sequences.masks {
            pack.keep_outputs(&members.iter().flat_map(|&at| masks[at]).copied().collect::<Vec<_>>());
        }
        Ok(pack)
    }

    /// Runs `pass` over the sequences at `indices`. Every rank gets each index with its tokens' results.
    pub fn evaluate(
        &self,
        model: &Model,
        wanted: Wanted,
        label: &str,
        pass: impl Fn(&Model, &Pack) -> Result<Vec<f32>>,
    ) -> Result<Each<Vec<f32>>> {
        self.run(model, wanted, label, pass, |outputs| outputs)
    }

    /// The same for a policy's view of each token.
    pub fn describe(
        &self,
        policy: &Model,
        wanted: Wanted,
        (temperature, detail): (f64, Detail),
        label: &str,
    ) -> Result<Each<PolicyStats>> {
        let pass = |model: &Model, pack: &Pack| model.token_stats(pack, temperature as f32);
        self.run(policy, wanted, label, pass, |stats| policy_stats(&stats, detail))
    }

    fn run<T, Kept: Serialize + DeserializeOwned>(
        &self,
        model: &Model,
        (sequences, indices): Wanted,
        label: &str,
        pass: impl Fn(&Model, &Pack) -> Result<Vec<T>>,
        keep: impl Fn(Vec<T>) -> Kept,
    ) -> Result<Each<Kept>> {
        if indices.is_empty() {
            return Ok(Vec::new());
        }
        let passes = self.passes(sequences, indices)?;
        let mut results = Vec::new();
        let bar = Bar::new(label, passes.iter().map(Vec::len).sum());
        model.together(|| {
            for members in passes {
                interrupt::check()?;
                let outputs = sequences.split(&members, pass(model, &self.pack(sequences, &members)?)?);
                bar.advance(members.len());
                results.extend(members.into_iter().zip(outputs.into_iter().map(&keep)));
            }
            Ok(())
        })?;
        self.cluster.pool(results)
    }
}

pub fn policy_stats(stats: &[TokenStats], detail: Detail) -> PolicyStats {
    PolicyStats::new(stats.iter().map(|it| it.of_policy()), detail)
}

/// So that sums do not depend on the passes or the ranks.
pub fn in_order<T>(mut results: Vec<(usize, T)>) -> Vec<T> {
    results.sort_by_key(|(at, _)| *at);
    results.into_iter().map(|(_, result)| result).collect()
}
