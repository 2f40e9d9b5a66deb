//! A decoder's config, in a form that is common to all families. An option that the decoder does not implement is
//! rejected with an error that names it.

use anyhow::{Context, Result, ensure};
use rlhf_kernels::{Activation, CacheKind, Heads};
use serde_json::{Map, Value};

use crate::arch::builder::{Builder, Declarations, Head, LayerConfig, Training};
use crate::arch::fields::Fields;
use crate::arch::rope;
use crate::layers::Decoder;
use crate::params::{AxisPartition, ParamSpec};
use crate::ranks::ModelPartition;

/// Everything that is specific to one `model_type`.
#[derive(Debug)]
pub(crate) struct Family {
    pub model_type: &'static str,
    /// The `model_type` of its `text_config`, if that tells it from another family with the same `model_type`.
    pub text_model_type: Option<&'static str>,
    /// The start of the family's class names in transformers.
    pub class_prefix: &'static str,
    /// The rest of the name of its language-model class.
    pub language_class_suffix: &'static str,
    /// transformers' defaults for the fields that a config may omit.
    pub defaults: fn() -> Value,
    pub read: fn(Fields) -> Result<Hyperparameters>,
    /// Builds the layers. The order in which it creates parameters fixes the order of sums and of LoRA's random
    /// initialization, so it must not change.
    pub build: fn(&ModelConfig, &mut Builder) -> Result<Decoder>,
    /// The module that contains the embedding and the blocks. If it is not `model`, the decoder's fields are under
    /// `text_config`.
    pub module: &'static str,
    /// Pairs of a prefix of parameter names, and the prefix that replaces it in a checkpoint.
    pub renames: &'static [[&'static str; 2]],
    /// The name prefixes of tensors that text never uses, such as a vision tower's.
    pub carried: &'static [&'static str],
}

/// The hyperparameters that every family has.
pub(crate) struct Hyperparameters {
    pub vocabulary: usize,
    pub context: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    pub heads: Heads,
    pub activation: Activation,
    pub epsilon: f32,
}

#[derive(Clone, Debug)]
pub struct ModelConfig {
    /// The number of rows of the embedding, which may exceed the tokenizer's vocabulary.
    pub vocabulary: usize,
    /// The maximum sequence length, in tokens.
    pub context: usize,
    pub(crate) family: &'static Family,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub layers: usize,
    /// This rank's attention heads. Their `window` is not set, because it differs between layers.
    pub heads: Heads,
    /// The attention heads of the whole model.
    pub(crate) all_heads: Heads,
    pub(crate) partition: ModelPartition,
    pub(crate) activation: Activation,
    pub(crate) epsilon: f32,
    /// Whether the language-model head shares the embedding's weights.
    pub(crate) tied: bool,
    /// Whether the checkpoint is in bfloat16 or float16.
    pub(crate) stored_in_half: bool,
    /// The caches that the layers use in decoding.
    pub(crate) caches: Vec<CacheKind>,
    /// The prefixes of the names of the tensors that the layers leave unread.
    unread: Vec<String>,
    /// The number of MoE layers.
    pub routers: usize,
    /// The number of experts in each MoE layer.
    pub experts: usize,
    /// The contents of `config.json`.
    pub(crate) json: Map<String, Value>,
    /// The text model's fields, with the family's defaults filled in.
    text: Map<String, Value>,
}

const MAX_LAYERS: usize = 4096;

