//! In every model family, packing, prefix sharing, batching and caching change only the cost, never the results.

use std::sync::Arc;

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use rlhf_kernels::{Cpu, CpuBf16, Kernels, Quantization};
use rlhf_model::{
    EngineConfig, Footprint, GenerateOptions, Head, Model, ModelOptions, PackedBatch, Sequence, Training,
};

use crate::common::{Sandbox, distance};
use crate::runtime::{
    PrefixCacheCase, Rows, assert_same, check_prefix_cache, engine_config, fill_adapters, forward_backward, generate,
    lora, prefix_trees, requests, sequences, short_prompts,
};
use crate::seeded_proptest_config;
use crate::tiny::FAMILIES;

pub fn load(family: &str, options: ModelOptions) -> Model {
    let sandbox = Sandbox::new();
    let model = Model::load(&sandbox.path(&sandbox.add_family(family)), options).unwrap();
    fill_adapters(&model);
    model
}

fn frozen<'a>() -> ModelOptions<'a> {
    ModelOptions::new(Head::Language, Training::Frozen)
}

/// Calls `check` with `count` random prefix trees for each family. Llama is left out, since `runtime.rs` covers it.
fn for_each_family(count: usize, check: impl Fn(&str, &[Rows])) {
    let mut runner = TestRunner::new(seeded_proptest_config(1));
    for family in &FAMILIES[1..] {
        println!("{family}");
        let trees: Vec<Rows> = (0..count).map(|_| prefix_trees().new_tree(&mut runner).unwrap().current()).collect();
        check(family, &trees);
    }
}

fn kv_cache_bytes(model: &Model, tokens: usize, sequences: usize) -> usize {
    Footprint::of(model.config(), &frozen()).unwrap().cache.bytes(tokens, sequences) as usize
}

#[test]
fn shared_prefixes_and_activation_checkpointing_equal_separate_sequences() {
    for_each_family(4, |family, trees| {
        let [model, recomputing] = [false, true].map(|recompute| {
            load(family, ModelOptions { recompute, ..ModelOptions::new(Head::Language, Training::Full) })
        });
        for rows in trees {
            let shared = forward_backward(&model, Head::Language, rows, rows.len(), true);
            assert_same(&shared, &forward_backward(&model, Head::Language, rows, 1, false));
            assert_same(&shared, &forward_backward(&model, Head::Language, rows, rows.len(), false));
            let recomputed = forward_backward(&recomputing, Head::Language, rows, rows.len(), true);
            assert!(recomputed.gradients.iter().zip(&shared.gradients).all(|(a, b)| distance(a, b) == 0.0));
        }
    });
}

/// One of the two KV caches is so small that responses are preempted.
#[test]
fn token_stats_are_bit_identical_in_any_packed_batch_and_in_the_sampler() {
    for_each_family(5, |family, trees| {
        let bfloat16: Arc<dyn Kernels> = Arc::new(CpuBf16::fastest());
        let variants = [
            frozen(),
            ModelOptions { kernels: bfloat16.clone(), ..ModelOptions::new(Head::Language, Training::Full) },
            ModelOptions { kernels: bfloat16, ..ModelOptions::new(Head::Language, lora("all-linear")) },
            ModelOptions { quantization: Some(Quantization::Int8), kernels: Arc::new(Cpu), ..frozen() },
            ModelOptions { quantization: Some(Quantization::Int4), kernels: Arc::new(Cpu), ..frozen() },
        ];
        for (index, (options, rows)) in variants.into_iter().zip(trees).enumerate() {
            let model = load(family, options);
            let large_cache = engine_config(0.8, 100, 1 << 30);
            let min_tokens =
                rows.iter().map(|(prompt, _)| large_cache.cache_tokens_for_one(prompt.len())).max().unwrap();
            let small_cache = EngineConfig {
                graphs: index % 2 == 0,
                ..engine_config(0.8, 5, kv_cache_bytes(&model, min_tokens + 64, 3))
            };
            let [large_cache, generated] =
                [large_cache, small_cache].map(|item| model.sample(&requests(rows, 3), &item, &|_| Ok(())).unwrap());
            assert!(large_cache == generated, "variant {index}");
            let response = |index: usize| generated[index].tokens.iter().map(|sampled| sampled.token).collect();
            let sampled: Rows =
                (0..generated.len()).map(|index| (rows[index / 3].0.clone(), response(index))).collect();
            let scored = model.token_stats(&PackedBatch::new(&sequences(&sampled), true).unwrap(), 0.8).unwrap();
            assert!(
                scored.into_iter().eq(generated.iter().flat_map(|item| &item.tokens).map(|item| item.stats)),
                "variant {index}"
            );
        }
    });
}

