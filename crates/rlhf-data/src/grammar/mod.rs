//! Constrained decoding, through llguidance. A *grammar* is text in llguidance's Lark syntax, and a *mask* has a bit
//! for each token that the grammar allows next.
//!
//! The sampler and the trainer compute their masks with this same code, so an episode stores only its grammars.

pub(crate) mod lark;
mod vocabulary;

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use llguidance::api::TopLevelGrammar;
use llguidance::{Matcher, ParserFactory};

use crate::Tokenizer;

const MAX_GRAMMAR_BYTES: usize = 256 << 10;
/// The cache of compiled grammars is emptied when it has this many.
const MAX_CACHED_GRAMMARS: usize = 64;

/// Compiles grammars for one tokenizer.
pub(crate) struct GrammarCompiler {
    factory: ParserFactory,
    /// A matcher at the start of each recent grammar.
    compiled: Mutex<HashMap<String, GrammarMatcher>>,
}

/// The position of one response in a grammar.
pub struct GrammarMatcher(Matcher);

/// Each clone builds its own lexer states. Sharing them would serialize the responses, and make llguidance's limits
/// depend on their order.
impl Clone for GrammarMatcher {
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

impl GrammarCompiler {
    pub fn new(tokenizer: &tokenizers::Tokenizer, end_tokens: &[u32]) -> Result<Self> {
        let mut factory = ParserFactory::new_simple(&vocabulary::token_environment(tokenizer, end_tokens)?)?;
        factory.quiet();
        factory.limits_mut().verbose_errors = false;
        Ok(Self { factory, compiled: Mutex::default() })
    }

    pub fn matcher(&self, grammar: &str) -> Result<GrammarMatcher> {
        let compiled = || self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(matcher) = compiled().get(grammar) {
            return Ok(matcher.clone());
        }
        ensure!(
            grammar.len() <= MAX_GRAMMAR_BYTES,
            "the schema is too large: its grammar has {} bytes, and the limit is {MAX_GRAMMAR_BYTES}",
            grammar.len()
        );
        let parser = self.factory.create_parser(TopLevelGrammar::from_lark(grammar.into()));
        let parser = parser.map_err(without_excerpt).context("the schema is not supported")?;
        let matcher = GrammarMatcher(Matcher::new(Ok(parser)));
        let mut compiled = compiled();
        if compiled.len() == MAX_CACHED_GRAMMARS {
            compiled.clear();
        }
        Ok(compiled.entry(grammar.into()).or_insert(matcher).clone())
    }
}

/// llguidance's errors go on to quote the grammar, which the user has never seen.
fn without_excerpt(error: anyhow::Error) -> anyhow::Error {
    let message = format!("{error:#}");
    let first_line = message.lines().next().unwrap_or_default();
    let cause = first_line.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    anyhow::Error::msg(cause.map_or(first_line, |(_, cause)| cause).to_owned())
}

impl GrammarMatcher {
    /// Returns the tokens that may come next. After a complete text, those are the end tokens.
    pub fn mask(&mut self) -> Result<Vec<u32>> {
        Ok(self.0.compute_mask_or_eos().map_err(without_excerpt)?.as_slice().into())
    }

    pub fn consume(&mut self, token: u32) -> Result<()> {
        if self.0.is_stopped() {
            return Ok(());
        }
        self.0.consume_token(token).map_err(without_excerpt)
    }
}

impl Tokenizer {
    /// Returns the mask under which each of `tokens` was sampled. Fails if the grammar does not allow one of them.
    pub fn grammar_masks(&self, grammar: &str, tokens: &[u32]) -> Result<Vec<Vec<u32>>> {
        let mut matcher = self.grammar_matcher(grammar)?;
        let mut masks = Vec::with_capacity(tokens.len());
        for (index, &token) in tokens.iter().enumerate() {
            if let Some(previous) = index.checked_sub(1) {
                matcher.consume(tokens[previous])?;
            }
            let mask = matcher.mask()?;
            let is_allowed = mask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1);
            ensure!(
                is_allowed,
                "the grammar of a turn does not allow its token {}, which has the id {token}",
                index + 1
            );
            masks.push(mask);
        }
        Ok(masks)
    }
}
