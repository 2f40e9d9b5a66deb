//! Calls a plugin of any kind on a test batch, in the way that the trainer would.

use std::hint::black_box;

use anyhow::{Result, ensure};
use rlhf_core::{AdvantageBatch, Cluster, Group, LossBatch, Needs, Pair, Plan, Response, Selection, Work};

use super::cases::{COMPONENTS, TestRow};
use crate::{Instance, Kind};

/// The run length that a KL controller is told.
const TOTAL_STEPS: usize = 12;

/// A plugin's outputs for one batch, in a form that can be compared across calls.
#[derive(Debug, Default, PartialEq)]
pub struct Outputs {
    /// All the outputs for each row. For a KL estimator or a policy loss, these are the per-token derivatives.
    pub rows: Vec<Vec<f64>>,
    /// The outputs for the batch as a whole. For a KL estimator or a policy loss, the first is the value.
    pub totals: Vec<f64>,
}

/// Calls the plugin on `rows`. `round` counts the calls on this instance, from 0.
pub fn drive(plugin: &mut Instance, rows: &[TestRow], round: usize) -> Result<Outputs> {
    let mut outputs = Outputs::default();
    match plugin.descriptor().kind {
        Kind::Reward => {
            // Use the first of these ground truths that the reward accepts.
            let truths = [Some("18"), Some("A"), Some("[18]"), None];
            let truth = truths.into_iter().find(|&truth| plugin.check_truth(truth).is_ok()).unwrap_or(truths[0]);
            for row in rows {
                let scored = plugin.score(&response(row, truth))?;
                let mut values = vec![scored.score];
                values.extend(scored.details.iter().map(|(_, value)| value));
                outputs.rows.push(values);
            }
        }
        Kind::Shaper => {
            for row in rows {
                let mut rewards = row.rewards.clone();
                plugin.shape(&response(row, Some("18")), &mut rewards)?;
                outputs.rows.push(widen(&rewards));
            }
        }
        Kind::Advantage => outputs.rows = estimate(plugin, rows)?,
        Kind::Kl => {
            let packed = CheckBatch::new(rows, rows);
            let tokens = packed.check_unchanged_by(|| plugin.divergence(&packed.log_probs, &packed.old_log_probs))?;
            outputs =
                Outputs { rows: packed.split(&tokens.derivatives), totals: vec![widen(&tokens.values).iter().sum()] };
        }
        Kind::KlControl => {
            outputs.totals.push(plugin.coefficient(round % TOTAL_STEPS + 1, TOTAL_STEPS)?);
            plugin.observe(f64::from(rows[0].log_probs[0] - rows[0].old_log_probs[0]).abs(), rows.len())?;
        }
        Kind::PolicyLoss => {
            prepare(plugin, rows)?;
            outputs = loss(plugin, rows, rows, rows.len())?;
        }
        Kind::PreferenceLoss => {
            let pairs = plugin.compare(&rows.iter().map(pair).collect::<Vec<_>>())?;
            outputs.rows = pairs
                .iter()
                .map(|pair| widen(&[&[pair.loss][..], &pair.derivatives, &pair.rewards].concat()))
                .collect();
        }
        Kind::Curriculum => outputs.totals = select_and_record(plugin, rows, round)?,
        Kind::Parallel => outputs.totals = plan_and_balance(plugin, rows, round)?,
    }
    Ok(outputs)
}

/// Makes a preference pair from a row. The chosen response is the whole row. The rejected response is its second half,
/// with the policy's and the reference's log-probabilities swapped.
pub fn pair(row: &TestRow) -> Pair {
    let mut pair = Pair::default();
    let half = row.log_probs.len() / 2;
    let sum = |log_probs: &[f32]| widen(log_probs).iter().sum();
    pair.chosen.score = sum(&row.log_probs);
    pair.chosen.reference = sum(&row.old_log_probs);
    pair.rejected.score = sum(&row.old_log_probs[half..]);
    pair.rejected.reference = sum(&row.log_probs[half..]);
    pair.chosen.length = row.tokens.len();
    pair.rejected.length = row.tokens.len() - half;
    pair.margin = row.baseline.into();
    pair
}

