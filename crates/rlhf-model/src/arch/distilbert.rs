//! DistilBERT: BERT without segment embeddings, under other names. It is run as BERT, because candle's own DistilBERT
//! approximates GELU, which moves its scores in the third digit.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::{DType, Device, IndexOp, Module, Tensor};
use candle_nn::{VarBuilder, linear};
use candle_transformers::models::bert;

use crate::arch::encoder;
use crate::arch::encoder::{Classify, EncoderConfig};
use crate::arch::fields::Fields;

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

pub fn read(given: Fields) -> Result<EncoderConfig> {
    let fields = Fields(&given.with_aliases(&["dim", "n_heads", "n_layers"]));
    let (mut config, context, parameters) = encoder::read_shared(fields, ["dim", "hidden_dim", "n_layers", "n_heads"])?;
    (config["type_vocab_size"], config["layer_norm_eps"]) = (1.into(), 1e-12.into());
    config["hidden_act"] = encoder::activation(fields, "activation")?;
    let config = serde_json::from_value(config)?;
    Ok(EncoderConfig { context, parameters, load: Box::new(move |all, labels, on| load(&config, all, labels, on)) })
}

fn load(config: &bert::Config, all: HashMap<String, Tensor>, labels: usize, device: &Device) -> Result<Box<Classify>> {
    let rename = |name: String| AS_BERT.iter().fold(name, |name, (theirs, berts)| name.replace(theirs, berts));
    let mut all: HashMap<_, _> = all.into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
    let hidden = config.hidden_size;
    all.insert("embeddings.token_type_embeddings.weight".into(), Tensor::zeros((1, hidden), DType::F32, device)?);
    let weights = VarBuilder::from_tensors(all, DType::F32, device);
    let pre_classifier = linear(hidden, hidden, weights.pp("pre_classifier"))?;
    let classifier = linear(hidden, labels, weights.pp("classifier"))?;
    let body = bert::BertModel::load(weights, config)?;
    Ok(Box::new(move |ids, _| {
        let first = body.forward(ids, &ids.zeros_like()?, None)?.i((.., 0))?.contiguous()?;
        classifier.forward(&pre_classifier.forward(&first)?.relu()?)
    }))
}
