//! The built-in task: 363 small sums, differences and products, of which 64 are held out.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::{Message, Row};

/// What to name in place of a data file.
pub const TRAIN: &str = "builtin:arithmetic/train";
pub const TEST: &str = "builtin:arithmetic/test";

const HELD_OUT: usize = 64;

pub(crate) fn rows(name: &str) -> Option<Vec<Row>> {
    if name != TRAIN && name != TEST {
        return None;
    }
    let pairs = (2..=12).flat_map(|a| (2..=12).map(move |b| (a, b)));
    let mut problems: Vec<_> =
        pairs.flat_map(|(a, b)| [(a, '+', b, a + b), (a + b, '-', b, a), (a, '*', b, a * b)]).collect();
    // The split is the same whatever the run's seed.
    problems.shuffle(&mut ChaCha8Rng::seed_from_u64(0));
    let (test, train) = problems.split_at(HELD_OUT);
    let row = |(left, sign, right, answer): &(u32, char, u32, u32)| Row {
        data_source: Some("arithmetic".into()),
        prompt: vec![Message::user(format!("What is {left} {sign} {right}?"))],
        ability: Some("math".into()),
        ground_truth: Some(answer.to_string()),
        ..Row::default()
    };
    Some(if name == TRAIN { train } else { test }.iter().map(row).collect())
}