/// Returns a strategy's group sizes, followed by its assignment of the rows to workers. The world size of 192 is
/// divisible by most group sizes, and the number of workers varies with `round`.
fn plan_and_balance(plugin: &mut Instance, rows: &[TestRow], round: usize) -> Result<Vec<f64>> {
    let mut cluster = Cluster::default();
    let mut work = Work::default();
    cluster.ranks = 192;
    cluster.ranks_per_node = 8;
    cluster.query_heads = 64;
    cluster.key_heads = 8;
    cluster.memory_bytes = 80 << 30;
    cluster.block_bytes = &[1 << 30; 33];
    let plan = plugin.plan(&cluster, Plan::default())?;

    let (prompts, responses): (Vec<u32>, Vec<usize>) = rows.iter().map(|row| (row.group, row.tokens.len())).unzip();
    let prompt_lengths: Vec<usize> = prompts.iter().map(|&prompt| 1 + 7 * prompt as usize).collect();
    work.workers = [1, 2, 3, 50][round % 4];
    work.token_budget = 64;
    work.prompts = &prompts;
    work.prompt_lengths = &prompt_lengths;
    work.response_lengths = &responses;
    let owners = plugin.balance(&work, vec![0; rows.len()])?;
    let group_sizes = [plan.shard_ranks, plan.sequence_ranks, plan.tensor_ranks, plan.expert_ranks];
    let mut outputs = Vec::from(group_sizes.map(|size| size as f64));
    outputs.extend(owners.into_iter().map(f64::from));
    Ok(outputs)
}

/// Takes a curriculum through one batch, whose groups are those of `rows`. Returns the rows that it selected, and the
/// bytes that it handed back.
fn select_and_record(plugin: &mut Instance, rows: &[TestRow], round: usize) -> Result<Vec<f64>> {
    const BATCH_SIZE: u64 = 3;
    const ROW_COUNT: u64 = 7;
    let mut selection = Selection::default();
    selection.batch = round as u64 + 1;
    selection.seed = rows[0].key >> 33;
    selection.batch_size = BATCH_SIZE as usize;
    selection.row_count = ROW_COUNT;
    let proposed = Vec::from_iter((0..BATCH_SIZE).map(|index| (round as u64 * BATCH_SIZE + index) % ROW_COUNT));
    let selected = plugin.select(&selection, &proposed)?;
    let replayed = plugin.replay(&selection)?;

    // These bytes stand for a group's episodes.
    let episodes_of = |batch: u64, row: u64| [0xE9, batch as u8, row as u8];
    let (groups, rest) = replayed.as_chunks();
    let is_earlier_group = |&[mark, batch, _]: &[u8; 3]| mark == 0xE9 && u64::from(batch) < selection.batch;
    ensure!(rest.is_empty() && groups.iter().all(is_earlier_group), "it handed back bytes that it was never given");
    ensure!(groups.len() <= selection.batch_size, "it handed back more groups than a batch has rows");

    for (index, &row) in selected.iter().enumerate() {
        let members = rows.iter().filter(|member| member.group as usize == index);
        let scores = Vec::from_iter(members.map(|member| f64::from(member.components[0].round())));
        let episodes = episodes_of(selection.batch, row);
        let mut group = Group::default();
        group.batch = selection.batch;
        group.row = row;
        group.scores = &scores;
        if plugin.descriptor().needs(Needs::EPISODES) {
            group.episodes = &episodes;
        }
        if !scores.is_empty() {
            plugin.record(&group)?;
        }
    }
    Ok(selected.into_iter().map(|row| row as f64).chain(replayed.into_iter().map(f64::from)).collect())
}

pub fn prepare(plugin: &mut Instance, rows: &[TestRow]) -> Result<()> {
    if plugin.descriptor().needs(Needs::MINI_BATCH) {
        plugin.prepare(&CheckBatch::new(rows, rows).loss_batch())
    } else {
        Ok(())
    }
}

/// Returns the loss, metrics and gradient of `rows`, which are part of `mini_batch`. The plugin is called on
/// micro-batches of `size` rows, and the results are summed.
pub fn loss(plugin: &mut Instance, rows: &[TestRow], mini_batch: &[TestRow], size: usize) -> Result<Outputs> {
    let mut outputs = Outputs::default();
    let mut totals = std::collections::BTreeMap::<String, f64>::new();
    for micro_batch in rows.chunks(size) {
        let packed = CheckBatch::new(micro_batch, mini_batch);
        let result = packed.check_unchanged_by(|| plugin.loss(&packed.loss_batch()))?;
        outputs.rows.extend(packed.split(&result.gradient));
        // The loss is stored under the empty name, which sorts before every metric.
        *totals.entry(String::new()).or_default() += result.loss;
        for (name, value) in result.metrics.iter() {
            *totals.entry(name.into()).or_default() += value;
        }
    }
    Ok(Outputs { totals: totals.into_values().collect(), ..outputs })
}

