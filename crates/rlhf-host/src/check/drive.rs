//! Calls a plugin of any kind on a case's rows, as the trainer would.

use std::hint::black_box;

use anyhow::{Result, ensure};
use rlhf_core::{AdvantageBatch, Cluster, LossBatch, Needs, Pair, Plan, Response, Work};

use super::cases::{COMPONENTS, Row};
use crate::{Instance, Kind};

/// The length of the run that a controller is told of.
const STEPS: usize = 12;

/// What a plugin gave.
#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    /// For each row, all of its outputs.
    pub rows: Vec<Vec<f64>>,
    /// Outputs for the batch as a whole. For a KL or a loss the first is the value, and `rows` are its derivatives.
    pub totals: Vec<f64>,
}

/// `round` numbers the calls on one instance from 0.
pub fn drive(plugin: &mut Instance, rows: &[Row], round: usize) -> Result<Outcome> {
    let mut outcome = Outcome::default();
    match plugin.descriptor().kind {
        Kind::Reward => {
            let truths = [Some("18"), Some("A"), Some("[18]"), None];
            let truth = truths.into_iter().find(|&truth| plugin.check_truth(truth).is_ok()).unwrap_or(truths[0]);
            for row in rows {
                let scored = plugin.score(&response(row, truth))?;
                outcome
                    .rows
                    .push([scored.score].into_iter().chain(scored.details.iter().map(|(_, value)| value)).collect());
            }
        }
        Kind::Shaper => {
            for row in rows {
                let mut rewards = row.rewards.clone();
                plugin.shape(&response(row, Some("18")), &mut rewards)?;
                outcome.rows.push(widen(&rewards));
            }
        }
        Kind::Advantage => outcome.rows = estimate(plugin, rows)?,
        Kind::Kl => {
            let flat = Flat::new(rows, rows);
            let tokens = flat.unchanged_by(|| plugin.divergence(&flat.log_probs, &flat.old_log_probs))?;
            outcome =
                Outcome { rows: flat.split(&tokens.derivatives), totals: vec![widen(&tokens.values).iter().sum()] };
        }
        Kind::KlControl => {
            outcome.totals.push(plugin.coefficient(round % STEPS + 1, STEPS)?);
            plugin.observe(f64::from(rows[0].log_probs[0] - rows[0].old_log_probs[0]).abs(), rows.len())?;
        }
        Kind::PolicyLoss => {
            prepare(plugin, rows)?;
            outcome = loss(plugin, rows, rows, rows.len())?;
        }
        Kind::PreferenceLoss => {
            let pairs = plugin.compare(&rows.iter().map(pair).collect::<Vec<_>>())?;
            outcome.rows =
                pairs.iter().map(|it| widen(&[&[it.loss][..], &it.derivatives, &it.rewards].concat())).collect();
        }
        Kind::Parallel => outcome.totals = share_out(plugin, rows, round)?,
    }
    Ok(outcome)
}

/// The row as the chosen response, and its second half, under swapped models, as the rejected one.
pub fn pair(row: &Row) -> Pair {
    let mut pair = Pair::default();
    let half = row.log_probs.len() / 2;
    let sum = |log_probs: &[f32]| widen(log_probs).iter().sum();
    (pair.chosen.score, pair.chosen.reference) = (sum(&row.log_probs), sum(&row.old_log_probs));
    (pair.rejected.score, pair.rejected.reference) = (sum(&row.old_log_probs[half..]), sum(&row.log_probs[half..]));
    (pair.chosen.length, pair.rejected.length) = (row.tokens.len(), row.tokens.len() - half);
    pair.margin = row.baseline.into();
    pair
}

/// A strategy's plan for a cluster that most sizes divide, and its owners for some number of workers.
fn share_out(plugin: &mut Instance, rows: &[Row], round: usize) -> Result<Vec<f64>> {
    let mut cluster = Cluster::default();
    let mut work = Work::default();
    (cluster.ranks, cluster.ranks_per_node, cluster.query_heads, cluster.key_heads) = (192, 8, 64, 8);
    (cluster.memory_bytes, cluster.block_bytes) = (80 << 30, &[1 << 30; 33]);
    let plan = plugin.plan(&cluster, Plan::default())?;

    let (prompts, responses): (Vec<u32>, Vec<usize>) = rows.iter().map(|row| (row.group, row.tokens.len())).unzip();
    let prompt_lengths: Vec<usize> = prompts.iter().map(|&prompt| 1 + 7 * prompt as usize).collect();
    (work.workers, work.token_budget) = ([1, 2, 3, 50][round % 4], 64);
    (work.prompts, work.prompt_lengths, work.response_lengths) = (&prompts, &prompt_lengths, &responses);
    let owners = plugin.balance(&work, vec![0; rows.len()])?;
    Ok([plan.shard_ranks, plan.sequence_ranks, plan.tensor_ranks, plan.expert_ranks]
        .map(|ranks| ranks as f64)
        .into_iter()
        .chain(owners.into_iter().map(f64::from))
        .collect())
}

pub fn prepare(plugin: &mut Instance, rows: &[Row]) -> Result<()> {
    if plugin.descriptor().needs(Needs::MINI_BATCH) {
        plugin.prepare(&Flat::new(rows, rows).loss_batch())
    } else {
        Ok(())
    }
}

