//! A frozen sequence classifier, as reward models are: a decoder on our runtime, or an encoder on candle-transformers.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use rlhf_kernels::Kernels;
use serde_json::{Map, Value};

use crate::arch::builder::{Head, Training};
use crate::arch::config::Config;
use crate::arch::encoder::{Classify, EncoderConfig};
use crate::arch::fields::Fields;
use crate::arch::{DECODERS, ENCODERS, unsupported};
use crate::files::adapter::StoredAdapter;
use crate::files::export::REWARD_FIELDS;
use crate::files::reader::TensorReader;
use crate::footprint::Footprint;
use crate::model::{Model, Options};
use crate::pass::pack::{Limits, Pack, Sequence, micro_batches};
use crate::ranks::Ranks;

/// A classifier whose weights have not been read.
pub struct ClassifierConfig {
    pub labels: Vec<String>,
    /// Whether each label has a probability of its own.
    pub is_multi_label: bool,
    /// The longest input, in tokens.
    pub context: usize,
    pub vocabulary: usize,
    pub parameters: u64,
    /// If `rlhf reward` made it: `chat` or `text`.
    pub trained_on: Option<String>,
    body: Body<Config, EncoderConfig>,
    pad: Option<u32>,
    adapter: Option<StoredAdapter>,
}

enum Body<D, E> {
    Decoder(D),
    Encoder(E),
}

struct Encoder {
    forward: Box<Classify>,
    device: Device,
}

pub struct Classifier {
    body: Body<Box<Model>, Encoder>,
    pad: Option<u32>,
}

/// Each `[tokens]`.
pub struct ClassifierInput {
    pub ids: Vec<u32>,
    /// Which text of a pair each token is of.
    pub segments: Vec<u32>,
}

impl ClassifierConfig {
    /// A field of `config.json`.
    pub const TRAINED_ON: &str = "rlhf_trained_on";

    /// With an `adapter`, `folder` is its base, which may be a language model.
    pub fn read(folder: &Path, adapter: Option<&StoredAdapter>) -> Result<Self> {
        let path = folder.join("config.json");
        let read_json = |path: &Path| anyhow::Ok(serde_json::from_slice::<Map<String, Value>>(&std::fs::read(path)?)?);
        let read = || {
            let mut json = read_json(&path)?;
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
            format!("cannot use the reward model in {}", adapter.map_or(&path, |it| &it.folder).display())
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
        let (context, parameters, body) = if let Some((_, read)) = ENCODERS.iter().find(|(known, _)| *known == name) {
            ensure!(adapter.is_none(), "an encoder's adapter is not run; merge it into its base, and name that");
            let config = read(fields)?;
            (config.context, config.parameters, Body::Encoder(config))
        } else {
            let family = DECODERS.iter().find(|family| family.model_type == name);
            let config = family.with_context(|| unsupported(name, &ENCODERS.map(|(name, _)| name)))?.parse(fields)?;
            (config.context, Footprint::parameters(&config)?, Body::Decoder(config))
        };
        let (vocabulary, pad) = match &body {
            Body::Decoder(config) => (config.vocabulary, config.pad_token()),
            Body::Encoder(_) => (fields.required_size("vocab_size")?, None),
        };
        let trained_on = fields.text(Self::TRAINED_ON)?.map(Into::into);
        Ok(Self { trained_on, labels, is_multi_label, context, vocabulary, parameters, body, pad, adapter })
    }

    /// A decoder is divided among the ranks as any other model is. An encoder is small, and each rank holds all of it.
    pub fn decoder(&self) -> Option<&Config> {
        if let Body::Decoder(config) = &self.body { Some(config) } else { None }
    }

    pub fn load(&self, folder: &Path, kernels: Arc<dyn Kernels>, ranks: Ranks) -> Result<Classifier> {
        let labels = self.labels.len();
        let body = match &self.body {
            Body::Decoder(_) => {
                let training = self.adapter.as_ref().map_or(Training::Frozen, |it| Training::Lora(it.lora.clone()));
                let mut model =
                    Model::load(folder, Options { kernels, ranks, ..Options::new(Head::Labels(labels), training) })?;
                if let Some(adapter) = &self.adapter {
                    model.load_trained(&adapter.folder)?;
                }
                Body::Decoder(model.into())
            }
            Body::Encoder(config) => {
                let load = || (config.load)(TensorReader::open(folder)?.take_all()?, labels, kernels.device());
                let forward = load().with_context(|| format!("cannot load the model in {}", folder.display()))?;
                Body::Encoder(Encoder { forward, device: kernels.device().clone() })
            }
        };
        Ok(Classifier { body, pad: self.pad })
    }
}

impl Classifier {
    /// As [`Model::together`], around calls of [`logits`](Self::logits).
    pub fn together<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Body::Decoder(model) = &self.body { model.together(work) } else { work() }
    }

    /// Each input's `[labels]` logits. No input is empty.
    pub fn logits(&self, inputs: &[ClassifierInput], limits: Limits) -> Result<Vec<Vec<f32>>> {
        let model = match &self.body {
            Body::Encoder(encoder) => return encoder.logits(inputs, limits.tokens),
            Body::Decoder(model) => model,
        };
        // As transformers does, read the head at the last token that is not the padding token. The one token that
        // "follows" it is never read, and only asks for an output there.
        let end = |ids: &[u32]| ids.iter().rposition(|&id| Some(id) != self.pad).unwrap_or(0);
        let sequences: Vec<Sequence> =
            inputs.iter().map(|input| Sequence { prompt: &input.ids[..=end(&input.ids)], response: &[0] }).collect();
        let mut logits = vec![Vec::new(); inputs.len()];
        for members in micro_batches(&sequences, limits) {
            let pack = Pack::new(&members.iter().map(|&at| sequences[at]).collect::<Vec<_>>(), limits.share_prefixes)?;
            members.into_iter().zip(model.outputs(&pack)?.to_vec2()?).for_each(|(at, row)| logits[at] = row);
        }
        Ok(logits)
    }
}

impl Encoder {
    /// Inputs of one length go together, so there is no padding.
    fn logits(&self, inputs: &[ClassifierInput], most_tokens: usize) -> Result<Vec<Vec<f32>>> {
        let length = |&at: &usize| inputs[at].ids.len();
        let (mut order, mut logits): (Vec<usize>, _) = ((0..inputs.len()).collect(), vec![Vec::new(); inputs.len()]);
        order.sort_by_key(length);
        for equal in order.chunk_by(|a, b| length(a) == length(b)) {
            for members in equal.chunks((most_tokens / length(&equal[0])).max(1)) {
                // [members, length]
                let stack = |field: fn(&ClassifierInput) -> &Vec<u32>| {
                    Tensor::new(members.iter().map(|&at| field(&inputs[at]).clone()).collect::<Vec<_>>(), &self.device)
                };
                let rows = (self.forward)(&stack(|input| &input.ids)?, stack(|input| &input.segments)?)?.to_vec2()?;
                members.iter().zip(rows).for_each(|(&at, row)| logits[at] = row);
            }
        }
        Ok(logits)
    }
}
