//! What a decoder's config comes to, whatever its family. What the decoder cannot honour is refused by name.

use anyhow::{Context, Result, ensure};
use rlhf_kernels::{Activation, Cache, Heads};
use serde_json::{Map, Value};

use crate::arch::builder::{Builder, Head, Training};
use crate::arch::fields::Fields;
use crate::arch::rope;
use crate::layers::Decoder;
use crate::params::{Parts, Spec};
use crate::ranks::Division;

#[derive(Debug)]
pub(crate) struct Family {
    pub model_type: &'static str,
    /// How transformers' class names begin, and how that of the language model ends.
    pub class: [&'static str; 2],
    /// transformers', for the fields that a config may leave out.
    pub defaults: fn() -> Value,
    pub read: fn(Fields) -> Result<Sizes>,
    /// Names the parts. Their order is that of the parameters, and so of sums and of LoRA's random draws.
    pub build: fn(&Config, &mut Builder) -> Result<Decoder>,
    /// The module of the embedding and the blocks. If it is not `model`, the fields are under `text_config`.
    pub module: &'static str,
    /// What takes the place of these starts of names in a checkpoint.
    pub renames: &'static [[&'static str; 2]],
    /// How the names begin of the tensors that text never touches.
    pub carried: &'static [&'static str],
}

/// What every family has.
pub(crate) struct Sizes {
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
pub struct Config {
    /// Rows of the embedding, which may outnumber the tokenizer's tokens.
    pub vocabulary: usize,
    /// The longest sequence, in tokens.
    pub context: usize,
    pub(crate) family: &'static Family,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub layers: usize,
    /// With no window: this rank's, and the whole model's.
    pub heads: Heads,
    pub(crate) all_heads: Heads,
    pub(crate) division: Division,
    pub(crate) activation: Activation,
    pub(crate) epsilon: f32,
    pub(crate) tied: bool,
    pub(crate) stored_in_half: bool,
    /// Each layer's.
    pub(crate) caches: Vec<Cache>,
    /// The layers that have experts.
    pub routers: usize,
    /// In each of those.
    pub experts: usize,
    /// As it was given; and the text model's fields, with the family's defaults.
    pub(crate) json: Map<String, Value>,
    text: Map<String, Value>,
}

const MOST_LAYERS: usize = 4096;

impl Sizes {
    /// By Llama's names, which most families share.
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
            context: rope::context(fields, fields.size("max_position_embeddings")?.unwrap_or(2048))?,
            epsilon: fields.number("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            activation: fields.activation("hidden_act", "silu")?,
            layers: fields.required_size("num_hidden_layers")?,
            vocabulary: fields.required_size("vocab_size")?,
            intermediate: fields.required_size("intermediate_size")?,
        })
    }
}