/// The loss and metrics of `rows`, as part of `mini_batch`, added up over calls of `size` rows.
pub fn loss(plugin: &mut Instance, rows: &[Row], mini_batch: &[Row], size: usize) -> Result<Outcome> {
    let mut outcome = Outcome::default();
    let mut totals = std::collections::BTreeMap::<String, f64>::new();
    for part in rows.chunks(size) {
        let flat = Flat::new(part, mini_batch);
        let share = flat.unchanged_by(|| plugin.loss(&flat.loss_batch()))?;
        outcome.rows.extend(flat.split(&share.gradient));
        // The empty name sorts first.
        [("", share.loss)]
            .into_iter()
            .chain(share.metrics.iter())
            .for_each(|(name, value)| *totals.entry(name.into()).or_default() += value);
    }
    Ok(Outcome { totals: totals.into_values().collect(), ..outcome })
}

fn estimate(plugin: &mut Instance, rows: &[Row]) -> Result<Vec<Vec<f64>>> {
    let flat = Flat::new(rows, rows);
    let (groups, baselines): (Vec<u32>, Vec<f32>) = rows.iter().map(|row| (row.group, row.baseline)).unzip();
    let sum_pi_squared: Vec<f32> = flat.old_log_probs.iter().map(|log_prob| (2.0 * log_prob).exp().max(0.3)).collect();
    let columns: Vec<Vec<f32>> =
        (0..COMPONENTS.len()).map(|at| rows.iter().map(|row| row.components[at]).collect()).collect();
    let components: Vec<(&str, &[f32])> = COMPONENTS.into_iter().zip(columns.iter().map(Vec::as_slice)).collect();

    let mut batch = AdvantageBatch::default();
    (batch.offsets, batch.mask, batch.group_ids, batch.rewards) = (&flat.offsets, &flat.mask, &groups, &flat.rewards);
    (batch.values, batch.baselines, batch.components) = (&flat.values, &baselines, &components);
    (batch.old_log_probs, batch.sum_pi_squared) = (&flat.old_log_probs, &sum_pi_squared);
    let estimate = flat.unchanged_by(|| plugin.estimate(&batch))?;
    let pairs = flat.split(&estimate.advantages).into_iter().zip(flat.split(&estimate.returns));
    Ok(pairs.map(|(advantages, returns)| [advantages, returns].concat()).collect())
}

fn response<'a>(row: &'a Row, ground_truth: Option<&'a str>) -> Response<'a> {
    let mut response = Response::default();
    (response.prompt, response.text, response.ground_truth) = ("What is 3 * 6?", &row.text, ground_truth);
    (response.data_source, response.extra_json) = ("check", r#"{"index":0}"#);
    (response.tokens, response.mask, response.max_tokens, response.truncated) =
        (&row.tokens, &row.mask, 4096, row.truncated);
    response
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

/// Rows end to end, with the weights of a token mean over their mini-batch.
#[derive(Clone, PartialEq)]
struct Flat {
    offsets: Vec<usize>,
    keys: Vec<u64>,
    mask: Vec<bool>,
    rewards: Vec<f32>,
    values: Vec<f32>,
    advantages: Vec<f32>,
    importance: Vec<f32>,
    weights: Vec<f32>,
    log_probs: Vec<f32>,
    old_log_probs: Vec<f32>,
    ref_log_probs: Vec<f32>,
    entropy: Vec<f32>,
    tokens: Vec<u32>,
    totals: (usize, usize),
}

impl Flat {
    fn new(rows: &[Row], mini_batch: &[Row]) -> Self {
        let column = |field: fn(&Row) -> &Vec<f32>| rows.iter().flat_map(field).copied().collect::<Vec<_>>();
        let mask: Vec<bool> = rows.iter().flat_map(|row| &row.mask).copied().collect();
        let tokens = mini_batch.iter().flat_map(|row| &row.mask).filter(|&&trained| trained).count();
        Self {
            offsets: (0..=rows.len()).map(|end| rows[..end].iter().map(|row| row.mask.len()).sum()).collect(),
            keys: rows.iter().map(|row| row.key).collect(),
            rewards: column(|row| &row.rewards),
            values: column(|row| &row.values),
            advantages: column(|row| &row.advantages),
            importance: column(|row| &row.importance),
            weights: mask.iter().map(|&trained| f32::from(trained) / tokens as f32).collect(),
            log_probs: column(|row| &row.log_probs),
            old_log_probs: column(|row| &row.old_log_probs),
            ref_log_probs: column(|row| &row.old_log_probs).into_iter().map(|log_prob| 1.1 * log_prob).collect(),
            entropy: column(|row| &row.importance),
            tokens: rows.iter().flat_map(|row| &row.tokens).copied().collect(),
            totals: (tokens, mini_batch.len()),
            mask,
        }
    }

    fn loss_batch(&self) -> LossBatch<'_> {
        let mut batch = LossBatch::default();
        (batch.offsets, batch.keys, batch.mask, batch.weights) = (&self.offsets, &self.keys, &self.mask, &self.weights);
        (batch.log_probs, batch.old_log_probs) = (&self.log_probs, &self.old_log_probs);
        (batch.advantages, batch.importance) = (&self.advantages, &self.importance);
        (batch.ref_log_probs, batch.entropy, batch.tokens) = (&self.ref_log_probs, &self.entropy, &self.tokens);
        (batch.total_tokens, batch.total_sequences) = self.totals;
        batch
    }

    fn split(&self, values: &[f32]) -> Vec<Vec<f64>> {
        self.offsets.windows(2).map(|span| widen(&values[span[0]..span[1]])).collect()
    }

    fn unchanged_by<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = self.clone();
        let result = call()?;
        ensure!(before == *black_box(self), "it wrote to an input");
        Ok(result)
    }
}
