//! Incremental detokenization, for streaming a response while it is generated.

use anyhow::Result;
use tokenizers::step_decode_stream;

use super::Tokenizer;

/// Text that is decoded one token at a time. A character that spans several tokens appears only once it is complete.
#[derive(Default)]
pub struct TextStream {
    pub text: String,
    // The remaining fields are the state of `step_decode_stream`.
    ids: Vec<u32>,
    prefix: String,
    prefix_index: usize,
}

impl Tokenizer {
    /// Appends one token to a stream. The stream stalls if a token changes the text before it. The caller then gets the
    /// rest by decoding the whole sequence.
    pub fn decode_next(&self, stream: &mut TextStream, id: u32) {
        let TextStream { text, ids, prefix, prefix_index } = stream;
        if let Ok(Some(added)) = step_decode_stream(&self.inner, vec![id], false, ids, prefix, prefix_index) {
            text.push_str(&added);
        }
    }

    /// Returns the text that `ids` add after the tokens `before`. The context matters because some decoders drop the
    /// leading space of the first token.
    pub fn decode_after(&self, before: &[u32], ids: &[u32]) -> Result<String> {
        let whole = self.decode_with_special_tokens(&[before, ids].concat())?;
        match whole.strip_prefix(&self.decode_with_special_tokens(before)?) {
            Some(added) => Ok(added.into()),
            None => self.decode_with_special_tokens(ids),
        }
    }
}
