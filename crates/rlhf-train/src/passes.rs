//! Splits episodes among the workers and then into passes, and runs a model over them.

use std::sync::Arc;

use anyhow::Result;
use rlhf_data::{Episode, PolicyStats};
use rlhf_dist::interrupt;
use rlhf_model::{Cluster, Limits, Model, Pack, Sequence, TokenStats, micro_batches};
use rlhf_track::console::Bar;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// `[episodes][tokens]`. An episode's entry is empty where nothing was computed.
pub type Column<T> = Vec<Vec<T>>;
/// The indices of some of a batch's episodes, and then each of those with its tokens' results.
type Wanted<'a> = (&'a [Episode], &'a [usize]);
type Each<T> = Vec<(usize, Vec<T>)>;

/// Some episodes as plugins and passes take them: `[tokens]` arrays, with the episodes end to end.
pub struct Flat {
    pub members: Vec<usize>,
    /// `[members + 1]`
    pub offsets: Vec<usize>,
    /// `[tokens]`
    pub mask: Vec<bool>,
}

impl Flat {
    pub fn all(masks: &Column<bool>) -> Self {
        Self::of(masks, &Vec::from_iter(0..masks.len()))
    }

    pub fn of(masks: &Column<bool>, members: &[usize]) -> Self {
        let (mut offsets, mut mask) = (vec![0], Vec::new());
        for &member in members {
            mask.extend(&masks[member]);
            offsets.push(mask.len());
        }
        Self { members: members.into(), offsets, mask }
    }

    pub fn gather(&self, column: &Column<f32>) -> Vec<f32> {
        self.gather_by(column, |&value| value)
    }

    pub fn gather_by<T>(&self, column: &Column<T>, field: impl Fn(&T) -> f32) -> Vec<f32> {
        self.members.iter().flat_map(|&member| &column[member]).map(field).collect()
    }

    /// A `[tokens]` array as one `Vec` for each member.
    pub fn split<T: Clone>(&self, flat: &[T]) -> Vec<Vec<T>> {
        self.offsets.windows(2).map(|span| flat[span[0]..span[1]].to_vec()).collect()
    }
}

pub struct Splitter {
    pub limits: Limits,
    pub cluster: Arc<Cluster>,
}

impl Splitter {
    /// This rank's passes over the episodes at `indices`.
    pub fn passes(&self, episodes: &[Episode], indices: &[usize]) -> Result<Vec<Vec<usize>>> {
        let work: Vec<_> = sequences(episodes, indices).iter().map(|each| (each.prompt, each.response.len())).collect();
        let own = self.cluster.own(&work, self.cluster.ranks.sequence, self.limits.tokens)?;
        let own: Vec<usize> = own.into_iter().map(|at| indices[at]).collect();
        let positions = micro_batches(&sequences(episodes, &own), self.limits);
        Ok(positions.into_iter().map(|pass| pass.into_iter().map(|position| own[position]).collect()).collect())
    }

    pub fn pack(&self, episodes: &[Episode], members: &[usize]) -> Result<Pack> {
        Pack::new(&sequences(episodes, members), self.limits.share_prefixes)
    }

    /// Runs `pass` over the episodes at `indices`. Every rank gets each index with its tokens' results.
    pub fn evaluate<T: Serialize + DeserializeOwned>(
        &self,
        model: &Model,
        (episodes, indices): Wanted,
        label: &str,
        pass: impl Fn(&Model, &Pack) -> Result<Vec<T>>,
    ) -> Result<Each<T>> {
        if indices.is_empty() {
            return Ok(Vec::new());
        }
        let (passes, mut results) = (self.passes(episodes, indices)?, Vec::new());
        let bar = Bar::new(label, passes.iter().map(Vec::len).sum());
        model.together(|| {
            for members in passes {
                interrupt::check()?;
                let mut outputs = pass(model, &self.pack(episodes, &members)?)?.into_iter();
                bar.advance(members.len());
                results.extend(
                    members.into_iter().map(|at| (at, outputs.by_ref().take(episodes[at].tokens.len()).collect())),
                );
            }
            Ok(())
        })?;
        self.cluster.pool(results)
    }

    /// [`evaluate`](Self::evaluate) for a policy's view of each token.
    pub fn describe(&self, policy: &Model, wanted: Wanted, temperature: f64, label: &str) -> Result<Each<PolicyStats>> {
        self.evaluate(policy, wanted, label, |model, pack| {
            Ok(policy_stats(&model.token_stats(pack, temperature as f32)?))
        })
    }
}

pub fn policy_stats(stats: &[TokenStats]) -> Vec<PolicyStats> {
    let of = |&TokenStats { log_prob, entropy, sum_pi_squared, .. }| PolicyStats { log_prob, entropy, sum_pi_squared };
    stats.iter().map(of).collect()
}

pub fn log_probs(stats: &[PolicyStats]) -> Vec<f32> {
    stats.iter().map(|stats| stats.log_prob).collect()
}

fn sequences<'a>(episodes: &'a [Episode], indices: &[usize]) -> Vec<Sequence<'a>> {
    indices
        .iter()
        .map(|&at| Sequence { prompt: &episodes[at].example.prompt, response: &episodes[at].tokens })
        .collect()
}
