//! A tiny model of each family. The repository stores their weights as seeds, and their expected updates as random
//! projections. `data/reference/families/README.md` describes both.

#![allow(dead_code)]

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde_json::Value;

use crate::common::{Sandbox, read_json, tensors};

pub const FAMILIES: [&str; 29] = [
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
    "olmo2",
    "granite",
    "qwen2_moe",
    "glm4_moe",
    "glm4_moe_lite",
    "glm4",
    "qwen3_next",
    "gemma2",
    "ministral3",
    "gemma4",
    "gemma4_moe",
    "qwen4",
    "qwen4_moe",
    "nemotron_h",
];

/// Returns whether a family has recurrent layers.
pub fn is_recurrent(family: &str) -> bool {
    ["qwen3_5", "qwen3_next", "qwen4", "lfm2", "nemotron_h"].iter().any(|start| family.starts_with(start))
}

/// Generates numbers from -1 to 1, from the top 16 bits of SplitMix64.
fn uniform(seed: u64) -> impl Iterator<Item = f32> {
    (1_u64..).map(move |count| {
        let mut state = count.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(seed);
        state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (state >> 48) as f32 / 32768.0 - 1.0
    })
}

fn field<T: serde::de::DeserializeOwned>(entry: &Value, name: &str) -> T {
    serde_json::from_value(entry[name].clone()).unwrap()
}

/// Builds a tensor's initial value from its entry in `tensors.json`.
fn initial_tensor(entry: &Value) -> Tensor {
    let shape: Vec<usize> = field(entry, "shape");
    let values: Vec<f32> = match entry["seed"].as_u64() {
        Some(seed) => uniform(seed)
            .map(|unit| unit * entry["bound"].as_f64().unwrap() as f32)
            .take(shape.iter().product())
            .collect(),
        None => field(entry, "values"),
    };
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap()
}

impl Sandbox {
    /// Writes a complete model folder for a family at `families/NAME`, and returns that path.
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
        let weights = match self.compact_tensors(name) {
            Some(entries) => entries.iter().map(|(name, entry)| (name.clone(), initial_tensor(entry))).collect(),
            None => tensors(&source.join(name).join("model.safetensors")),
        };
        candle_core::safetensors::save(&weights, self.path(&folder).join("model.safetensors")).unwrap();
        folder
    }

    /// Returns the entries of a family's `tensors.json`, or `None` if this reference set stores whole weights.
    fn compact_tensors(&self, family: &str) -> Option<HashMap<String, Value>> {
        let path = self.reference.join("families").join(family).join("tensors.json");
        path.exists().then(|| serde_json::from_value(read_json(&path)).unwrap())
    }

    /// Asserts that the folder `model` holds the family's weights after the reference update.
    #[track_caller]
    pub fn assert_reference_update(&self, model: &str, family: &str) {
        let start = format!("families/{family}");
        let Some(entries) = self.compact_tensors(family) else {
            return self.assert_same_update(
                model,
                &tensors(&self.reference.join(&start).join("after.safetensors")),
                &start,
            );
        };
        let got = self.weights(model);
        let start = self.weights(&start);
        assert_eq!(got.len(), entries.len(), "{family}");
        for (name, entry) in entries {
            let update = (&got[&name] - &start[&name]).unwrap().flatten_all().unwrap();
            let update = update.to_dtype(DType::F64).unwrap().to_vec1::<f64>().unwrap();
            let mut signs = uniform(0).map(f32::signum);
            // For random signs, the mean square of a vector's projections estimates its squared norm.
            let projections: Vec<f64> = field(&entry, "projections");
            let mut squared_error = 0.0;
            for want in &projections {
                let projection: f64 = update.iter().zip(&mut signs).map(|(x, sign)| x * f64::from(sign)).sum();
                squared_error += (projection - want).powi(2);
            }
            let error = (squared_error / projections.len() as f64).sqrt();
            let moved: f64 = field(&entry, "moved");
            assert!(error <= 0.5e-3 * moved, "{family}, {model}: {name} is off by about {error}, and moved by {moved}");
        }
    }
}
