//! What a decoder's config comes to, whatever its family. What the decoder cannot honour is refused by name.

use anyhow::{Result, ensure};
use rlhf_kernels::{Activation, Heads};
use serde_json::{Map, Value};

use crate::arch::builder::{Builder, Head, Training};
use crate::arch::fields::Fields;
use crate::layers::Decoder;
use crate::params::Spec;

#[derive(Debug)]
pub(crate) struct Family {
    pub model_type: &'static str,
    /// How transformers' class names begin, and how that of the language model ends.
    pub class: [&'static str; 2],
    pub read: fn(Fields) -> Result<Config>,
    /// Names the parts. Their order is that of the parameters, and so of sums and of LoRA's random draws.
    pub build: fn(&Config, &mut Builder) -> Decoder,
}

#[derive(Clone, Debug)]
pub struct Config {
    /// Rows of the embedding, which may outnumber the tokenizer's tokens.
    pub vocabulary: usize,
    /// The longest sequence, in tokens.
    pub context: usize,
    pub(crate) family: &'static Family,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub layers: usize,
    pub heads: Heads,
    pub(crate) activation: Activation,
    pub(crate) epsilon: f32,
    /// `[head size / 2]`, in radians for each position; `None` where positions are learned.
    pub(crate) rope: Option<Vec<f32>>,
    /// Of sliding attention, where the config turns that on.
    pub(crate) window: Option<usize>,
    pub(crate) tied: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) stored_in_half: bool,
    pub(crate) json: Map<String, Value>,
}

impl Family {
    pub fn parse(&self, fields: Fields) -> Result<Config> {
        let classes = ["ForCausalLM", "LMHeadModel", "Model", "ForTokenClassification", "ForSequenceClassification"];
        for class in fields.architectures() {
            let known = classes.iter().any(|end| class.eq_ignore_ascii_case(&format!("{}{end}", self.class[0])));
            ensure!(known, "the architecture `{class}` is not supported; use a causal language model");
        }
        fields.refuse_other_weights()?;
        fields.require("is_causal", true)?;
        let config = (self.read)(fields)?;
        refuse_windows(fields, &config).map(|()| config)
    }
}

impl Config {
    /// A classifier reads its result at the last token that is not this one.
    pub fn pad_token(&self) -> Option<u32> {
        u32::try_from(self.json.get("pad_token_id")?.as_u64()?).ok()
    }

    /// Whether it was saved with a classification head in place of the language-model head.
    pub(crate) fn is_classifier(&self) -> bool {
        Fields(&self.json).is_classifier()
    }

    /// The decoder's structure, and the parameters that it needs.
    pub(crate) fn plan(&self, head: Head, training: &Training) -> Result<(Decoder, Vec<Spec>)> {
        let mut builder = Builder::new(head, training, self.layers, self.is_classifier());
        Ok(((self.family.build)(self, &mut builder), builder.finish()?))
    }
}

/// A sliding window matters only if a layer has it, and a sequence can be longer.
fn refuse_windows(fields: Fields, &Config { window, layers, context, .. }: &Config) -> Result<()> {
    let Some(kinds) = fields.typed("layer_types", "a list", Value::as_array)? else {
        let first = fields.typed("max_window_layers", "a whole number", Value::as_i64)?.unwrap_or(28);
        ensure!(
            window.is_none_or(|window| window >= context) || first >= layers as i64,
            "`use_sliding_window` gives the layers from {first} on a window, and only full attention is supported"
        );
        return Ok(());
    };
    for kind in kinds {
        ensure!(
            kind == "full_attention" || (kind == "sliding_attention" && window.is_some_and(|window| window >= context)),
            "`layer_types` holds {kind}, and only full_attention is supported"
        );
    }
    Ok(())
}
