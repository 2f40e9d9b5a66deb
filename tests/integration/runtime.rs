//! Packing, prefix sharing, activation checkpointing, chunking and batching must change only the cost, never the
//! results.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use proptest::prelude::*;
use rlhf_kernels::{CpuBf16, Kernels, Reference};
use rlhf_model::{
    BatchLimits, Completion, DecodingParams, Engine, EngineConfig, EngineReport, EngineRequest, Footprint,
    GenerateOptions, Gradients, Head, Lora, Model, ModelConfig, ModelOptions, OUTPUTS_PER_ROW, PackedBatch,
    SampledToken, Sampling, Sequence, Training, Workload, micro_batches,
};

use crate::common::{Sandbox, distance, norm, read_json, repository};
use crate::seeded_proptest_config;

/// Pairs of a prompt and a response, as token ids.
pub type Rows = Vec<(Vec<u32>, Vec<u32>)>;

fn load(name: &str, head: Head, recompute: bool) -> Model {
    let folder = repository("tests/data/reference/models").join(name);
    Model::load(&folder, ModelOptions { recompute, ..ModelOptions::new(head, Training::Full) }).unwrap()
}

fn load_on(kernels: Arc<dyn Kernels>, name: &str, head: Head, training: Training) -> Model {
    let folder = repository("tests/data/reference/models").join(name);
    Model::load(&folder, ModelOptions { kernels, ..ModelOptions::new(head, training) }).unwrap()
}

pub fn sequences(rows: &[(Vec<u32>, Vec<u32>)]) -> Vec<Sequence<'_>> {
    rows.iter().map(|(prompt, response)| Sequence { prompt, response }).collect()
}

/// Generates sequences that branch from one another at random places, in prompts and responses alike. Some are equal,
/// and some are prefixes of others.
pub fn prefix_trees() -> impl Strategy<Value = Rows> {
    let branch = (any::<prop::sample::Index>(), any::<prop::sample::Index>(), any::<prop::sample::Index>());
    prop::collection::vec((branch, prop::collection::vec(3..6u32, 0..45)), 1..9).prop_map(|branches| {
        let mut rows: Rows = Vec::new();
        for ((parent, keep, split), tail) in branches {
            let (prompt, response) = rows.get(parent.index(rows.len() + 1)).cloned().unwrap_or_default();
            let mut tokens = [&prompt[..], &response].concat();
            tokens.truncate(keep.index(tokens.len() + 1));
            tokens.extend(tail);
            // The length stays within GPT-2's context, with room left to sample.
            tokens.resize(tokens.len().clamp(2, 200), 7);
            let index = if tokens.starts_with(&prompt) && (1..tokens.len()).contains(&prompt.len()) {
                prompt.len()
            } else {
                1 + split.index(tokens.len() - 1)
            };
            rows.push((tokens[..index].into(), tokens[index..].into()));
        }
        rows
    })
}

/// The results of a forward and backward pass.
pub struct OutputsAndGradients {
    /// The log-probability or the value of each response token.
    pub outputs: Vec<f32>,
    pub gradients: Vec<Tensor>,
}

/// Runs a forward and backward pass over micro-batches of `size` sequences. The loss weights each token by its id.
pub fn forward_backward(model: &Model, head: Head, rows: &Rows, size: usize, share: bool) -> OutputsAndGradients {
    let mut outputs = Vec::new();
    let gradients = Gradients::zeros(model.parameters()).unwrap();
    for part in rows.chunks(size) {
        let pack = PackedBatch::new(&sequences(part), share).unwrap();
        let output_gradients: Vec<f32> =
            part.iter().flat_map(|(_, response)| response).map(|&id| (id % 8) as f32 - 4.5).collect();
        if head == Head::Value {
            let pass = model.value_pass(&pack).unwrap();
            outputs.extend(&pass.values);
            pass.backward(&output_gradients, &gradients).unwrap();
        } else {
            let pass = model.policy_pass(&pack, 0.8).unwrap();
            outputs.extend(pass.stats.iter().map(|stats| stats.log_prob));
            pass.backward(&output_gradients, &vec![0.3; output_gradients.len()], &gradients).unwrap();
        }
    }
    let gradients = gradients.of(model.parameters()).map(|(_, gradient)| gradient.clone()).collect();
    OutputsAndGradients { outputs, gradients }
}

