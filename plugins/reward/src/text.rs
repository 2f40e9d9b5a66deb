//! Helpers for finding an answer in a response's text.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rlhf_core::{Report, Response};

/// Returns the last `count` characters of `text`, or all of it if it is shorter.
pub fn last_characters(text: &str, count: usize) -> &str {
    let start = text.char_indices().rev().nth(count - 1).map_or(0, |(offset, _)| offset);
    &text[start..]
}

/// Returns whether `answer` ends in a number that the length limit may have cut short. `after` is the rest of the
/// response.
pub fn may_be_truncated_number(response: &Response, answer: &str, after: &str) -> bool {
    let ends_in_digit = answer.trim_end_matches(['.', ',']).ends_with(|c: char| c.is_ascii_digit());
    response.truncated && ends_in_digit && after.chars().all(|c| c == '.' || c == ',')
}

/// Given the text after an opening brace, returns the part before the matching closing brace.
pub fn until_closing_brace(rest: &str) -> Option<&str> {
    let mut depth = 1;
    let end = rest.find(|c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0
    })?;
    Some(&rest[..end])
}

/// Reports a hash of the answer as the detail `pred`, which validation uses for majority voting.
pub fn report_answer_hash(answer: &str, details: &mut Report) {
    details.add("pred", BuildHasherDefault::<DefaultHasher>::new().hash_one(answer) as f64);
}
