//! Parts of a response's text.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rlhf_core::{Report, Response};

pub fn last_characters(text: &str, count: usize) -> &str {
    &text[text.char_indices().rev().nth(count - 1).map_or(0, |(at, _)| at)..]
}

/// Whether the length limit may have cut a number short, given the text that follows an answer.
pub fn is_cut_number(response: &Response, answer: &str, after: &str) -> bool {
    let may_go_on = answer.trim_end_matches(['.', ',']).ends_with(|c: char| c.is_ascii_digit());
    response.truncated && may_go_on && after.chars().all(|c| c == '.' || c == ',')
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