/// Asserts that the outputs are identical, and that the gradients differ only by rounding.
#[track_caller]
pub fn assert_same(got: &OutputsAndGradients, want: &OutputsAndGradients) {
    assert_eq!(got.outputs, want.outputs);
    // Some gradients are zero in theory, such as that of a lone token's query, so they hold only rounding errors.
    let floor = 1e-6 * want.gradients.iter().map(norm).fold(0.0, f64::max);
    for (got, want) in got.gradients.iter().zip(&want.gradients) {
        assert!(distance(got, want) <= 1e-4 * norm(want) + floor);
    }
}

pub fn engine_config(temperature: f32, sequences: usize, cache_bytes: usize) -> EngineConfig {
    EngineConfig {
        sampling: Sampling { temperature, top_k: None, top_p: 1.0 },
        max_new_tokens: 40,
        // There are enough end tokens that responses end at many different lengths.
        end_tokens: (100..120).collect(),
        limits: BatchLimits { tokens: 100, sequences, share_prefixes: true },
        cache_bytes,
        graphs: false,
        speculate: true,
    }
}

/// Returns a request for `n` samples of each row's prompt.
pub fn requests(rows: &Rows, n: u64) -> Vec<EngineRequest<'_>> {
    rows.iter()
        .zip(0..)
        .map(|((prompt, _), row)| EngineRequest { prompt, streams: (0..n).map(|sample| [1, 2, row, sample]).collect() })
        .collect()
}

/// Samples the responses to `requests`, and returns them with the engine's report.
pub fn generate(
    model: &Model,
    requests: &[EngineRequest],
    config: &EngineConfig,
    options: GenerateOptions,
) -> (Vec<Completion>, EngineReport) {
    model.generate(requests, config, options, &|_| Ok(()), |_, completion| completion).unwrap()
}

