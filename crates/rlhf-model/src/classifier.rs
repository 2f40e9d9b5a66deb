//! Frozen sequence classifiers, which serve as reward models. A decoder runs on this crate's runtime, and an encoder
//! runs on candle-transformers.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use rlhf_kernels::Kernels;
use serde_json::{Map, Value};

use crate::arch::builder::{Head, Training};
use crate::arch::config::ModelConfig;
use crate::arch::encoder::{Classify, EncoderConfig};
use crate::arch::fields::Fields;
use crate::arch::read_config;
use crate::arch::{DECODERS, ENCODERS, unsupported};
use crate::files::adapter::StoredAdapter;
use crate::files::reader::TensorReader;
use crate::footprint::Footprint;
use crate::model::{Model, ModelOptions};
use crate::names::{REWARD_FIELDS, TRAINED_ON};
use crate::pass::micro_batch::{BatchLimits, micro_batches};
use crate::pass::pack::{PackedBatch, Sequence};
use crate::ranks::Ranks;

/// The description of a classifier, which is available before its weights are loaded.
pub struct ClassifierConfig {
    pub labels: Vec<String>,
    /// Whether each label has an independent probability, rather than a share of a softmax.
    pub is_multi_label: bool,
    /// The maximum input length, in tokens.
    pub context: usize,
    pub vocabulary: usize,
    pub parameters: u64,
    /// The format of the training data, `chat` or `text`, if `rlhf reward` trained the model.
    pub trained_on: Option<String>,
    backbone: Backbone<ModelConfig, EncoderConfig>,
    pad: Option<u32>,
    adapter: Option<StoredAdapter>,
}

enum Backbone<D, E> {
    Decoder(D),
    Encoder(E),
}

struct Encoder {
    forward: Box<Classify>,
    device: Device,
}

pub struct Classifier {
    backbone: Backbone<Box<Model>, Encoder>,
    pad: Option<u32>,
}

pub struct ClassifierInput {
    /// The token ids, `[tokens]`.
    pub ids: Vec<u32>,
    /// For each token, which text of a pair it belongs to, `[tokens]`. transformers calls these `token_type_ids`.
    pub segments: Vec<u32>,
}

impl ClassifierConfig {
    /// The field of `config.json` that holds [`Self::trained_on`].
    pub const TRAINED_ON: &str = TRAINED_ON;

    /// Reads the classifier in `folder`. With an `adapter`, `folder` holds the base model, which may be a language
    /// model.
    pub fn read(folder: &Path, adapter: Option<&StoredAdapter>) -> Result<Self> {
        let path = folder.join("config.json");
        let read_json = |path: &Path| anyhow::Ok(serde_json::from_slice::<Map<String, Value>>(&std::fs::read(path)?)?);
        let read = || {
            let mut json = read_config(folder)?;
            if let Some(StoredAdapter { folder, labels, .. }) = adapter {
                let labels =
                    labels.context("the adapter has no `score` head; use one saved for sequence classification")?;
                if json.get("id2label").and_then(Value::as_object).is_none_or(|names| names.len() != labels) {
                    json.remove("id2label");
                    json.insert("num_labels".into(), labels.into());
                }
                if folder.join(REWARD_FIELDS).exists() {
                    json.extend(read_json(&folder.join(REWARD_FIELDS))?);
                }
            }
            Self::parse(json, adapter.cloned())
        };
        read().with_context(|| {
            format!("cannot use the reward model in {}", adapter.map_or(&path, |adapter| &adapter.folder).display())
        })
    }

    fn parse(json: Map<String, Value>, adapter: Option<StoredAdapter>) -> Result<Self> {
        let fields = Fields(&json);
        ensure!(
            fields.is_classifier() || adapter.is_some(),
            "its `architectures` names no classifier, so it has no head that gives a score; use a model saved for \
             sequence classification"
        );
        let labels: Vec<String> = match fields.object("id2label")? {
            Some(names) => {
                let name = |id: usize| names.text(&id.to_string())?.map(Into::into).context("`id2label` has a gap");
                (0..names.0.len()).map(name).collect::<Result<_>>()?
            }
            None => (0..fields.size("num_labels")?.unwrap_or(2)).map(|id| format!("LABEL_{id}")).collect(),
        };
        ensure!(!labels.is_empty(), "`id2label` is empty");
        let is_multi_label = fields.text("problem_type")? == Some("multi_label_classification");
        let name = fields.text("model_type")?.unwrap_or("null");
        let backbone = if let Some((_, read)) = ENCODERS.iter().find(|(known, _)| *known == name) {
            ensure!(adapter.is_none(), "an encoder's adapter is not run; merge it into its base, and name that");
            Backbone::Encoder(read(fields)?)
        } else {
            let family = DECODERS.iter().find(|family| family.model_type == name);
            let family = family.with_context(|| unsupported(name, &ENCODERS.map(|(name, _)| name)))?;
            Backbone::Decoder(family.parse(fields)?)
        };
        let context;
        let parameters;
        let vocabulary;
        let mut pad = None;
        match &backbone {
            Backbone::Decoder(config) => {
                context = config.context;
                parameters = Footprint::parameters(config)?;
                vocabulary = config.vocabulary;
                pad = config.pad_token();
            }
            Backbone::Encoder(config) => {
                context = config.context;
                parameters = config.parameters;
                vocabulary = fields.required_size("vocab_size")?;
            }
        }
        let trained_on = fields.text(Self::TRAINED_ON)?.map(Into::into);
        Ok(Self { trained_on, labels, is_multi_label, context, vocabulary, parameters, backbone, pad, adapter })
    }

