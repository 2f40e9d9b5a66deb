//! The one definition of when two sequences may share activations.
//!
//! Prefix sharing in a packed batch, the KV cache's prefix tree, the snapshots of recurrent states, route replay and
//! the cache of reference log-probabilities all reuse results that were computed for an equal prefix. They compare
//! prefixes only through the types in this file. Token ids are the only input that activations depend on. Any other
//! input, such as an image or an adapter, must be added to these types, or different sequences would share results.

use std::cmp::Ordering;

use rlhf_kernels::PAGE_SIZE;

/// Everything that determines the activations of the start of a sequence.
///
/// Keys are ordered lexicographically, so sorting them puts sequences with a common prefix next to each other. It makes
/// no difference where the prompt ends and the response begins.
#[derive(Clone, Copy, Debug)]
pub struct PrefixKey<'a> {
    prompt: &'a [u32],
    response: &'a [u32],
}

impl<'a> PrefixKey<'a> {
    /// The key of `prompt` followed by `response`, either of which may be empty.
    pub fn new(prompt: &'a [u32], response: &'a [u32]) -> Self {
        Self { prompt, response }
    }

    pub fn token_count(self) -> usize {
        self.prompt.len() + self.response.len()
    }

    pub(crate) fn tokens(self) -> impl Iterator<Item = u32> {
        self.prompt.iter().chain(self.response).copied()
    }

    /// The key of the first `count` tokens, or of all tokens if there are fewer.
    pub(crate) fn truncated(self, count: usize) -> Self {
        let in_prompt = count.min(self.prompt.len());
        let in_response = (count - in_prompt).min(self.response.len());
        Self { prompt: &self.prompt[..in_prompt], response: &self.response[..in_response] }
    }

    /// The number of leading tokens whose activations are the same in both sequences.
    pub(crate) fn common_prefix_len(self, other: PrefixKey) -> usize {
        self.tokens().zip(other.tokens()).take_while(|(a, b)| a == b).count()
    }

    /// A 64-bit hash of the whole key.
    pub fn hash(self) -> PrefixHash {
        self.tokens().fold(PrefixHash::EMPTY, PrefixHash::extended)
    }

    /// For each token, the hash of the prefix that ends with it.
    pub(crate) fn prefix_hashes(self) -> impl Iterator<Item = PrefixHash> {
        self.tokens().scan(PrefixHash::EMPTY, |hash, token| {
            *hash = hash.extended(token);
            Some(*hash)
        })
    }

    /// The key of each KV cache page that the tokens occupy. The last page may be partly filled.
    pub(crate) fn pages(self) -> impl Iterator<Item = PageKey> {
        let mut tokens = self.tokens();
        let page_count = self.token_count().div_ceil(PAGE_SIZE);
        (0..page_count).map(move |_| PageKey(std::array::from_fn(|_| tokens.next().unwrap_or(PageKey::PADDING))))
    }

    pub(crate) fn to_buf(self) -> PrefixKeyBuf {
        PrefixKeyBuf { tokens: [self.prompt, self.response].concat() }
    }
}

impl PartialEq for PrefixKey<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.token_count() == other.token_count() && self.tokens().eq(other.tokens())
    }
}

impl Eq for PrefixKey<'_> {}

impl Ord for PrefixKey<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.tokens().cmp(other.tokens())
    }
}

impl PartialOrd for PrefixKey<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// An owned [`PrefixKey`].
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PrefixKeyBuf {
    tokens: Vec<u32>,
}

impl PrefixKeyBuf {
    pub fn as_key(&self) -> PrefixKey<'_> {
        PrefixKey::new(&self.tokens, &[])
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn starts_with(&self, prefix: &Self) -> bool {
        self.tokens.starts_with(&prefix.tokens)
    }
}

/// The part of a [`PrefixKey`] that falls in one KV cache page. Pages with a common prefix are neighbours when sorted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PageKey([u32; PAGE_SIZE]);

impl PageKey {
    /// Fills the rest of a partly filled page. No vocabulary has this id.
    const PADDING: u32 = u32::MAX;

    pub fn is_full(&self) -> bool {
        self.0[PAGE_SIZE - 1] != Self::PADDING
    }

    /// The number of leading tokens that the two pages have in common.
    pub fn common_prefix_len(&self, other: &Self) -> usize {
        self.0.iter().zip(&other.0).take_while(|&(a, b)| a == b && *a != Self::PADDING).count()
    }
}

/// The hash of a [`PrefixKey`], which can be extended one token at a time.
///
/// Checkpoints of asynchronous rollouts store these hashes with their routes, so the function must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PrefixHash(pub(crate) u64);

impl PrefixHash {
    pub(crate) const EMPTY: Self = Self(0);

    /// The hash of this prefix followed by `token`. The mixing function is SplitMix64's finalizer.
    pub(crate) fn extended(self, token: u32) -> Self {
        let mut x = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15_u64.wrapping_mul(u64::from(token) + 1));
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(x ^ (x >> 31))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_does_not_depend_on_where_the_prompt_ends() {
        let early = PrefixKey::new(&[1], &[2, 3]);
        let late = PrefixKey::new(&[1, 2], &[3]);
        assert_eq!(early, late);
        assert_eq!(early.hash(), late.hash());
        assert_eq!(early.truncated(2).to_buf(), late.truncated(2).to_buf());
    }

    #[test]
    fn the_stored_hash_is_splitmix64() {
        // This is the first output of SplitMix64 for the seed 0.
        assert_eq!(PrefixKey::new(&[0], &[]).hash().0, 0xe220_a839_7b1d_cdaf);
    }

    #[test]
    fn padding_does_not_count_as_a_common_prefix() {
        let page = PrefixKey::new(&[1, 2], &[]).pages().next().unwrap();
        assert_eq!(page.common_prefix_len(&page), 2);
    }
}
