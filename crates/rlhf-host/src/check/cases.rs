//! The batches that `plugin check` tries: random ones, and the edges that real runs reach.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// The reward components that a case offers.
pub const COMPONENTS: [&str; 3] = ["score", "accuracy", "format"];

/// One response, with an input for every kind of plugin. Each `Vec` but `components` has an entry for each token.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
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
    /// The reference's too.
    pub old_log_probs: Vec<f32>,
}

pub struct Case {
    pub name: String,
    pub rows: Vec<Row>,
    /// A plugin may refuse an edge case with an error.
    pub is_edge: bool,
}

/// Three groups of four, not adjacent, of ragged lengths and with holes in the mask.
pub fn random(seed: u64) -> Case {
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
        Row {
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
    Case { name: format!("random batch {}", seed + 1), rows: (0..12).map(row).collect(), is_edge: false }
}

pub fn edges() -> Vec<Case> {
    let edge = |name: &str, change: &dyn Fn(usize, &mut Row)| {
        let mut rows = random(100).rows;
        rows.iter_mut().enumerate().for_each(|(index, row)| change(index, row));
        Case { name: name.into(), rows, is_edge: true }
    };
    let one_token = |_: usize, row: &mut Row| {
        let Row { tokens, mask, rewards, values, advantages, importance, log_probs, old_log_probs, .. } = row;
        [rewards, values, advantages, importance, log_probs, old_log_probs]
            .into_iter()
            .for_each(|array| array.truncate(1));
        tokens.truncate(1);
        mask.truncate(1);
    };
    let constant = |reward: f32| {
        move |_: usize, row: &mut Row| {
            [&mut row.rewards, &mut row.values, &mut row.advantages].into_iter().for_each(|array| array.fill(0.0));
            (row.rewards[0], row.components) = (reward, [reward; COMPONENTS.len()]);
        }
    };
    let texts = ["", " \n", "a\0b", "答案是 １８。🙂", "-.,", "\\boxed{", &"9".repeat(5000), &"word ".repeat(5000)];
    let mut lone = edge("a batch of one token", &one_token);
    lone.rows.truncate(1);
    vec![
        lone,
        edge("responses of one token", &one_token),
        edge("groups of one", &|index, row| row.group = index as u32),
        edge("equal rewards", &constant(0.9)),
        edge("rewards of zero", &constant(0.0)),
        edge("large rewards", &|_, row| row.rewards.iter_mut().for_each(|reward| *reward *= 1e6)),
        edge("a wholly masked response", &|index, row| row.mask.iter_mut().for_each(|trained| *trained &= index != 4)),
        edge("an unchanged policy", &|_, row| row.log_probs.clone_from(&row.old_log_probs)),
        edge("certain tokens", &|_, row| {
            [&mut row.log_probs, &mut row.old_log_probs].into_iter().for_each(|array| array.fill(0.0))
        }),
        edge("a policy that has strayed far", &|index, row| {
            [&mut row.log_probs, &mut row.old_log_probs][index % 2].fill(-150.0)
        }),
        edge("odd text", &|index, row| row.text = texts[index % texts.len()].into()),
    ]
}