proptest! {
    #![proptest_config(seeded_proptest_config(24))]

    #[test]
    fn shared_prefixes_and_activation_checkpointing_equal_separate_sequences(
        rows in prefix_trees(),
        name in prop::sample::select(&["llama3", "qwen2", "qwen3", "gpt2", "llama_critic"][..]),
    ) {
        let head = if name == "llama_critic" { Head::Value } else { Head::Language };
        let model = load(name, head, false);
        let separate = forward_backward(&model, head, &rows, 1, false);
        let shared = forward_backward(&model, head, &rows, rows.len(), true);
        assert_same(&shared, &separate);
        assert_same(&forward_backward(&model, head, &rows, rows.len(), false), &separate);
        let recomputed = forward_backward(&load(name, head, true), head, &rows, rows.len(), true);
        assert!(recomputed.gradients.iter().zip(&shared.gradients).all(|(a, b)| distance(a, b) == 0.0));
    }

    #[test]
    fn in_bfloat16_token_stats_are_bit_identical_in_any_packed_batch_and_in_the_sampler(
        rows in prefix_trees(),
        name in prop::sample::select(&["llama3", "qwen2", "qwen3", "gpt2"][..]),
        training in prop::sample::select(vec![Training::Full, Training::Frozen, lora("all-linear")]),
        max_sequences in 1..30usize,
    ) {
        for kernels in CpuBf16::all() {
            let model = load_on(Arc::new(kernels), name, Head::Language, training.clone());
            fill_adapters(&model);
            let config = engine_config(0.8, max_sequences, 1 << 30);
            let completions = model.sample(&requests(&rows, 2), &config, &|_| Ok(())).unwrap();
            let want: Vec<_> = completions.iter().flat_map(|item| &item.tokens).map(|token| token.stats).collect();
            let response = |index: usize| completions[index].tokens.iter().map(|sampled| sampled.token).collect();
            let sampled: Rows =
                (0..completions.len()).map(|index| (rows[index / 2].0.clone(), response(index))).collect();
            for (size, share) in [(1, false), (sampled.len(), true)] {
                let score = |part| model.policy_pass(&PackedBatch::new(&sequences(part), share).unwrap(), 0.8).unwrap().stats;
                assert!(sampled.chunks(size).flat_map(score).eq(want.iter().copied()), "{kernels:?}, packs of {size}");
            }
        }
    }

    #[test]
    fn the_prefix_cache_leaves_results_bit_identical(
        rows in prefix_trees(),
        name in prop::sample::select(&["llama3", "qwen3", "gpt2"][..]),
        is_bfloat16 in any::<bool>(),
        steps_between_requests in 0..30usize,
        cache_tokens in 256..700usize,
        graphs in any::<bool>(),
    ) {
        let kernels: Arc<dyn Kernels> =
            if is_bfloat16 { Arc::new(CpuBf16::all().pop().unwrap()) } else { Arc::new(rlhf_model::Cpu) };
        let model = load_on(kernels, name, Head::Language, Training::Frozen);
        check_prefix_cache(&model, &rows, PrefixCacheCase { steps_between_requests, cache_tokens, graphs });
    }

    #[test]
    fn a_packed_batch_holds_each_distinct_prefix_once(rows in prefix_trees()) {
        let whole: Vec<Vec<u32>> = rows.iter().map(|(prompt, response)| [&prompt[..], response].concat()).collect();
        let prefixes: std::collections::HashSet<&[u32]> =
            whole.iter().flat_map(|ids| (1..ids.len()).map(|end| &ids[..end])).collect();
        assert_eq!(PackedBatch::new(&sequences(&rows), true).unwrap().token_count(), prefixes.len());
    }

    #[test]
    fn micro_batches_respect_their_limits_and_keep_groups_together(
        rows in prefix_trees(),
        tokens in 1..150usize,
        count in 1..9usize,
    ) {
        let all = sequences(&rows);
        let cost = |members: &[usize]| {
            PackedBatch::new(&members.iter().map(|&index| all[index]).collect::<Vec<_>>(), true).unwrap().token_count()
        };
        let batches = micro_batches(&all, BatchLimits { tokens, sequences: count, share_prefixes: true });
        let mut members = batches.concat();
        members.sort_unstable();
        assert!(members.into_iter().eq(0..all.len()));
        for batch in &batches {
            let outputs = |members: &[usize]| members.iter().map(|&index| all[index].response.len()).sum::<usize>();
            let fits = |members: &[usize]| cost(members) <= tokens && outputs(members) <= OUTPUTS_PER_ROW * tokens;
            assert!(batch.len() <= count);
            assert!(batch.len() == 1 || fits(batch));
            let group: Vec<usize> = (0..all.len()).filter(|&index| all[index].prompt == all[batch[0]].prompt).collect();
            assert!(group.len() > count || !fits(&group) || group.iter().all(|member| batch.contains(member)));
        }
    }

    #[test]
    fn sampling_does_not_depend_on_batching_and_agrees_with_scoring(
        rows in prefix_trees(),
        name in prop::sample::select(&["llama", "qwen2", "qwen3", "gpt2"][..]),
        temperature in prop::sample::select(&[1.0f32, 0.6][..]),
        max_sequences in 1..6usize,
        spare_tokens in 0..200usize,
        graphs in any::<bool>(),
    ) {
        let model = load(name, Head::Language, false);
        let requests = requests(&rows, 3);
        let large_cache = engine_config(temperature, 100, 1 << 30);
        let min_tokens = rows.iter().map(|(prompt, _)| large_cache.cache_tokens_for_one(prompt.len())).max().unwrap();
        let cache = kv_cache_bytes(&model, min_tokens + spare_tokens);
        let small_cache = EngineConfig { graphs, ..engine_config(temperature, max_sequences, cache) };
        let [large_cache, small_cache] =
            [large_cache, small_cache].map(|config| model.sample(&requests, &config, &|_| Ok(())).unwrap());
        assert_eq!(large_cache.len(), 3 * rows.len());
        assert_eq!(small_cache.len(), 3 * rows.len());

        for (index, (large_cache, small_cache)) in large_cache.iter().zip(&small_cache).enumerate() {
            let response: Vec<u32> = large_cache.tokens.iter().map(|sampled| sampled.token).collect();
            let other: Vec<u32> = small_cache.tokens.iter().map(|sampled| sampled.token).collect();
            assert_eq!(response, other);
            let end = response.iter().position(|token| (100..120).contains(token));
            assert_eq!(response.len(), end.map_or(40, |end| end + 1));
            assert_eq!(small_cache.truncated, end.is_none());
            let pack = PackedBatch::new(&[Sequence { prompt: &rows[index / 3].0, response: &response }], false).unwrap();
            for (scored, sampled) in model.token_stats(&pack, temperature).unwrap().iter().zip(&small_cache.tokens) {
                assert_eq!(*scored, sampled.stats);
                assert_eq!(scored.log_prob, sampled.drawn_log_prob);
            }
        }
    }
}

