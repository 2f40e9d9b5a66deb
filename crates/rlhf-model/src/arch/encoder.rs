//! DistilBERT and DeBERTa-v2 sequence classifiers, through candle-transformers, in float32.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use candle_core::{DType, Device, IndexOp, Module, Tensor};
use candle_nn::{Linear, VarBuilder, linear};
use candle_transformers::models::{bert, debertav2};
use serde_json::{Map, Value, json};

use crate::arch::fields::Fields;
use crate::classifier::ClassifierInput;
use crate::files::reader::Weights;

/// DistilBERT is BERT without segment embeddings, under other names. It is run as BERT, because candle's own DistilBERT
/// approximates GELU, which moves its scores in the third digit.
const AS_BERT: [(&str, &str); 10] = [
    ("distilbert.embeddings.", "embeddings."),
    ("distilbert.transformer.", "encoder."),
    (".q_lin.", ".self.query."),
    (".k_lin.", ".self.key."),
    (".v_lin.", ".self.value."),
    (".out_lin.", ".output.dense."),
    (".sa_layer_norm.", ".attention.output.LayerNorm."),
    (".ffn.lin1.", ".intermediate.dense."),
    (".ffn.lin2.", ".output.dense."),
    (".output_layer_norm.", ".output.LayerNorm."),
];

pub(crate) struct EncoderConfig {
    pub context: usize,
    /// Of the embedding and the blocks' matrices.
    pub parameters: u64,
    family: Family,
}

enum Family {
    DistilBert(bert::Config),
    Deberta(Box<debertav2::Config>),
}

pub(crate) enum Encoder {
    DistilBert { body: Box<bert::BertModel>, pre_classifier: Linear, classifier: Linear },
    Deberta(Box<debertav2::DebertaV2SeqClassificationModel>),
}

impl EncoderConfig {
    pub fn parse(json: &Map<String, Value>) -> Result<Self> {
        let own: &[&str] = if json["model_type"] == "distilbert" { &["dim", "n_heads", "n_layers"] } else { &[] };
        let json = &Fields(json).with_aliases(own);
        let fields = Fields(json);
        fields.refuse_other_weights()?;
        fields.require("is_causal", false)?;
        let is_distilbert = json["model_type"] == "distilbert";
        let size =
            |distilbert: &str, deberta: &str| fields.required_size(if is_distilbert { distilbert } else { deberta });
        let (hidden, intermediate) = (size("dim", "hidden_size")?, size("hidden_dim", "intermediate_size")?);
        let (layers, heads) = (size("n_layers", "num_hidden_layers")?, size("n_heads", "num_attention_heads")?);
        let (vocabulary, context) =
            (fields.required_size("vocab_size")?, fields.size("max_position_embeddings")?.unwrap_or(512));

        // transformers' defaults, for what candle requires and a config may leave out.
        let mut config = json!({
            "vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate,
            "num_hidden_layers": layers, "num_attention_heads": heads, "max_position_embeddings": context,
            "initializer_range": 0.02, "pad_token_id": 0,
            "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "pooler_dropout": 0.0,
            "type_vocab_size": usize::from(is_distilbert), "layer_norm_eps": if is_distilbert { 1e-12 } else { 1e-7 },
            "relative_attention": false, "max_relative_positions": -1, "position_biased_input": true,
            "pos_att_type": [], "pooler_hidden_size": hidden,
        });
        let family = if is_distilbert {
            config["hidden_act"] = activation(fields, "activation")?;
            Family::DistilBert(serde_json::from_value(config)?)
        } else {
            let is_labels = |key: &str| key == "id2label" || key == "label2id";
            for (key, value) in json.iter().filter(|(key, value)| !value.is_null() && !is_labels(key)) {
                config[key] = value.clone();
            }
            for key in ["hidden_act", "pooler_hidden_act"] {
                config[key] = activation(fields, key)?;
            }
            // Each may be several words between bars, in any case.
            let words = |text: &str| text.split('|').map(|word| word.trim().to_lowercase()).collect::<Vec<_>>();
            if let Some(kinds) = config["pos_att_type"].as_str() {
                config["pos_att_type"] = words(kinds).into();
            }
            if fields.text("norm_rel_ebd")?.is_some_and(|norms| words(norms).contains(&"layer_norm".into())) {
                config["norm_rel_ebd"] = "layer_norm".into();
            }
            let config: debertav2::Config = serde_json::from_value(config)?;
            ensure!(
                config.conv_kernel_size.unwrap_or(0) == 0,
                "`conv_kernel_size` is not supported; use a DeBERTa-v3 model"
            );
            Family::Deberta(config.into())
        };
        let [vocabulary, hidden, intermediate, layers] =
            [vocabulary, hidden, intermediate, layers].map(|size| size as u64);
        let parameters =
            (vocabulary * hidden).saturating_add(layers.saturating_mul(hidden * (4 * hidden + 2 * intermediate)));
        Ok(Self { context, parameters, family })
    }