fn estimate(plugin: &mut Instance, rows: &[TestRow]) -> Result<Vec<Vec<f64>>> {
    let packed = CheckBatch::new(rows, rows);
    let (groups, baselines): (Vec<u32>, Vec<f32>) = rows.iter().map(|row| (row.group, row.baseline)).unzip();
    let sum_pi_squared: Vec<f32> =
        packed.old_log_probs.iter().map(|log_prob| (2.0 * log_prob).exp().max(0.3)).collect();
    let columns: Vec<Vec<f32>> =
        (0..COMPONENTS.len()).map(|component| rows.iter().map(|row| row.components[component]).collect()).collect();
    let components: Vec<(&str, &[f32])> = COMPONENTS.into_iter().zip(columns.iter().map(Vec::as_slice)).collect();

    // A turn has up to four tokens.
    let turn_ids = Vec::from_iter(rows.iter().flat_map(|row| (0..row.tokens.len() as u32).map(|token| token / 4)));

    let roles = vec![""; rows.len()];
    let mut batch = AdvantageBatch::default();
    batch.turn_ids = &turn_ids;
    batch.roles = &roles;
    batch.offsets = &packed.offsets;
    batch.mask = &packed.mask;
    batch.group_ids = &groups;
    batch.rewards = &packed.rewards;
    batch.values = &packed.values;
    batch.baselines = &baselines;
    batch.components = &components;
    batch.old_log_probs = &packed.old_log_probs;
    batch.sum_pi_squared = &sum_pi_squared;
    let estimate = packed.check_unchanged_by(|| plugin.estimate(&batch))?;
    let pairs = packed.split(&estimate.advantages).into_iter().zip(packed.split(&estimate.returns));
    Ok(pairs.map(|(advantages, returns)| [advantages, returns].concat()).collect())
}

fn response<'a>(row: &'a TestRow, ground_truth: Option<&'a str>) -> Response<'a> {
    let mut response = Response::default();
    response.prompt = "What is 3 * 6?";
    response.text = &row.text;
    response.ground_truth = ground_truth;
    response.data_source = "check";
    response.extra_json = r#"{"index":0}"#;
    response.tokens = &row.tokens;
    response.mask = &row.mask;
    response.max_tokens = 4096;
    response.truncated = row.truncated;
    response
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

/// Rows concatenated into `[tokens]` arrays, with `token-mean` aggregation weights over their mini-batch.
#[derive(Clone, PartialEq)]
struct CheckBatch {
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
    total_tokens: usize,
    total_sequences: usize,
}

impl CheckBatch {
    fn new(rows: &[TestRow], mini_batch: &[TestRow]) -> Self {
        let column = |field: fn(&TestRow) -> &Vec<f32>| rows.iter().flat_map(field).copied().collect::<Vec<_>>();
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
            total_tokens: tokens,
            total_sequences: mini_batch.len(),
            mask,
        }
    }

    fn loss_batch(&self) -> LossBatch<'_> {
        let mut batch = LossBatch::default();
        batch.offsets = &self.offsets;
        batch.keys = &self.keys;
        batch.mask = &self.mask;
        batch.weights = &self.weights;
        batch.log_probs = &self.log_probs;
        batch.old_log_probs = &self.old_log_probs;
        batch.advantages = &self.advantages;
        batch.importance = &self.importance;
        batch.ref_log_probs = &self.ref_log_probs;
        batch.entropy = &self.entropy;
        batch.tokens = &self.tokens;
        batch.total_tokens = self.total_tokens;
        batch.total_sequences = self.total_sequences;
        batch
    }

    /// Splits a `[tokens]` array into one array for each row.
    fn split(&self, values: &[f32]) -> Vec<Vec<f64>> {
        self.offsets.windows(2).map(|span| widen(&values[span[0]..span[1]])).collect()
    }

    /// Runs `call`, and fails if the plugin wrote to any of this batch's arrays.
    fn check_unchanged_by<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = self.clone();
        let result = call()?;
        ensure!(before == *black_box(self), "it wrote to an input");
        Ok(result)
    }
}