pub struct PrefixCacheCase {
    pub steps_between_requests: usize,
    /// The KV cache's capacity.
    pub cache_tokens: usize,
    /// Whether the engine decodes as it does with CUDA graphs, where it reads each step's tokens one step late.
    pub graphs: bool,
}

/// A request that was submitted to the engine, with the tokens that it has got so far.
struct Submitted {
    prompt: Vec<u32>,
    decoding: DecodingParams,
    tokens: Vec<SampledToken>,
}

/// Submits requests between the engine's steps, some of which continue a finished response, and asserts that the
/// sampler's token stats equal the trainer's. Returns how many prompt tokens came from the prefix cache.
pub fn check_prefix_cache(model: &Model, rows: &Rows, case: PrefixCacheCase) -> usize {
    let PrefixCacheCase { steps_between_requests, cache_tokens, graphs } = case;
    let mut cached = 0;
    let config = EngineConfig { graphs, ..engine_config(1.0, 4, 1 << 30) };
    let workload =
        Workload { longest: 256, responses: 4, tokens: cache_tokens, may_cancel: false, prefix_caching: true };
    let mut all: Vec<Submitted> = Vec::new();
    model
        .with_weights_held(|| {
            let mut engine = Engine::new(model, config.clone(), workload)?;
            let mut waiting: Vec<Vec<u32>> =
                rows.iter().map(|(prompt, response)| [&prompt[..], response].concat()).collect();
            while !waiting.is_empty() || !engine.is_idle() {
                if let Some(prompt) = waiting.pop() {
                    let sampling = Sampling { temperature: 0.5 + (all.len() % 3) as f32, ..config.sampling };
                    let decoding =
                        DecodingParams { sampling, max_new_tokens: 1 + prompt.len() % 24, ..config.default_params() };
                    engine.submit(&EngineRequest { prompt: &prompt, streams: vec![[all.len() as u64; 4]] }, decoding);
                    all.push(Submitted { prompt, decoding, tokens: Vec::new() });
                }
                let steps = if waiting.is_empty() { 1 } else { steps_between_requests };
                for _ in 0..steps {
                    for event in engine.step(model)? {
                        let Submitted { prompt, tokens, .. } = &mut all[event.id.0];
                        if tokens.is_empty() {
                            cached += event.cached_tokens;
                        }
                        tokens.push(event.sampled);
                        let next_prompt: Vec<u32> = prompt
                            .iter()
                            .copied()
                            .chain(tokens.iter().map(|sampled| sampled.token))
                            .chain([9])
                            .collect();
                        if (event.is_end_token || event.is_at_limit) && next_prompt.len() < 90 {
                            waiting.push(next_prompt);
                        }
                    }
                }
            }
            Ok(())
        })
        .unwrap();
    for Submitted { prompt, decoding, tokens } in &all {
        let response: Vec<u32> = tokens.iter().map(|sampled| sampled.token).collect();
        let pack = PackedBatch::new(&[Sequence { prompt, response: &response }], false).unwrap();
        let scored = model.token_stats(&pack, decoding.sampling.temperature).unwrap();
        assert!(scored.iter().eq(tokens.iter().map(|sampled| &sampled.stats)));
    }
    cached
}

