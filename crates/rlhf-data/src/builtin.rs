//! The built-in tasks, which are named in place of a data file. Each holds 64 prompts out for validation.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::{Message, Row};

pub const PREFIX: &str = "builtin:";
/// Small sums, differences and products: the demo's task.
pub const ARITHMETIC_TRAIN: &str = "builtin:arithmetic/train";
pub const ARITHMETIC_TEST: &str = "builtin:arithmetic/test";

pub(crate) const TASKS: &str = "builtin:arithmetic and builtin:reviews, each followed by /train or /test";
const HELD_OUT: usize = 64;

pub(crate) fn rows(name: &str) -> Option<Vec<Row>> {
    let (task, split) = name.strip_prefix(PREFIX)?.split_once('/')?;
    let mut rows = match task {
        "arithmetic" => arithmetic(),
        "reviews" => reviews(),
        _ => return None,
    };
    rows.iter_mut().for_each(|row| row.data_source = Some(task.into()));
    // The split is the same whatever the run's seed.
    rows.shuffle(&mut ChaCha8Rng::seed_from_u64(0));
    let train = rows.split_off(HELD_OUT);
    match split {
        "train" => Some(train),
        "test" => Some(rows),
        _ => None,
    }
}

fn arithmetic() -> Vec<Row> {
    let pairs = (2..=12).flat_map(|a| (2..=12).map(move |b| (a, b)));
    let problems = pairs.flat_map(|(a, b)| [(a, '+', b, a + b), (a + b, '-', b, a), (a, '*', b, a * b)]);
    let row = |(left, sign, right, answer): (u32, char, u32, u32)| Row {
        prompt: vec![Message::user(format!("What is {left} {sign} {right}?"))],
        ability: Some("math".into()),
        ground_truth: Some(answer.to_string()),
        ..Row::default()
    };
    problems.map(row).collect()
}

/// Neutral openings of reviews, for a base model to continue.
fn reviews() -> Vec<Row> {
    let things = "movie film book album show game play novel concert series restaurant hotel documentary sequel story \
                  soundtrack ending cast script comedy";
    let openings = [
        "The _ was",
        "This _ is",
        "I thought the _",
        "Honestly, the _",
        "My friend said the _",
        "After an hour, the _",
        "In my opinion, this _",
        "The first half of the _",
        "Critics say the _",
        "Compared with the last one, this _",
        "What I remember about the _ is",
        "Overall, the _ felt",
        "We talked about the _ and",
        "To be fair, the _",
        "By the end, the _",
        "People kept telling me the _",
    ];
    let texts = things.split(' ').flat_map(|thing| openings.map(|opening| opening.replace('_', thing)));
    texts.map(|text| Row { prompt: vec![Message::user(text)], ..Row::default() }).collect()
}
