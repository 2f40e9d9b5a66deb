//! Tokenizes very long texts one window at a time, to bound time and memory.

use anyhow::Result;

use super::Tokenizer;

/// The maximum size of a window.
pub(crate) const WINDOW_BYTES: usize = 1 << 16;
/// A generous bound on the number of tokens that change when a text is split at a window boundary.
const BOUNDARY_TOKENS: usize = 64;

/// Removes the middle of a long text, keeping more than `limit` tokens at each end. Returns `None` if the text is too
/// short for that.
pub(super) fn without_middle(tokenizer: &Tokenizer, text: &str, limit: usize) -> Result<Option<String>> {
    if text.len() <= limit.saturating_mul(8).saturating_add(2 * WINDOW_BYTES) {
        return Ok(None);
    }
    let windows = windows(text);
    let bytes_needed = |windows: &mut dyn Iterator<Item = &&str>| {
        let mut bytes = 0;
        let mut tokens = 0;
        for window in windows {
            bytes += window.len();
            tokens += tokenizer.count(window)?.saturating_sub(BOUNDARY_TOKENS);
            if tokens > limit {
                break;
            }
        }
        anyhow::Ok(bytes)
    };
    let head = bytes_needed(&mut windows.iter())?;
    let tail = text.len() - bytes_needed(&mut windows.iter().rev())?;
    Ok((head < tail).then(|| [&text[..head], &text[tail..]].concat()))
}

/// Splits a text into windows, before a space where possible.
pub(crate) fn windows(mut text: &str) -> Vec<&str> {
    let mut windows = Vec::new();
    while text.len() > WINDOW_BYTES {
        let max_end = text.floor_char_boundary(WINDOW_BYTES);
        let (window, rest) =
            text.split_at(text[..max_end].rfind(' ').filter(|&at| at > max_end / 2).unwrap_or(max_end));
        windows.push(window);
        text = rest;
    }
    windows.push(text);
    windows
}
