//! FP8 checkpoints, each against a twin that stores the dequantized weights.

use std::collections::HashMap;

use candle_core::{D, DType, Device, Tensor};
use rlhf_model::{Head, Model, ModelOptions, Training};
use serde_json::{Value, json};

use crate::OFFLINE;
use crate::common::{LAUNCHERS, Sandbox, read_json, repository, succeed, torch_python};

/// It divides few of the tiny models' matrices, so most have partial last blocks.
const BLOCK: [usize; 2] = [10, 12];
/// A block that is larger than any matrix.
const ALL: usize = 1 << 20;

fn fine_grained() -> Value {
    json!({"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK})
}

fn compressed_tensors(weights: Value) -> Value {
    json!({
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    })
}

/// Returns a weight's FP8 values, their scales, and the product of the two in bfloat16.
fn quantize(weight: &Tensor, block: [usize; 2]) -> candle_core::Result<[Tensor; 3]> {
    let mut grid = weight.dims().to_vec();
    let axes = [weight.rank() - 2, weight.rank() - 1];
    for (axis, size) in axes.into_iter().zip(block) {
        grid[axis] = grid[axis].div_ceil(size);
    }
    let count: usize = grid.iter().product();
    let scales = Vec::from_iter((0..count).map(|index| 0.011 + 0.0007 * (index % 17) as f32));
    let scales = Tensor::from_vec(scales, grid, &Device::Cpu)?;
    let mut expanded = scales.clone();
    for (axis, size) in axes.into_iter().zip(block) {
        let blocks = (0..weight.dim(axis)?).map(|index| (index / size) as u32);
        expanded = expanded.index_select(&Tensor::from_iter(blocks, &Device::Cpu)?, axis)?;
    }
    let values = (weight.to_dtype(DType::F32)? / &expanded)?.to_dtype(DType::F8E4M3)?;
    let product = (values.to_dtype(DType::F32)? * expanded)?.to_dtype(DType::BF16)?;
    Ok([values, scales, product])
}

/// Writes a family's tiny model to the folder `fp8`, and its dequantized twin to `wide`.
fn write_twins(sandbox: &Sandbox, family: &str, quantization: &Value, block: [usize; 2]) {
    let folder = sandbox.add_family(family);
    let suffix = if quantization["quant_method"] == "fp8" { "_scale_inv" } else { "_scale" };
    let mut wide = sandbox.weights(&folder);
    if family == "deepseek_v3" {
        let config = read_json(&sandbox.path(&format!("{folder}/config.json")));
        let mtp_weight = format!("model.layers.{}.eh_proj.weight", config["num_hidden_layers"]);
        wide.insert(mtp_weight, wide["model.layers.0.self_attn.o_proj.weight"].clone());
        sandbox.edit_json(&format!("{folder}/config.json"), |config| config["num_nextn_predict_layers"] = json!(1));
    }
    let mut fp8 = wide.clone();
    for (name, weight) in &mut wide {
        let is_projection = ["_proj", "_proj.weight", "fc1.weight"].iter().any(|end| name.ends_with(end));
        if is_projection {
            let [values, scales, product] = quantize(weight, block).unwrap();
            fp8.insert(name.replace(".weight", "") + ".input_scale", scales.max_all().unwrap());
            fp8.insert(name.clone(), values);
            fp8.insert(format!("{name}{suffix}"), scales);
            *weight = product;
        }
    }
    for (twin, weights) in [("fp8", fp8), ("wide", wide)] {
        for file in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
            sandbox.write(&format!("{twin}/{file}"), sandbox.read(&format!("{folder}/{file}")));
        }
        sandbox.edit_json(&format!("{twin}/config.json"), |config| {
            config["dtype"] = json!("bfloat16");
            if twin == "fp8" {
                let text = if config.get("text_config").is_some() { &mut config["text_config"] } else { config };
                text["quantization_config"] = quantization.clone();
            }
        });
        candle_core::safetensors::save(&weights, sandbox.path(twin).join("model.safetensors")).unwrap();
    }
}

/// Trains both twins, and asserts that their exports are the same files.
#[track_caller]
fn assert_same_exports(sandbox: &Sandbox, out: &str, extra: &str) {
    for twin in ["fp8", "wide"] {
        let job = format!("{OFFLINE} model.path={twin} --plugin grpo trainer.steps=1 {extra}");
        sandbox.train(&format!("{out}-{twin}"), &job);
    }
    assert!(sandbox.has_same_weights(&format!("{out}-fp8/model"), &format!("{out}-wide/model")), "{out}");
    let [got, want] = ["fp8", "wide"].map(|twin| read_json(&sandbox.path(&format!("{out}-{twin}/model/config.json"))));
    assert_eq!(got, want, "{out}");
}

/// DeepSeek-V3 has a tensor for each expert and an MTP layer. Qwen3.5 has stacked experts and a vision tower.
#[test]
fn block_scaled_weights_train_and_export_like_dequantized_ones() {
    let sandbox = Sandbox::new();
    for family in ["deepseek_v3", "qwen3_5_moe", "qwen3_5"] {
        write_twins(&sandbox, family, &fine_grained(), BLOCK);
        assert_same_exports(&sandbox, family, "");
    }
}

#[test]
fn each_strategy_of_compressed_tensors_trains_like_dequantized_weights() {
    let sandbox = Sandbox::new();
    for (strategy, block) in [("tensor", [ALL, ALL]), ("channel", [1, ALL]), ("block", BLOCK)] {
        let structure = (strategy == "block").then_some(block);
        let weights = json!({"type": "float", "num_bits": 8, "strategy": strategy, "block_structure": structure});
        write_twins(&sandbox, "qwen3_moe", &compressed_tensors(weights), block);
        assert_same_exports(&sandbox, strategy, "");
    }
}

#[test]
fn fp8_weights_can_be_quantized_again() {
    let sandbox = Sandbox::new();
    write_twins(&sandbox, "qwen3_moe", &fine_grained(), BLOCK);
    for format in ["int8", "int4"] {
        assert_same_exports(&sandbox, format, &format!("model.lora_rank=2 model.{format}=true"));
    }
}

#[test]
#[ignore = "needs MPICH"]
fn each_rank_dequantizes_its_own_part() {
    let sandbox = Sandbox::new().with_launcher(LAUNCHERS[0]);
    for (index, (family, layout)) in [
        ("deepseek_v3", "3 --plugin fsdp"),
        ("llama", "4 --plugin tensor_parallel --plugin fsdp"),
        ("qwen3_5_moe", "4 --plugin expert_parallel --plugin tensor_parallel"),
    ]
    .into_iter()
    .enumerate()
    {
        write_twins(&sandbox, family, &fine_grained(), BLOCK);
        assert_same_exports(&sandbox, &index.to_string(), &format!("--ranks {layout}"));
    }
}

#[test]
fn other_quantizations_are_rejected_by_name() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "model");
    let with = |mut config: Value, key: &str, value: Value| {
        config[key] = value;
        config
    };
    let float8 = || compressed_tensors(json!({"type": "float", "num_bits": 8}));
    for (quantization, word) in [
        (json!({"quant_method": "awq"}), "`awq`"),
        (json!({"quant_method": "mxfp4"}), "`mxfp4`"),
        (with(fine_grained(), "expert_dtype", json!("fp4")), "fp4"),
        (with(fine_grained(), "weight_block_size", json!([0, 128])), "weight_block_size"),
        (compressed_tensors(json!({"type": "int", "num_bits": 8})), "int8"),
        (compressed_tensors(json!({"type": "float", "num_bits": 8, "symmetric": false})), "symmetric"),
        (with(float8(), "format", json!("nvfp4-pack-quantized")), "nvfp4"),
        (with(float8(), "sparsity_config", json!({"format": "sparse-24-bitmask"})), "sparsity_config"),
        (with(float8(), "transform_config", json!({"config_groups": {}})), "transform_config"),
    ] {
        sandbox.edit_json("model/config.json", |config| config["quantization_config"] = quantization);
        sandbox.run_expecting_error(&format!("train {OFFLINE} model.path=model"), &["quantization_config", word]);
    }
}

