//! Encodes the inputs of a sequence classifier, such as a reward model.

use anyhow::{Error, Result};
use tokenizers::{TruncationDirection, TruncationParams};

use super::Tokenizer;
use super::windows::without_middle;

pub struct EncodedClassifierInput {
    pub ids: Vec<u32>,
    /// `[tokens]`: BERT's token type ids, which tell the two texts of a pair apart.
    pub type_ids: Vec<u32>,
    pub is_truncated: bool,
}

impl Tokenizer {
    /// Makes all later encodings truncate from the left to `max_length` tokens, including special tokens.
    pub fn set_left_truncation(&mut self, max_length: usize) -> Result<()> {
        let params =
            TruncationParams { max_length, direction: TruncationDirection::Left, ..TruncationParams::default() };
        self.inner.with_truncation(Some(params)).map_err(Error::msg)?;
        Ok(())
    }

    /// Encodes one text or a pair of texts.
    pub fn classifier_input(
        &self,
        first: &str,
        second: Option<&str>,
        add_special_tokens: bool,
    ) -> Result<EncodedClassifierInput> {
        let limit = self.inner.get_truncation().map_or(usize::MAX, |truncation| truncation.max_length);
        let shortened = without_middle(self, first, limit)?;
        let first = shortened.as_deref().unwrap_or(first);
        let encoding = match second {
            Some(second) => self.inner.encode_fast((first, second), add_special_tokens),
            None => self.inner.encode_fast(first, add_special_tokens),
        };
        let encoding = encoding.map_err(Error::msg)?;
        Ok(EncodedClassifierInput {
            ids: encoding.get_ids().into(),
            type_ids: encoding.get_type_ids().into(),
            is_truncated: !encoding.get_overflowing().is_empty(),
        })
    }
}