    pub fn load(&self, folder: &Path, labels: usize, device: &Device) -> Result<Encoder> {
        let tensors = Weights::open(folder)?.take_all()?;
        match &self.family {
            Family::DistilBert(config) => {
                let rename =
                    |name: String| AS_BERT.iter().fold(name, |name, (theirs, berts)| name.replace(theirs, berts));
                let mut tensors: HashMap<_, _> =
                    tensors.into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
                let hidden = config.hidden_size;
                let no_segments = Tensor::zeros((1, hidden), DType::F32, device)?;
                tensors.insert("embeddings.token_type_embeddings.weight".into(), no_segments);
                let weights = VarBuilder::from_tensors(tensors, DType::F32, device);
                Ok(Encoder::DistilBert {
                    pre_classifier: linear(hidden, hidden, weights.pp("pre_classifier"))?,
                    classifier: linear(hidden, labels, weights.pp("classifier"))?,
                    body: bert::BertModel::load(weights, config)?.into(),
                })
            }
            Family::Deberta(config) => {
                let weights = VarBuilder::from_tensors(tensors, DType::F32, device).pp("deberta");
                let labels = (0..labels as u32).map(|id| (id, id.to_string())).collect();
                Ok(Encoder::Deberta(
                    debertav2::DebertaV2SeqClassificationModel::load(weights, config, Some(labels))?.into(),
                ))
            }
        }
    }
}

/// As candle names it.
fn activation(fields: Fields, key: &str) -> Result<Value> {
    match fields.text(key)?.unwrap_or("gelu") {
        name @ ("gelu" | "relu") => Ok(name.into()),
        "gelu_new" | "gelu_pytorch_tanh" => Ok("geluapproximate".into()),
        other => bail!("`{key}` is `{other}`, which is not supported; gelu, gelu_new and relu are"),
    }
}

impl Encoder {
    /// Inputs of one length go together, so there is no padding.
    pub fn logits(&self, inputs: &[ClassifierInput], most_tokens: usize) -> Result<Vec<Vec<f32>>> {
        let length = |&at: &usize| inputs[at].ids.len();
        let (mut order, mut logits): (Vec<usize>, _) = ((0..inputs.len()).collect(), vec![Vec::new(); inputs.len()]);
        order.sort_by_key(length);
        for equal in order.chunk_by(|a, b| length(a) == length(b)) {
            for members in equal.chunks((most_tokens / length(&equal[0])).max(1)) {
                // [members, length]
                let stack = |field: fn(&ClassifierInput) -> &Vec<u32>| {
                    Tensor::new(members.iter().map(|&at| field(&inputs[at]).clone()).collect::<Vec<_>>(), self.device())
                };
                let rows = self.forward(&stack(|input| &input.ids)?, stack(|input| &input.segments)?)?.to_vec2()?;
                members.iter().zip(rows).for_each(|(&at, row)| logits[at] = row);
            }
        }
        Ok(logits)
    }

    fn device(&self) -> &Device {
        match self {
            Self::DistilBert { body, .. } => &body.device,
            Self::Deberta(model) => &model.device,
        }
    }

    /// `[sequences, labels]`
    fn forward(&self, ids: &Tensor, segments: Tensor) -> candle_core::Result<Tensor> {
        match self {
            Self::DistilBert { body, pre_classifier, classifier } => {
                let first = body.forward(ids, &ids.zeros_like()?, None)?.i((.., 0))?.contiguous()?;
                classifier.forward(&pre_classifier.forward(&first)?.relu()?)
            }
            Self::Deberta(model) => model.forward(ids, Some(segments), None),
        }
    }
}