impl Family {
    /// A language model with Llama's fields.
    pub const fn new(
        [model_type, class]: [&'static str; 2],
        defaults: fn() -> Value,
        build: fn(&Config, &mut Builder) -> Result<Decoder>,
    ) -> Self {
        let class = [class, "ForCausalLM"];
        let read = Sizes::read;
        Self { model_type, class, defaults, read, build, module: "model", renames: &[], carried: &[] }
    }

    /// The same within a vision-language model.
    pub const fn with_vision(self, model_type: &'static str, carried: &'static [&'static str]) -> Self {
        let class = [self.class[0], "ForConditionalGeneration"];
        Self { model_type, class, module: "model.language_model", carried, ..self }
    }

    pub fn has_vision(&self) -> bool {
        self.module != "model"
    }

    pub fn parse(&'static self, given: Fields) -> Result<Config> {
        let ends = [self.class[1], "ForCausalLM", "Model", "ForTokenClassification", "ForSequenceClassification"];
        for class in given.architectures() {
            let is = |end: &&str| class.replace("Text", "").eq_ignore_ascii_case(&format!("{}{end}", self.class[0]));
            ensure!(
                ends.iter().any(is),
                "the architecture `{class}` is not supported for the model_type `{}`; use a causal language model",
                self.model_type
            );
        }
        given.refuse_other_weights(self.model_type == "gpt_oss")?;
        let own =
            if self.has_vision() { given.object("text_config")?.context("it has no `text_config`")? } else { given };
        let Value::Object(mut text) = (self.defaults)() else { anyhow::bail!("a family's defaults are no object") };
        text.extend(own.0.clone());
        let fields = Fields(&text);
        fields.require("is_causal", true)?;
        let Sizes { vocabulary, context, hidden, intermediate, layers, heads, activation, epsilon } =
            (self.read)(fields)?;
        ensure!(layers <= MOST_LAYERS, "it has {layers} layers, and at most {MOST_LAYERS} are supported");
        let tied = given.flag("tie_word_embeddings")?.or(fields.flag("tie_word_embeddings")?).unwrap_or(false);
        let config = Config {
            vocabulary,
            context,
            family: self,
            hidden,
            intermediate,
            layers,
            heads,
            all_heads: heads,
            division: Division::WHOLE,
            activation,
            epsilon,
            tied: fields.flag("tie_embedding")?.filter(|_| self.model_type == "lfm2").unwrap_or(tied),
            stored_in_half: given.is_stored_in_half()? || fields.is_stored_in_half()?,
            caches: Vec::new(),
            routers: 0,
            experts: 0,
            json: given.0.clone(),
            text,
        };
        config.divided(Division::WHOLE)
    }

    /// Of a parameter, in a checkpoint.
    pub fn stored_name(&self, name: &str) -> String {
        let renamed =
            self.renames.iter().find_map(|[ours, theirs]| Some(format!("{theirs}{}", name.strip_prefix(ours)?)));
        renamed.unwrap_or_else(|| name.into())
    }
}

impl Config {
    /// As one rank sees it.
    pub fn divided(&self, division: Division) -> Result<Self> {
        let queries = Parts::even(self.all_heads.query, division.tensor);
        let query = queries.own_length();
        let key = queries.keys(self.all_heads.key).own_length();
        let mut config = Self { heads: Heads { query, key, ..self.all_heads }, division, ..self.clone() };
        let (decoder, _) = config.plan(Head::Language, &Training::Frozen)?;
        config.caches = decoder.blocks.iter().map(|block| block.mixer.layer.cache()).collect();
        (config.routers, config.experts) = decoder.routers().fold((0, 0), |(count, _), it| (count + 1, it.experts));
        Ok(config)
    }

    pub(crate) fn fields(&self) -> Fields<'_> {
        Fields(&self.text)
    }

    /// A classifier reads its result at the last token that is not this one.
    pub fn pad_token(&self) -> Option<u32> {
        let places = [self.json.get("text_config").and_then(Value::as_object), Some(&self.json)];
        places.into_iter().find_map(|fields| u32::try_from(fields?.get("pad_token_id")?.as_u64()?).ok())
    }

    /// Whether it was saved with a classification head in place of the language-model head.
    pub(crate) fn is_classifier(&self) -> bool {
        Fields(&self.json).is_classifier()
    }

    /// Whether any layer carries a state from token to token.
    pub fn recurs(&self) -> bool {
        self.caches.iter().any(|cache| matches!(cache, Cache::State(_)))
    }

    /// That of the layers that have one.
    pub(crate) fn window(&self) -> Option<usize> {
        self.caches.iter().find_map(|cache| if let Cache::Window(window) = cache { Some(*window) } else { None })
    }

    pub fn model_type(&self) -> &'static str {
        self.family.model_type
    }

    /// How the names begin of the tensors that are not loaded, and go to the export as they are.
    pub(crate) fn carried(&self) -> Result<Vec<String>> {
        // DeepSeek's layers for predicting further tokens follow the others.
        let further = 0..self.fields().count("num_nextn_predict_layers")?.unwrap_or(0).min(MOST_LAYERS);
        let further = further.map(|layer| format!("layers.{}.", self.layers + layer));
        Ok(self.family.carried.iter().map(ToString::to_string).chain(further).collect())
    }

    /// The decoder's structure, and the parameters that it needs.
    pub(crate) fn plan(&self, head: Head, training: &Training) -> Result<(Decoder, Vec<Spec>)> {
        let mut builder = Builder::new(self, head, training);
        Ok(((self.family.build)(self, &mut builder)?, builder.finish()?))
    }
}
