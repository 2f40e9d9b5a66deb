//! DistilBERT, which is BERT without segment embeddings and with other tensor names. It runs as candle's BERT, because
//! candle's DistilBERT approximates GELU, which changes the scores in the third digit.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::{DType, Device, IndexOp, Module, Tensor};
use candle_nn::{VarBuilder, linear};
use candle_transformers::models::bert;

use crate::arch::encoder;
use crate::arch::encoder::{Classify, EncoderConfig, SharedConfig, SizeKeys};
use crate::arch::fields::Fields;

/// Parts of DistilBERT's tensor names, and their equivalents in BERT.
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
    let keys = SizeKeys { hidden: "dim", intermediate: "hidden_dim", layers: "n_layers", heads: "n_heads" };
    let SharedConfig { json: mut config, context, parameters } = encoder::read_shared(fields, keys)?;
    config["type_vocab_size"] = 1.into();
    config["layer_norm_eps"] = 1e-12.into();
    config["hidden_act"] = encoder::activation(fields, "activation")?;
    let config = serde_json::from_value(config)?;
    Ok(EncoderConfig {
        context,
        parameters,
        load: Box::new(move |tensors, labels, device| load(&config, tensors, labels, device)),
    })
}

fn load(
    config: &bert::Config,
    tensors: HashMap<String, Tensor>,
    labels: usize,
    device: &Device,
) -> Result<Box<Classify>> {
    let rename = |name: String| AS_BERT.iter().fold(name, |name, (from, to)| name.replace(from, to));
    let mut tensors: HashMap<_, _> = tensors.into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
    let hidden = config.hidden_size;
    tensors.insert("embeddings.token_type_embeddings.weight".into(), Tensor::zeros((1, hidden), DType::F32, device)?);
    let weights = VarBuilder::from_tensors(tensors, DType::F32, device);
    let pre_classifier = linear(hidden, hidden, weights.pp("pre_classifier"))?;
    let classifier = linear(hidden, labels, weights.pp("classifier"))?;
    let body = bert::BertModel::load(weights, config)?;
    Ok(Box::new(move |ids, _| {
        let cls_hidden = body.forward(ids, &ids.zeros_like()?, None)?.i((.., 0))?.contiguous()?;
        classifier.forward(&pre_classifier.forward(&cls_hidden)?.relu()?)
    }))
}
