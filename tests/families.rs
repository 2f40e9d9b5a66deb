//! The tiny model of each family. Those in the repository are compact, as `data/reference/families/README.md` says.

#![allow(dead_code)]

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde_json::Value;

use crate::common::{Sandbox, read_json, tensors};

pub const FAMILIES: [&str; 15] = [
    "llama",
    "qwen2_yarn",
    "mistral",
    "gemma3",
    "phi3",
    "olmo3",
    "smollm3",
    "qwen3_moe",
    "mixtral",
    "granitemoe",
    "gpt_oss",
    "deepseek_v3",
    "qwen3_5",
    "qwen3_5_moe",
    "lfm2",
];

pub fn recurs(family: &str) -> bool {
    family.starts_with("qwen3_5") || family == "lfm2"
}

/// From -1 to 1, by the top 16 bits of SplitMix64.
fn uniform(seed: u64) -> impl Iterator<Item = f32> {
    let mix = |x: u64, (shift, factor): (u32, u64)| (x ^ (x >> shift)).wrapping_mul(factor);
    let states = (1_u64..).map(move |nth| nth.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(seed));
    let mixed = states.map(move |state| mix(mix(state, (30, 0xbf58_476d_1ce4_e5b9)), (27, 0x94d0_49bb_1331_11eb)));
    mixed.map(|bits| (bits >> 48) as f32 / 32768.0 - 1.0)
}

fn field<T: serde::de::DeserializeOwned>(recipe: &Value, name: &str) -> T {
    serde_json::from_value(recipe[name].clone()).unwrap()
}

fn expand(recipe: &Value) -> Tensor {
    let shape: Vec<usize> = field(recipe, "shape");
    let values: Vec<f32> = match recipe["seed"].as_u64() {
        Some(seed) => uniform(seed)
            .map(|unit| unit * recipe["bound"].as_f64().unwrap() as f32)
            .take(shape.iter().product())
            .collect(),
        None => field(recipe, "values"),
    };
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap()
}

impl Sandbox {
    /// Makes `families/NAME` a whole model folder, and gives that path.
    pub fn add_family(&self, name: &str) -> String {
        let source = self.reference.join("families");
        let folder = format!("families/{name}");
        let copy = |from: &Path, to: &str| self.write(to, std::fs::read(from).unwrap());
        for file in
            ["overrides.txt", "trajectories.parquet", &format!("{name}/config.json"), &format!("{name}/config.v5.json")]
        {
            copy(&source.join(file), &format!("families/{file}"));
        }
        for file in ["tokenizer.json", "tokenizer_config.json"] {
            copy(&self.path("models/llama").join(file), &format!("{folder}/{file}"));
        }
        let weights = match self.recipes(name) {
            Some(recipes) => recipes.iter().map(|(name, recipe)| (name.clone(), expand(recipe))).collect(),
            None => tensors(&source.join(name).join("model.safetensors")),
        };
        candle_core::safetensors::save(&weights, self.path(&folder).join("model.safetensors")).unwrap();
        folder
    }

    fn recipes(&self, family: &str) -> Option<HashMap<String, Value>> {
        let path = self.reference.join("families").join(family).join("tensors.json");
        path.exists().then(|| serde_json::from_value(read_json(&path)).unwrap())
    }

    /// That `model` is the family's after the reference update.
    #[track_caller]
    pub fn assert_updated(&self, model: &str, family: &str) {
        let start = format!("families/{family}");
        let Some(recipes) = self.recipes(family) else {
            return self.assert_same_update(
                model,
                &tensors(&self.reference.join(&start).join("after.safetensors")),
                &start,
            );
        };
        let got = self.weights(model);
        let start = self.weights(&start);
        assert_eq!(got.len(), recipes.len(), "{family}");
        for (name, recipe) in recipes {
            let update = (&got[&name] - &start[&name]).unwrap().flatten_all().unwrap();
            let update = update.to_dtype(DType::F64).unwrap().to_vec1::<f64>().unwrap();
            let mut signs = uniform(0).map(f32::signum);
            // The mean square of a vector's sums with random signs is that of its length.
            let miss =
                |want: f64| update.iter().zip(&mut signs).map(|(x, sign)| x * f64::from(sign)).sum::<f64>() - want;
            let misses: Vec<f64> = field::<Vec<f64>>(&recipe, "projections").into_iter().map(miss).collect();
            let error = (misses.iter().map(|miss| miss * miss).sum::<f64>() / misses.len() as f64).sqrt();
            let moved: f64 = field(&recipe, "moved");
            assert!(error <= 0.5e-3 * moved, "{family}, {model}: {name} is off by about {error}, and moved by {moved}");
        }
    }
}