    /// The config of a decoder backbone, which is partitioned across ranks like any other model. An encoder is small,
    /// so every rank holds all of it.
    pub fn decoder(&self) -> Option<&ModelConfig> {
        if let Backbone::Decoder(config) = &self.backbone { Some(config) } else { None }
    }

    pub fn load(&self, folder: &Path, kernels: Arc<dyn Kernels>, ranks: Ranks) -> Result<Classifier> {
        let labels = self.labels.len();
        let backbone = match &self.backbone {
            Backbone::Decoder(_) => {
                let training =
                    self.adapter.as_ref().map_or(Training::Frozen, |adapter| Training::Lora(adapter.lora.clone()));
                let mut model = Model::load(
                    folder,
                    ModelOptions { kernels, ranks, ..ModelOptions::new(Head::Labels(labels), training) },
                )?;
                if let Some(adapter) = &self.adapter {
                    model.load_trained(&adapter.folder)?;
                }
                Backbone::Decoder(model.into())
            }
            Backbone::Encoder(config) => {
                let load = || (config.load)(TensorReader::open(folder)?.take_all()?, labels, kernels.device());
                let forward = load().with_context(|| format!("cannot load the model in {}", folder.display()))?;
                Backbone::Encoder(Encoder { forward, device: kernels.device().clone() })
            }
        };
        Ok(Classifier { backbone, pad: self.pad })
    }
}

impl Classifier {
    /// Calls of [`logits`](Self::logits) must run inside this. See [`Model::in_lockstep`].
    pub fn together<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Backbone::Decoder(model) = &self.backbone { model.in_lockstep(work) } else { work() }
    }

    /// Returns each input's logits, `[labels]`. No input may be empty.
    pub fn logits(&self, inputs: &[ClassifierInput], limits: BatchLimits) -> Result<Vec<Vec<f32>>> {
        let model = match &self.backbone {
            Backbone::Encoder(encoder) => return encoder.logits(inputs, limits.tokens),
            Backbone::Decoder(model) => model,
        };
        // As in transformers, the head is read at the last token that is not the padding token.
        let last_token = |ids: &[u32]| ids.iter().rposition(|&id| Some(id) != self.pad).unwrap_or(0);
        let sequences: Vec<Sequence> =
            inputs.iter().map(|input| Sequence::last_position(&input.ids[..=last_token(&input.ids)])).collect();
        let mut logits = vec![Vec::new(); inputs.len()];
        for members in micro_batches(&sequences, limits) {
            let batch = Vec::from_iter(members.iter().map(|&index| sequences[index]));
            let rows = model.outputs(&PackedBatch::new(&batch, limits.share_prefixes)?)?.to_vec2()?;
            for (index, row) in members.into_iter().zip(rows) {
                logits[index] = row;
            }
        }
        Ok(logits)
    }
}

impl Encoder {
    /// Batches inputs of equal length together, so that no padding is needed.
    fn logits(&self, inputs: &[ClassifierInput], max_tokens: usize) -> Result<Vec<Vec<f32>>> {
        let length = |&index: &usize| inputs[index].ids.len();
        let mut logits = vec![Vec::new(); inputs.len()];
        let mut order: Vec<usize> = (0..inputs.len()).collect();
        order.sort_by_key(length);
        for same_length in order.chunk_by(|a, b| length(a) == length(b)) {
            let batch_size = (max_tokens / length(&same_length[0])).max(1);
            for members in same_length.chunks(batch_size) {
                // Both tensors are `[members, length]`.
                let ids = Vec::from_iter(members.iter().map(|&index| inputs[index].ids.clone()));
                let segments = Vec::from_iter(members.iter().map(|&index| inputs[index].segments.clone()));
                let output = (self.forward)(&Tensor::new(ids, &self.device)?, Tensor::new(segments, &self.device)?)?;
                for (&index, row) in members.iter().zip(output.to_vec2()?) {
                    logits[index] = row;
                }
            }
        }
        Ok(logits)
    }
}