pub fn lora(target: &str) -> Training {
    Training::Lora(Lora::new(2, 4.0, vec![target.into()], 0))
}

/// Gives LoRA's B matrices non-zero values. They start at zero, so a new adapter has no effect.
pub fn fill_adapters(model: &Model) {
    for adapter in model.parameters().iter().filter(|parameter| parameter.name.contains("lora_B")) {
        let ramp = Tensor::arange(0.0, adapter.value.elem_count() as f32, &Device::Cpu).unwrap();
        let values = (ramp.sin().unwrap() * 0.1).unwrap().reshape(adapter.value.shape()).unwrap();
        adapter.value.slice_set(&values, 0, 0).unwrap();
    }
}

fn kv_cache_bytes(model: &Model, tokens: usize) -> usize {
    let footprint = Footprint::of(model.config(), &ModelOptions::new(Head::Language, Training::Full)).unwrap();
    tokens * footprint.cache.bytes_per_token() as usize
}

pub fn short_prompts(count: u32) -> Rows {
    (0..count).map(|row| ((0..20 + row % 30).map(|index| 3 + (row + index * index) % 90).collect(), vec![0])).collect()
}

#[test]
fn preempted_responses_resume_with_the_same_tokens() {
    let model = load("qwen3", Head::Language, false);
    let rows = short_prompts(12);
    let large_cache =
        EngineConfig { max_new_tokens: 200, end_tokens: vec![100, 101], ..engine_config(1.0, 64, 1 << 30) };
    let (want, EngineReport { stats, .. }) =
        generate(&model, &requests(&rows, 3), &large_cache, GenerateOptions::default());
    assert_eq!(stats.preemptions, 0);
    for (graphs, tokens) in [(false, 256), (true, 256), (false, 500), (true, 500)] {
        let small_cache = EngineConfig { graphs, cache_bytes: kv_cache_bytes(&model, tokens), ..large_cache.clone() };
        let (got, EngineReport { stats, .. }) =
            generate(&model, &requests(&rows, 3), &small_cache, GenerateOptions::default());
        assert_eq!(got, want, "{tokens} tokens: {stats:?}");
        assert!(stats.preemptions > 2, "{tokens} tokens: {stats:?}");
    }
}

/// If each response reserved room for its length limit, this cache would hold 4. The mean batch size includes the last
/// few responses, which finish alone.
#[test]
fn the_kv_cache_holds_five_times_as_many_responses_when_they_average_a_tenth_of_the_limit() {
    let model = load("llama", Head::Language, false);
    let rows = short_prompts(300);
    let cache_bytes = kv_cache_bytes(&model, 4 * (4096 + 64));
    let config = EngineConfig { max_new_tokens: 4096, end_tokens: Vec::new(), ..engine_config(1.0, 1000, cache_bytes) };
    let config = EngineConfig { limits: BatchLimits { tokens: 1024, ..config.limits }, ..config };
    // Each token ends its response with the same probability, so a few responses are many times as long as the mean.
    let stop = |tokens: &[SampledToken]| Ok(tokens[tokens.len() - 1].stats.log_prob.to_bits().is_multiple_of(409));
    let options = GenerateOptions { stop: Some(&stop), ..GenerateOptions::default() };
    let (completions, EngineReport { stats, .. }) = generate(&model, &requests(&rows, 1), &config, options);
    let mean = completions.iter().map(|completion| completion.tokens.len()).sum::<usize>() / completions.len();
    println!("responses of {mean} tokens, {} in a batch: {stats:?}", stats.rows as f64 / stats.steps as f64);
    assert!((370..450).contains(&mean), "{mean} tokens: {stats:?}");
    assert!(stats.rows >= 5 * 4 * stats.steps, "{mean} tokens: {stats:?}");
    assert!(stats.preemptions < rows.len() / 4, "{stats:?}");
}