impl Hyperparameters {
    /// Reads the sizes under Llama's field names, which most families share.
    pub fn read(fields: Fields) -> Result<Self> {
        let hidden = fields.required_size("hidden_size")?;
        let query = fields.required_size("num_attention_heads")?;
        let size = fields.size("head_dim")?.unwrap_or(hidden / query);
        let heads = Heads::new(query, fields.size("num_key_value_heads")?.unwrap_or(query), size);
        ensure!(query.is_multiple_of(heads.key), "`num_key_value_heads` does not divide `num_attention_heads`");
        ensure!(size > 0 && size.is_multiple_of(2), "the head size {size} must be even");
        Ok(Self {
            hidden,
            heads,
            context: rope::max_context(fields, fields.size("max_position_embeddings")?.unwrap_or(2048))?,
            epsilon: fields.number("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            activation: fields.activation("hidden_act", "silu")?,
            layers: fields.required_size("num_hidden_layers")?,
            vocabulary: fields.required_size("vocab_size")?,
            intermediate: fields.required_size("intermediate_size")?,
        })
    }
}

impl Family {
    /// A family of language models with Llama's field names.
    pub const fn new(
        model_type: &'static str,
        class_prefix: &'static str,
        defaults: fn() -> Value,
        build: fn(&ModelConfig, &mut Builder) -> Result<Decoder>,
    ) -> Self {
        Self {
            model_type,
            text_model_type: None,
            class_prefix,
            language_class_suffix: "ForCausalLM",
            defaults,
            read: Hyperparameters::read,
            build,
            module: "model",
            renames: &[],
            carried: &[],
        }
    }

    /// The same decoder inside a vision-language model.
    pub const fn with_vision(self, model_type: &'static str, carried: &'static [&'static str]) -> Self {
        Self {
            model_type,
            language_class_suffix: "ForConditionalGeneration",
            module: "model.language_model",
            carried,
            ..self
        }
    }

    pub fn has_vision(&self) -> bool {
        self.module != "model"
    }

    /// Rejects a config whose `architectures` names a class that this family does not run.
    fn check_architectures(&self, given: Fields) -> Result<()> {
        let suffixes =
            [self.language_class_suffix, "ForCausalLM", "Model", "ForTokenClassification", "ForSequenceClassification"];
        for class in given.architectures() {
            let name = class.replace("Text", "");
            let is_known =
                suffixes.iter().any(|suffix| name.eq_ignore_ascii_case(&format!("{}{suffix}", self.class_prefix)));
            ensure!(
                is_known,
                "the architecture `{class}` is not supported for the model_type `{}`; use a causal language model",
                self.model_type
            );
        }
        Ok(())
    }

    pub fn parse(&'static self, given: Fields) -> Result<ModelConfig> {
        self.check_architectures(given)?;
        given.reject_unsupported_weights(self.model_type == "gpt_oss")?;
        let dequantized = crate::files::fp8::dequantized_config(given.0);
        let given = Fields(&dequantized);
        let given_text =
            if self.has_vision() { given.object("text_config")?.context("it has no `text_config`")? } else { given };
        let Value::Object(mut text) = (self.defaults)() else { anyhow::bail!("a family's defaults are no object") };
        text.extend(given_text.0.clone());
        let fields = Fields(&text);
        fields.require_flag("is_causal", true)?;
        let Hyperparameters { vocabulary, context, hidden, intermediate, layers, heads, activation, epsilon } =
            (self.read)(fields)?;
        ensure!(layers <= MAX_LAYERS, "it has {layers} layers, and at most {MAX_LAYERS} are supported");
        let mut tied = given.flag("tie_word_embeddings")?.or(fields.flag("tie_word_embeddings")?).unwrap_or(false);
        // LFM2 has its own name for this flag, which takes precedence.
        if let Some(flag) = fields.flag("tie_embedding")?
            && self.model_type == "lfm2"
        {
            tied = flag;
        }
        let config = ModelConfig {
            vocabulary,
            context,
            family: self,
            hidden,
            intermediate,
            layers,
            heads,
            all_heads: heads,
            partition: ModelPartition::WHOLE,
            activation,
            epsilon,
            tied,
            stored_in_half: given.is_stored_in_half()? || fields.is_stored_in_half()?,
            caches: Vec::new(),
            unread: Vec::new(),
            routers: 0,
            experts: 0,
            json: given.0.clone(),
            text,
        };
        config.partitioned(ModelPartition::WHOLE)
    }

    /// The name of a parameter in a checkpoint.
    pub fn stored_name(&self, name: &str) -> String {
        for [ours, stored] in self.renames {
            if let Some(rest) = name.strip_prefix(ours) {
                return format!("{stored}{rest}");
            }
        }
        name.into()
    }
}

impl ModelConfig {
    /// The config of one rank's partition of the model.
    pub fn partitioned(&self, partition: ModelPartition) -> Result<Self> {
        let queries = AxisPartition::even(self.all_heads.query, partition.tensor);
        let query = queries.local_length();
        let key = queries.kv_heads(self.all_heads.key).local_length();
        let mut config = Self { heads: Heads { query, key, ..self.all_heads }, partition, ..self.clone() };
        let (decoder, declared) = config.declare(Head::Language, &Training::Frozen)?;
        config.caches = declared.caches;
        config.unread = declared.unused;
        config.routers = decoder.routers().count();
        config.experts = decoder.routers().last().map_or(0, |router| router.experts);
        Ok(config)
    }