#[test]
fn the_prefix_cache_restores_sliding_windows_and_recurrent_states() {
    for_each_family(6, |family, trees| {
        let model = load(family, frozen());
        let mut cached_tokens = 0;
        for (index, rows) in trees.iter().enumerate() {
            let case = PrefixCacheCase {
                steps_between_requests: index * index,
                cache_tokens: 256 + 80 * index,
                graphs: index % 2 == 1,
            };
            cached_tokens += check_prefix_cache(&model, rows, case);
        }
        assert!(cached_tokens > 200);
    });
}

/// If pages outside the window were not freed, this KV cache could not hold even one response.
#[test]
fn a_sliding_window_frees_its_pages() {
    let model = load("mistral", frozen());
    let rows = short_prompts(4);
    let cache_bytes = 256 * Footprint::of(model.config(), &frozen()).unwrap().cache.bytes_per_token() as usize;
    let config = EngineConfig { max_new_tokens: 600, end_tokens: Vec::new(), ..engine_config(1.0, 64, cache_bytes) };
    let (generated, report) = generate(&model, &requests(&rows, 1), &config, GenerateOptions::default());
    assert_eq!(report.stats.steps, 599);
    assert_eq!(report.stats.preemptions, 0);
    let response: Vec<u32> = generated[3].tokens.iter().map(|sampled| sampled.token).collect();
    let pack = PackedBatch::new(&[Sequence { prompt: &rows[3].0, response: &response }], false).unwrap();
    assert!(model.token_stats(&pack, 1.0).unwrap().iter().eq(generated[3].tokens.iter().map(|item| &item.stats)));
}

/// The routers' biases affect only which experts are chosen, so changing them imitates a choice that rounding flips.
#[test]
fn only_a_packed_batch_that_replays_the_samplers_routes_agrees_with_it() {
    let sandbox = Sandbox::new();
    let folder = sandbox.add_family("deepseek_v3");
    // The last layer routes only the rows that predict a token, so an earlier layer must have experts too.
    sandbox.edit_json(&format!("{folder}/config.json"), |config| config["first_k_dense_replace"] = 0.into());
    let model = Model::random(rlhf_model::ModelConfig::read(&sandbox.path(&folder)).unwrap(), frozen(), 0).unwrap();
    let rows = short_prompts(3);
    let config = EngineConfig { graphs: true, ..engine_config(1.0, 4, 1 << 30) };
    let options = GenerateOptions { record_routes: true, ..GenerateOptions::default() };
    let (generated, report) = generate(&model, &requests(&rows, 2), &config, options);
    for bias in model.parameters().iter().filter(|parameter| parameter.name.ends_with("correction_bias")) {
        bias.value.slice_set(&bias.value.neg().unwrap(), 0, 0).unwrap();
    }
    let response = |index: usize| generated[index].tokens.iter().map(|sampled| sampled.token).collect();
    let sampled: Rows = (0..generated.len()).map(|index| (rows[index / 2].0.clone(), response(index))).collect();
    let agrees = |pack: &PackedBatch| {
        let scored = model.token_stats(pack, 1.0).unwrap();
        scored.into_iter().eq(generated.iter().flat_map(|item| &item.tokens).map(|item| item.stats))
    };
    let sequences = sequences(&sampled);
    let mut with_routes = PackedBatch::new(&sequences, true).unwrap();
    with_routes.replay_routes(&sequences, &report.routes.into_table());
    assert!(agrees(&with_routes));
    assert!(!agrees(&PackedBatch::new(&sequences, true).unwrap()));
}
