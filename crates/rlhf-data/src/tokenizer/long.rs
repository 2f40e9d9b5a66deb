//! Long texts, which are tokenized a window at a time.

use anyhow::Result;

use super::Tokenizer;

/// How much of a long text is tokenized at a time.
pub(crate) const WINDOW_BYTES: usize = 1 << 16;
/// Far more than the tokens that change where a text is cut.
const SEAM_TOKENS: usize = 64;

/// A text without its middle, if its start and its end each have more than `limit` tokens with no need of it.
pub(super) fn shortened(tokenizer: &Tokenizer, text: &str, limit: usize) -> Result<Option<String>> {
    if text.len() <= limit.saturating_mul(8).saturating_add(2 * WINDOW_BYTES) {
        return Ok(None);
    }
    let windows = windows(text);
    let needed = |windows: &mut dyn Iterator<Item = &&str>| {
        let mut bytes = 0;
        let mut tokens = 0;
        for window in windows {
            bytes += window.len();
            tokens += tokenizer.count(window)?.saturating_sub(SEAM_TOKENS);
            if tokens > limit {
                break;
            }
        }
        anyhow::Ok(bytes)
    };
    let head = needed(&mut windows.iter())?;
    let tail = text.len() - needed(&mut windows.iter().rev())?;
    Ok((head < tail).then(|| [&text[..head], &text[tail..]].concat()))
}

/// Each ends before a space, if it has one.
pub(crate) fn windows(mut text: &str) -> Vec<&str> {
    let mut windows = Vec::new();
    while text.len() > WINDOW_BYTES {
        let most = text.floor_char_boundary(WINDOW_BYTES);
        let (window, rest) = text.split_at(text[..most].rfind(' ').filter(|&at| at > most / 2).unwrap_or(most));
        windows.push(window);
        text = rest;
    }
    windows.push(text);
    windows
}
