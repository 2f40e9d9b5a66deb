//! The batches that `rlhf plugin check` runs a plugin on: random ones, and edge cases that occur in real runs.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// The names of the reward components in each batch.
pub const COMPONENTS: [&str; 3] = ["score", "accuracy", "format"];

/// One response, with the inputs for every kind of plugin. Each `Vec` is `[tokens]`.
#[derive(Clone, Debug, PartialEq)]
pub struct TestRow {
    pub key: u64,
    pub group: u32,
    pub text: String,
    pub truncated: bool,
    pub baseline: f32,
    pub components: [f32; COMPONENTS.len()],
    pub tokens: Vec<u32>,
    pub mask: Vec<bool>,
    pub rewards: Vec<f32>,
    pub values: Vec<f32>,
    pub advantages: Vec<f32>,
    pub importance: Vec<f32>,
    pub log_probs: Vec<f32>,
    /// KL estimators get these as the reference policy's log-probabilities.
    pub old_log_probs: Vec<f32>,
}

pub struct TestBatch {
    pub name: String,
    pub rows: Vec<TestRow>,
    /// Whether this is an edge case, which a plugin is allowed to reject with an error.
    pub is_edge: bool,
}

/// Returns three interleaved groups of four responses, with varying lengths and some masked tokens.
pub fn random_batch(seed: u64) -> TestBatch {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let row = |index: u32| {
        let length = rng.random_range(1..12);
        let answer = rng.random_range(17..20);
        let texts =
            [format!("So the answer is {answer}.\n#### {answer}"), format!("\\boxed{{{answer}}}"), answer.to_string()];
        let mut floats =
            |count: usize, low: f32, high: f32| (0..count).map(|_| rng.random_range(low..high)).collect::<Vec<_>>();
        let old_log_probs = floats(length, -5.0, -0.7);
        let drift = floats(length, -0.6, 0.6);
        let [baseline, score, accuracy, format] = [(); 4].map(|()| floats(1, 0.0, 1.0)[0]);
        TestRow {
            baseline,
            components: [score, accuracy, format],
            rewards: floats(length, -1.0, 1.0),
            values: floats(length, -1.0, 1.0),
            advantages: floats(length, -2.0, 2.0),
            importance: floats(length, 0.5, 2.0),
            log_probs: old_log_probs.iter().zip(drift).map(|(old, drift)| old + drift).collect(),
            old_log_probs,
            key: rng.random(),
            group: index % 3,
            text: texts[index as usize % texts.len()].clone(),
            truncated: rng.random_bool(0.3),
            tokens: (0..length).map(|_| rng.random_range(0..4)).collect(),
            mask: (0..length).map(|position| position == 0 || rng.random_bool(0.8)).collect(),
        }
    };
    TestBatch { name: format!("random batch {}", seed + 1), rows: (0..12).map(row).collect(), is_edge: false }
}

pub fn edge_cases() -> Vec<TestBatch> {
    let edge = |name: &str, change: &dyn Fn(usize, &mut TestRow)| {
        let mut rows = random_batch(100).rows;
        for (index, row) in rows.iter_mut().enumerate() {
            change(index, row);
        }
        TestBatch { name: name.into(), rows, is_edge: true }
    };
    let one_token = |_: usize, row: &mut TestRow| {
        let TestRow { tokens, mask, rewards, values, advantages, importance, log_probs, old_log_probs, .. } = row;
        for array in [rewards, values, advantages, importance, log_probs, old_log_probs] {
            array.truncate(1);
        }
        tokens.truncate(1);
        mask.truncate(1);
    };
    let constant_reward = |reward: f32| {
        move |_: usize, row: &mut TestRow| {
            row.rewards.fill(0.0);
            row.values.fill(0.0);
            row.advantages.fill(0.0);
            row.rewards[0] = reward;
            row.components = [reward; COMPONENTS.len()];
        }
    };
    let texts = ["", " \n", "a\0b", "答案是 １８。🙂", "-.,", "\\boxed{", &"9".repeat(5000), &"word ".repeat(5000)];
    let mut single_token_batch = edge("a batch of one token", &one_token);
    single_token_batch.rows.truncate(1);
    vec![
        single_token_batch,
        edge("responses of one token", &one_token),
        edge("groups of one", &|index, row| row.group = index as u32),
        edge("equal rewards", &constant_reward(0.9)),
        edge("rewards of zero", &constant_reward(0.0)),
        edge("large rewards", &|_, row| {
            for reward in &mut row.rewards {
                *reward *= 1e6;
            }
        }),
        edge("a wholly masked response", &|index, row| {
            if index == 4 {
                row.mask.fill(false);
            }
        }),
        edge("an unchanged policy", &|_, row| row.log_probs.clone_from(&row.old_log_probs)),
        edge("tokens of probability 1", &|_, row| {
            row.log_probs.fill(0.0);
            row.old_log_probs.fill(0.0);
        }),
        edge("extreme probability ratios", &|index, row| {
            if index % 2 == 0 {
                row.log_probs.fill(-150.0);
            } else {
                row.old_log_probs.fill(-150.0);
            }
        }),
        edge("unusual text", &|index, row| row.text = texts[index % texts.len()].into()),
    ]
}
