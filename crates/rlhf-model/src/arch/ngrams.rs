//! Builds Qwen4's n-gram embeddings. Their hash constants follow from the config, and a checkpoint repeats them.

use anyhow::{Context, Result, ensure};
use rlhf_kernels::{MAX_NGRAM, NgramHash};
use serde_json::Value;

use crate::arch::builder::Builder;
use crate::arch::config::ModelConfig;
use crate::layers::{Layer, NgramLayer, Sublayer};
use crate::params::form::StoredForm;

/// Limits the search for the heads' prime sizes.
const MAX_HEADS: usize = 256;

pub struct NgramSpec {
    /// The blocks that have the layer, in order.
    layers: Vec<usize>,
    /// The number of tokens in the longest n-gram.
    longest: usize,
    /// The number of hash functions, over all lengths of n-gram.
    heads: usize,
    width: usize,
    taps: usize,
    /// Each head has a prime number of rows that is at least this.
    min_head_rows: usize,
    row_multiple: usize,
    /// The number of tensors that a checkpoint cuts the table into.
    shards: usize,
    seed: u64,
    end_token: u32,
}

impl NgramSpec {
    /// Returns `None` if no block has n-gram embeddings.
    pub fn read(config: &ModelConfig) -> Result<Option<Self>> {
        let fields = config.fields();
        let mut numbers = fields.counts("ple_layer_ids")?.unwrap_or_default();
        if numbers.is_empty() {
            return Ok(None);
        }
        numbers.sort_unstable();
        numbers.dedup();
        let are_layers = numbers.iter().all(|number| (1..=config.layers).contains(number));
        ensure!(are_layers, "`ple_layer_ids` must be from 1 to {}", config.layers);
        let longest = fields.required_size("ngram_size")?;
        ensure!((2..=MAX_NGRAM).contains(&longest), "`ngram_size` must be from 2 to {MAX_NGRAM}");
        let heads = (longest - 1) * fields.required_size("heads_per_ngram")?;
        ensure!(heads <= MAX_HEADS, "it has {heads} n-gram heads, and at most {MAX_HEADS} are supported");
        let width = fields.size("ple_embed_dim")?.unwrap_or(config.hidden);
        ensure!(width.is_multiple_of(heads), "its {heads} n-gram heads do not divide `ple_embed_dim`");
        let first_id = |ids: &Value| u32::try_from(ids.get(0).unwrap_or(ids).as_u64()?).ok();
        let end_token = fields.typed("eos_token_id", "a token id", first_id)?;
        Ok(Some(Self {
            layers: numbers.iter().map(|number| number - 1).collect(),
            longest,
            heads,
            width,
            taps: fields.kernel_size("ple_conv_kernel_size")?,
            min_head_rows: fields.required_size("ngram_vocab_size_base")?,
            row_multiple: fields.required_size("make_ngram_vocab_size_divisible_by")?,
            shards: fields.required_size("split_ngram_parts")?,
            seed: fields.count("seed")?.context("it has no `seed`")? as u64,
            end_token: end_token.context("it has n-gram embeddings, and no `eos_token_id` at which they restart")?,
        }))
    }

    /// Returns the sublayer of the block with the index `layer`, if it has one.
    pub fn build(&self, b: &mut Builder, layer: usize, streams: usize) -> Result<Option<Sublayer>> {
        let Some(index) = self.layers.iter().position(|&own| own == layer) else { return Ok(None) };
        let primes = (self.min_head_rows..).filter(|&number| is_prime(number));
        let head_rows = Vec::from_iter(primes.skip(index * self.heads).take(self.heads));
        let multipliers = self.multipliers(index, b.config.vocabulary);
        let offsets = (0..self.heads).map(|head| head_rows[..head].iter().sum::<usize>() as u64).collect();
        let name = |tensor: &str| format!("ple.ple_embedding.{tensor}");
        b.derived_buffer(&name("layer_multipliers"), multipliers.clone());
        b.derived_buffer(&name("ngram_heads_vocab_sizes"), head_rows.iter().map(|&rows| rows as u64).collect());
        b.derived_buffer(&name("ngram_heads_offsets"), offsets);
        let hash = NgramHash::new(multipliers, &head_rows, self.end_token).context("its n-gram table is too large")?;

        let rows = head_rows.iter().sum::<usize>().next_multiple_of(self.row_multiple);
        let shards =
            StoredForm::Chunks { pattern: b.full_name(&name("ngram_embedding.shard_#.weight")), count: self.shards };
        let forms = vec![shards, StoredForm::Plain];
        let table = b.tensor_with_forms(&name("ngram_embedding.weight"), &[rows, self.width / self.heads], forms);
        let table = b.table(table);

        let hidden = b.config.hidden;
        let channels = streams * hidden;
        let query_norm = b.stream_norm("ple.norm_query", streams);
        let layer = b.replicated(|b| {
            let filter = b.weight("ple.conv1d", &[channels, 1, self.taps]);
            NgramLayer {
                hash: hash.into(),
                table,
                width: self.width,
                streams,
                key: b.replicated_linear("ple.key_proj", self.width, channels, false),
                value: b.replicated_linear("ple.value_proj", self.width, hidden, false),
                key_norm: b.stream_norm("ple.norm_key", streams),
                convolution_norm: b.stream_norm("ple.norm_conv", streams),
                convolution: b.convolution(filter, [channels, self.taps, self.longest], 0),
            }
        });
        Ok(Some(Sublayer::new(Some(query_norm), Layer::Ngrams(layer.into()))))
    }

    /// Returns odd numbers from a SplitMix64 sequence, so small that a token times one fits an int64.
    fn multipliers(&self, layer_index: usize, vocabulary: usize) -> Vec<u64> {
        let limit = (i64::MAX as u64 / vocabulary as u64 / 2).max(1);
        let mut state = self.seed.wrapping_add(10_007 * layer_index as u64).wrapping_add(SPLITMIX_STEP);
        (0..self.longest).map(|_| 2 * (splitmix64(&mut state) % limit) + 1).collect()
    }
}

const SPLITMIX_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

fn splitmix64(state: &mut u64) -> u64 {
    *state = state.wrapping_add(SPLITMIX_STEP);
    let mut mixed = *state;
    mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

fn is_prime(number: usize) -> bool {
    number > 1 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}
