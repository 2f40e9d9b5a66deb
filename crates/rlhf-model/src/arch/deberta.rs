//! The subset of the DeBERTa-v2 architecture that DeBERTa-v3 models use.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::debertav2::{Config, DebertaV2SeqClassificationModel};

use crate::arch::encoder;
use crate::arch::encoder::{Classify, EncoderConfig, SharedConfig, SizeKeys};
use crate::arch::fields::Fields;

pub fn read(fields: Fields) -> Result<EncoderConfig> {
    let keys = SizeKeys {
        hidden: "hidden_size",
        intermediate: "intermediate_size",
        layers: "num_hidden_layers",
        heads: "num_attention_heads",
    };
    let SharedConfig { json: mut config, context, parameters } = encoder::read_shared(fields, keys)?;
    config["type_vocab_size"] = 0.into();
    config["layer_norm_eps"] = 1e-7.into();
    let is_labels = |key: &str| key == "id2label" || key == "label2id";
    for (key, value) in fields.0.iter().filter(|(key, value)| !value.is_null() && !is_labels(key)) {
        config[key] = value.clone();
    }
    for key in ["hidden_act", "pooler_hidden_act"] {
        config[key] = encoder::activation(fields, key)?;
    }
    // The next two fields are case-insensitive lists, separated by `|`.
    let words = |text: &str| text.split('|').map(|word| word.trim().to_lowercase()).collect::<Vec<_>>();
    if let Some(kinds) = config["pos_att_type"].as_str() {
        config["pos_att_type"] = words(kinds).into();
    }
    if fields.text("norm_rel_ebd")?.is_some_and(|norms| words(norms).contains(&"layer_norm".into())) {
        config["norm_rel_ebd"] = "layer_norm".into();
    }
    let config: Config = serde_json::from_value(config)?;
    ensure!(config.conv_kernel_size.unwrap_or(0) == 0, "`conv_kernel_size` is not supported; use a DeBERTa-v3 model");
    Ok(EncoderConfig {
        context,
        parameters,
        load: Box::new(move |tensors, labels, device| load(&config, tensors, labels, device)),
    })
}

fn load(config: &Config, tensors: HashMap<String, Tensor>, labels: usize, device: &Device) -> Result<Box<Classify>> {
    let weights = VarBuilder::from_tensors(tensors, DType::F32, device).pp("deberta");
    let labels = (0..labels as u32).map(|id| (id, id.to_string())).collect();
    let model = DebertaV2SeqClassificationModel::load(weights, config, Some(labels))?;
    Ok(Box::new(move |ids, segments| model.forward(ids, Some(segments), None)))
}