    pub(crate) fn fields(&self) -> Fields<'_> {
        Fields(&self.text)
    }

    /// The padding token. A classifier reads its result at the last token that differs from it.
    pub fn pad_token(&self) -> Option<u32> {
        let places = [self.json.get("text_config").and_then(Value::as_object), Some(&self.json)];
        places.into_iter().find_map(|fields| u32::try_from(fields?.get("pad_token_id")?.as_u64()?).ok())
    }

    /// Whether the model was saved with a classification head instead of the language-model head.
    pub(crate) fn is_classifier(&self) -> bool {
        Fields(&self.json).is_classifier()
    }

    /// Whether any layer is recurrent, which means that it carries a state from token to token.
    pub fn is_recurrent(&self) -> bool {
        self.caches.iter().any(|cache| matches!(cache, CacheKind::State(_)))
    }

    /// The length of the sliding window, if any layer has one.
    pub(crate) fn window(&self) -> Option<usize> {
        self.caches.iter().find_map(|cache| cache.window())
    }

    /// The distinct heads of this rank's attention layers and indexers.
    pub fn attention_heads(&self) -> Vec<Heads> {
        let mut distinct = Vec::new();
        for heads in self.caches.iter().filter_map(|cache| cache.heads()) {
            if !distinct.contains(&heads) {
                distinct.push(heads);
            }
        }
        distinct
    }

    pub fn model_type(&self) -> &'static str {
        self.family.model_type
    }

    /// The name prefixes of the tensors that are not loaded, and that an export copies unchanged.
    pub(crate) fn unused_prefixes(&self) -> Result<Vec<String>> {
        let mut prefixes = Vec::from_iter(self.family.carried.iter().map(ToString::to_string));
        prefixes.extend_from_slice(&self.unread);
        // DeepSeek stores its multi-token prediction layers after the ordinary ones.
        let mtp_layers = self.fields().count("num_nextn_predict_layers")?.unwrap_or(0).min(MAX_LAYERS);
        prefixes.extend((0..mtp_layers).map(|layer| format!("layers.{}.", self.layers + layer)));
        Ok(prefixes)
    }

    /// Builds the decoder's layers, and returns them with the specs of their parameters. No weights are allocated.
    pub(crate) fn build_decoder(&self, head: Head, training: &Training) -> Result<(Decoder, Vec<ParamSpec>)> {
        let (decoder, declared) = self.declare(head, training)?;
        Ok((decoder, declared.specs))
    }

    /// Like [`build_decoder`](Self::build_decoder), but returns everything that the layers have declared.
    pub(crate) fn declare(&self, head: Head, training: &Training) -> Result<(Decoder, Declarations)> {
        let layer_config = LayerConfig {
            module: self.family.module,
            vocabulary: self.vocabulary,
            context: self.context,
            hidden: self.hidden,
            intermediate: self.intermediate,
            layers: self.layers,
            heads: self.heads,
            all_heads: self.all_heads,
            partition: self.partition,
            activation: self.activation,
            epsilon: self.epsilon,
            tied: self.tied,
            is_classifier: self.is_classifier(),
        };
        let mut builder = Builder::new(layer_config, head, training);
        let decoder = (self.family.build)(self, &mut builder)?;
        Ok((decoder, builder.finish()?))
    }
}
