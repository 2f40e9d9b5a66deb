//! The built-in tasks, which can be named in place of a data file. Each holds out 64 prompts for validation.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::{Message, Row};

pub const PREFIX: &str = "builtin:";
/// The demo's task: small sums, differences and products.
pub const ARITHMETIC_TRAIN: &str = "builtin:arithmetic/train";
pub const ARITHMETIC_TEST: &str = "builtin:arithmetic/test";

/// The list of tasks, for error messages.
pub(crate) const TASKS: &str = "builtin:arithmetic and builtin:reviews, each followed by /train or /test";
const HELD_OUT: usize = 64;

/// Returns the rows of `builtin:TASK/SPLIT`, or `None` if there is no such task or split.
pub(crate) fn rows(name: &str) -> Option<Vec<Row>> {
    let (task, split) = name.strip_prefix(PREFIX)?.split_once('/')?;
    let mut rows = match task {
        "arithmetic" => arithmetic(),
        "reviews" => reviews(),
        _ => return None,
    };
    for row in &mut rows {
        row.data_source = Some(task.into());
    }
    // The seed is fixed, so that the split does not depend on the run's seed.
    rows.shuffle(&mut ChaCha8Rng::seed_from_u64(0));
    let train = rows.split_off(HELD_OUT);
    match split {
        "train" => Some(train),
        "test" => Some(rows),
        _ => None,
    }
}

fn arithmetic() -> Vec<Row> {
    let problem = |left: u32, sign: char, right: u32, answer: u32| Row {
        prompt: vec![Message::user(format!("What is {left} {sign} {right}?"))],
        ability: Some("math".into()),
        ground_truth: Some(answer.to_string()),
        ..Row::default()
    };
    let mut rows = Vec::new();
    for a in 2..=12 {
        for b in 2..=12 {
            rows.push(problem(a, '+', b, a + b));
            rows.push(problem(a + b, '-', b, a));
            rows.push(problem(a, '*', b, a * b));
        }
    }
    rows
}

/// Returns neutral openings of reviews, for a base model to continue.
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