#[test]
fn fp8_weights_without_fitting_scales_are_rejected_by_name() {
    const WEIGHT: &str = "model.layers.0.mlp.up_proj.weight";
    let sandbox = Sandbox::new();
    let train = format!("train {OFFLINE} model.path=fp8");
    let scales = format!("{WEIGHT}_scale_inv");
    write_twins(&sandbox, "llama", &fine_grained(), BLOCK);

    sandbox.edit_weights("fp8", |weights| {
        weights.insert(scales.clone(), weights[&scales].pad_with_zeros(D::Minus1, 0, 100).unwrap());
    });
    sandbox.run_expecting_error(&train, &[WEIGHT, "block size"]);

    sandbox.edit_weights("fp8", |weights| drop(weights.remove(&scales)));
    sandbox.run_expecting_error(&train, &[WEIGHT, "no scales"]);

    sandbox.edit_json("fp8/config.json", |config| config["quantization_config"] = Value::Null);
    sandbox.run_expecting_error(&train, &["FP8", "no `quantization_config`"]);
}

#[test]
#[ignore = "needs Python with transformers"]
fn slow_weights_are_dequantized_to_the_same_bits_as_in_transformers() {
    let sandbox = Sandbox::new();
    for family in ["llama", "mistral", "mixtral", "qwen3_moe", "deepseek_v3"] {
        sandbox.add_family(family);
    }
    succeed(torch_python().current_dir(sandbox.path("")).arg(repository("tests/python/quantize_fp8.py")));
    let cases: Vec<String> = serde_json::from_value(read_json(&sandbox.path("cases.json"))).unwrap();
    assert!(!cases.is_empty());
    let parameters = |folder: &str| -> HashMap<String, Vec<f32>> {
        let model = Model::load(&sandbox.path(folder), ModelOptions::new(Head::Language, Training::Full)).unwrap();
        model.save(&sandbox.path(folder), DType::F32).unwrap();
        let weights = sandbox.weights(folder).into_iter();
        weights.map(|(name, tensor)| (name, tensor.flatten_all().unwrap().to_vec1().unwrap())).collect()
    };
    for case in cases {
        let got = parameters(&case);
        for (name, want) in parameters(&format!("{case}-wide")) {
            assert!(got[&name] == want, "{case}: {name}");
        }
    }
}