/// The responses to a prompt that ends just before a page boundary need more pages than those to a longer prompt.
#[test]
fn nothing_is_preempted_if_the_cache_budget_is_ample() {
    let model = load("llama", Head::Language, false);
    let prompts = [vec![5; 31], vec![6; 33]];
    let requests = Vec::from_iter(prompts.iter().map(|prompt| EngineRequest { prompt, streams: vec![[0; 4]; 3] }));
    let config = EngineConfig { max_new_tokens: 16, end_tokens: Vec::new(), ..engine_config(1.0, 64, 1 << 30) };
    let (_, EngineReport { stats, .. }) = generate(&model, &requests, &config, GenerateOptions::default());
    assert_eq!(stats.preemptions, 0);
}

#[test]
fn prefill_batches_many_prompts_and_keeps_the_decode_batch_full() {
    let model = load("llama", Head::Language, false);
    let rows = short_prompts(1000);
    let config = EngineConfig {
        limits: BatchLimits { tokens: 4096, sequences: 64, share_prefixes: true },
        ..engine_config(1.0, 64, 1 << 30)
    };
    let (_, EngineReport { stats, .. }) = generate(&model, &requests(&rows, 1), &config, GenerateOptions::default());
    assert!(stats.prefills <= 1000 / 8, "{stats:?}");
    assert!(stats.rows >= 64 * (stats.steps - 40), "{stats:?}");
}

