//! Parts of a response's text.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rlhf_core::Report;

pub fn last_characters(text: &str, count: usize) -> &str {
    &text[text.char_indices().rev().nth(count - 1).map_or(0, |(at, _)| at)..]
}

/// What comes before the brace that closes one which has just been opened.
pub fn braced(rest: &str) -> Option<&str> {
    let mut depth = 1;
    let end = rest.find(|c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0
    })?;
    Some(&rest[..end])
}

/// Reports a number that stands for the answer, by which validation takes a majority vote.
pub fn report_text(answer: &str, details: &mut Report) {
    details.add("pred", BuildHasherDefault::<DefaultHasher>::new().hash_one(answer) as f64);
}