/// Decoding multiplies by fused weight matrices. Frozen weights are stored there, and in bfloat16 trained ones are copied
/// there.
#[test]
fn decoding_with_fused_weights_or_adapters_agrees_with_scoring() {
    let rows = short_prompts(2);
    for (name, training) in [
        ("qwen2", Training::Full),
        ("qwen3", Training::Frozen),
        ("qwen2", lora("v_proj")),
        ("gpt2", lora("all-linear")),
    ] {
        for (precision, tolerance) in [(DType::F32, 1e-4), (DType::BF16, 0.05)] {
            let kernels = Arc::new(Reference { device: Device::Cpu, precision });
            let model = load_on(kernels, name, Head::Language, training.clone());
            fill_adapters(&model);
            let config = EngineConfig { max_new_tokens: 8, graphs: true, ..engine_config(1.0, 4, 1 << 30) };
            let completions = model.sample(&requests(&rows, 1), &config, &|_| Ok(())).unwrap();
            for (completion, (prompt, _)) in completions.iter().zip(&rows) {
                let response: Vec<u32> = completion.tokens.iter().map(|sampled| sampled.token).collect();
                let pack = PackedBatch::new(&[Sequence { prompt, response: &response }], false).unwrap();
                for (scored, sampled) in model.token_stats(&pack, 1.0).unwrap().iter().zip(&completion.tokens) {
                    assert!(
                        (scored.log_prob - sampled.stats.log_prob).abs() < tolerance,
                        "{name}: {scored:?}, {sampled:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn tokens_are_sampled_as_often_as_their_probabilities_say() {
    let model = load("llama", Head::Language, false);
    let rows = vec![(vec![5, 9, 11], vec![0])];
    let logits =
        model.outputs(&PackedBatch::new(&sequences(&rows), true).unwrap()).unwrap().to_vec2::<f32>().unwrap().remove(0);
    let mut ranked: Vec<(u32, f64)> = (0..).zip(logits.iter().map(|&logit| f64::from(logit / 0.7).exp())).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let mass = |count: usize| ranked[..count].iter().map(|(_, weight)| weight).sum::<f64>();
    let nucleus = (1..).find(|&count| mass(count) > 0.6 * mass(ranked.len())).unwrap();

    for (top_k, top_p, kept) in [(None, 1.0, ranked.len()), (Some(3), 1.0, 3), (None, 0.6, nucleus)] {
        let config = EngineConfig {
            sampling: Sampling { temperature: 0.7, top_k, top_p },
            max_new_tokens: 1,
            ..engine_config(0.7, 64, 1 << 30)
        };
        let completions = model.sample(&requests(&rows, 20_000), &config, &|_| Ok(())).unwrap();
        for (rank, &(token, weight)) in ranked.iter().enumerate() {
            let count = completions.iter().filter(|completion| completion.tokens[0].token == token).count() as f64;
            let expected = 20_000.0 * weight / mass(kept);
            if rank < kept {
                assert!((count - expected).abs() < 5.0 * expected.sqrt() + 2.0, "{count} for {expected}");
            } else {
                assert_eq!(count, 0.0, "a filtered token was sampled");
            }
        }
    }
}

/// With this vocabulary, the logits of 600 tokens take six chunks. The last two are recomputed in the backward pass.
#[test]
fn chunked_logits_equal_whole_ones() {
    let mut config = read_json(&repository("tests/data/reference/models/llama/config.json"));
    config["vocab_size"] = 150_000.into();
    let config = ModelConfig::parse(serde_json::from_value(config).unwrap()).unwrap();
    let model = Model::random(config, ModelOptions::new(Head::Language, Training::Full), 0).unwrap();
    let rows: Rows =
        (0..6).map(|row| (vec![row], (0..100).map(|index| row * 20_011 + index * 131).collect())).collect();
    assert_same(
        &forward_backward(&model, Head::Language, &rows, 6, true),
        &forward_backward(&model, Head::Language, &rows, 1, true),
    );
}

#[test]
fn lora_shares_one_frozen_base_in_its_stored_precision() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "half");
    sandbox.edit_weights("half", |weights| {
        for w in weights.values_mut() {
            *w = w.to_dtype(DType::BF16).unwrap();
        }
    });
    let lora = Training::Lora(Lora::new(2, 4.0, vec!["q_proj".into()], 0));
    let actor = Model::load(&sandbox.path("half"), ModelOptions::new(Head::Language, lora.clone())).unwrap();
    let critic = Model::load(
        &sandbox.path("half"),
        ModelOptions { share: Some(&actor), ..ModelOptions::new(Head::Value, lora) },
    )
    .unwrap();

    let trained: Vec<&str> = critic.parameters().iter().filter(|p| p.trainable).map(|p| p.name.as_str()).collect();
    assert_eq!(trained.len(), 6);
    assert!(trained.iter().all(|name| name.contains("q_proj.lora_") || name.starts_with("score.")));
    for parameter in critic.parameters().iter().filter(|parameter| !parameter.trainable) {
        assert!(
            actor.parameters().iter().any(|theirs| theirs.value.id() == parameter.value.id()),
            "{}",
            parameter.name
        );
        assert_eq!(parameter.value.dtype(), if parameter.value.rank() == 2 { DType::BF16 } else { DType::F32 });
    }
}

#[test]
fn gradients_in_bfloat16_are_close_to_those_in_float32() {
    let row = |start: u32| ((3..30).collect(), (0..20).map(|index| 3 + (start + 7 * index) % 200).collect());
    let rows: Rows = (0..4).map(row).collect();
    let mut all: Vec<Arc<dyn Kernels>> = vec![Arc::new(Reference { device: Device::Cpu, precision: DType::BF16 })];
    all.extend(CpuBf16::all().into_iter().map(|kernels| Arc::new(kernels) as _));
    let names = ["llama3", "qwen2", "qwen3", "gpt2", "llama_critic"];
    for (kernels, name) in all.iter().flat_map(|kernels| names.map(|name| (kernels.clone(), name))) {
        let head = if name == "llama_critic" { Head::Value } else { Head::Language };
        let got = forward_backward(&load_on(kernels, name, head, Training::Full), head, &rows, 4, true).gradients;
        let want = forward_backward(&load(name, head, false), head, &rows, 4, true).gradients;
        let floor = 1e-3 * want.iter().map(norm).fold(0.0, f64::max);
        for (got, want) in got.iter().zip(&want) {
            assert_eq!(got.dtype(), DType::F32);
            assert!(
                distance(got, want) <= 0.05 * norm(want) + floor,
                "{name}: {} of {}",
                distance(got, want),
                norm(want)
            );
        }
        assert!(
            got.iter().zip(&want).any(|(got, want)| distance(got, want) > 1e-3 * norm(want)),
            "{name} was not rounded"
        );
    }
}
