//! Benchmarks of the kernels, packing, sampling and the plugin call, at the sizes of SmolLM2-135M. Run them with `cargo
//! bench [-- FILTER]`.
//!
//! For GEMMs an "element" is a floating-point operation, so Gelem/s reads as GFLOP/s. Everything that depends on the
//! precision is timed in float32, and in bfloat16 on each backend that this processor has.

use std::cell::LazyCell;
use std::sync::Arc;
use std::time::Duration;

use candle_core::{DType, Device, Tensor};
use criterion::{Criterion, Throughput};
use rlhf_core::{AdvantageBatch, LossBatch, Response};
use rlhf_host::{Instance, Registry};
use rlhf_kernels::allocator::{self, Allocator};
use rlhf_kernels::{
    Activation, AdamStep, Cpu, CpuBf16, Heads, Kernels, NormGradients, NormKind, NormWeights, Qkv, Rotation, Segment,
    Segments, Weight,
};
use rlhf_model::{
    BatchLimits, EngineConfig, EngineRequest, Gradients, Head, Model, ModelConfig, ModelOptions, PackedBatch, Sampling,
    Sequence, Training, micro_batches,
};
use serde_json::json;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

const HEADS: Heads = Heads { query: 9, key: 3, size: 64, scale: 0.125, window: None, soft_cap: None };
const HIDDEN: usize = 576;
const INTERMEDIATE: usize = 1536;
const VOCABULARY: usize = 49_152;
const TOKENS: usize = 768;
const LIMITS: BatchLimits = BatchLimits { tokens: 1024, sequences: 128, share_prefixes: true };

fn random(shape: &[usize]) -> Tensor {
    Tensor::rand(-1f32, 1.0, shape, &Device::Cpu).unwrap()
}

/// Kernels, with the prefix of their benchmarks' names.
struct Backend {
    name: String,
    kernels: Arc<dyn Kernels>,
}

impl Backend {
    fn all() -> Vec<Self> {
        let mut all = vec![Self { name: "float32".into(), kernels: Arc::new(Cpu) }];
        for kernels in CpuBf16::all() {
            let instruction_set = kernels.instruction_set();
            if instruction_set != "software" {
                all.push(Self { name: format!("bfloat16/{instruction_set}"), kernels: Arc::new(kernels) });
            }
        }
        all
    }

    fn model(&self) -> Model {
        let json = json!({
            "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE,
            "num_hidden_layers": 30, "num_attention_heads": HEADS.query, "num_key_value_heads": HEADS.key,
            "tie_word_embeddings": true,
        });
        let config = ModelConfig::parse(serde_json::from_value(json).unwrap()).unwrap();
        let options =
            ModelOptions { kernels: self.kernels.clone(), ..ModelOptions::new(Head::Language, Training::Full) };
        Model::random(config, options, 0).unwrap()
    }

    fn activations(&self, shape: &[usize]) -> Tensor {
        self.kernels.convert(&random(shape), self.kernels.precision()).unwrap()
    }
}

fn gemms(criterion: &mut Criterion, backend: &Backend) {
    let Backend { name, kernels } = backend;
    let mut group = criterion.benchmark_group(format!("{name}/product"));
    let multiply = |a: &Tensor, b: Tensor| drop(kernels.matmul(a, &b.into(), kernels.precision()).unwrap());
    for (inputs, outputs) in [(HIDDEN, INTERMEDIATE), (INTERMEDIATE, HIDDEN)] {
        // There are enough weights to exceed the CPU's caches, as a model's do.
        let sums: Vec<Tensor> = (0..48).map(|_| random(&[outputs, inputs])).collect();
        let in_type = |dtype| sums.iter().map(|weight| kernels.convert(weight, dtype).unwrap()).collect::<Vec<_>>();
        let weights = in_type(kernels.precision());
        let mut run = |name: &str, rows: usize, weights: &[Tensor], product: &dyn Fn(&Tensor)| {
            let mut next = weights.iter().cycle();
            group.throughput(Throughput::Elements((2 * rows * inputs * outputs) as u64));
            let name = format!("{name}/{rows}x{inputs}x{outputs}");
            group.bench_function(name, |bencher| bencher.iter(|| product(next.next().unwrap())));
        };
        for rows in [1, 16, 32, 64, TOKENS] {
            let x = backend.activations(&[rows, inputs]);
            run("forward", rows, &weights, &|weight| multiply(&x, weight.t().unwrap()));
        }
        let x = backend.activations(&[TOKENS, inputs]);
        let d = backend.activations(&[TOKENS, outputs]);
        if kernels.precision() == DType::F32 {
            run("forward_bf16", TOKENS, &in_type(DType::BF16), &|weight| multiply(&x, weight.t().unwrap()));
        }
        run("d_input", TOKENS, &weights, &|weight| multiply(&d, weight.clone()));
        let x = Weight::Dense(x);
        run("d_weight", TOKENS, &sums, &|sum| kernels.matmul_add(sum, 1.0, &d.t().unwrap(), &x).unwrap());
    }
}

fn kernels(criterion: &mut Criterion, backend: &Backend) {
    let Backend { name, kernels } = backend;
    let mut group = criterion.benchmark_group(format!("{name}/kernel"));
    let mut run = |name: &str, kernel: &dyn Fn()| {
        group.bench_function(name, |bencher| bencher.iter(kernel));
    };

    let [query, key, value] =
        [HIDDEN, HEADS.key_width(), HEADS.key_width()].map(|width| backend.activations(&[TOKENS, width]));
    let qkv = Qkv { query, key, value };
    let d = backend.activations(&[TOKENS, HIDDEN]);
    let segments: Segments =
        (0..4).map(|index| Segment { rows: index * 192..(index + 1) * 192, context: vec![] }).collect();
    let attended = kernels.attend(&qkv, HEADS, &segments).unwrap();
    run("attention", &|| drop(kernels.attend(&qkv, HEADS, &segments).unwrap()));
    run("attention_backward", &|| drop(kernels.attend_backward(&d, &qkv, &attended, HEADS, &segments).unwrap()));

    let weight = random(&[HIDDEN]);
    let d_weight = random(&[HIDDEN]);
    let angles = random(&[TOKENS, HEADS.size / 2]);
    let norm = NormWeights { kind: NormKind::Rms, epsilon: 1e-5, weight, bias: None, offset: 0.0, groups: 1 };
    let rotation = Rotation { cos: angles.cos().unwrap(), sin: angles.sin().unwrap(), head_size: HEADS.size };
    run("norm", &|| drop(kernels.norm(&qkv.query, None, &norm).unwrap()));
    let gradients = NormGradients { weight: Some(&d_weight), bias: None };
    run("norm_backward", &|| kernels.norm_backward(&d.copy().unwrap(), None, &qkv.query, &norm, gradients).unwrap());
    run("rotate", &|| kernels.rotate(&d, &rotation, false).unwrap());

    let gate = backend.activations(&[TOKENS, INTERMEDIATE]);
    let up = backend.activations(&[TOKENS, INTERMEDIATE]);
    run("activate", &|| drop(kernels.activate(Activation::Silu, &gate, Some(&up)).unwrap()));
    let logits = random(&[256, VOCABULARY]);
    run("token_stats", &|| drop(kernels.token_stats(&logits, &[0; 256], 1.0).unwrap()));
    let weight = random(&[TOKENS, INTERMEDIATE]);
    let gradient = random(&[TOKENS, INTERMEDIATE]);
    let moments = [random(&[TOKENS, INTERMEDIATE]), gradient.sqr().unwrap()];
    let step =
        AdamStep { gradient_scale: 1.0, betas: [0.9, 0.999], epsilon: 1e-8, decay: 1.0, rate: 1e-6, v_correction: 1.0 };
    run("adamw", &|| kernels.adamw(&weight, &gradient, &moments, &step).unwrap());
}

/// Returns `count` different sequences of token ids, which have their first `shared` tokens in common.
fn token_sequences(count: u32, shared: u32, length: u32) -> Vec<Vec<u32>> {
    (0..count)
        .map(|run| {
            (0..length).map(|index| if index < shared { index } else { (run * 7919 + index) % 49_000 }).collect()
        })
        .collect()
}

fn packing(criterion: &mut Criterion) {
    let prompts = token_sequences(128, 24, 110);
    let responses = token_sequences(1024, 0, 64);
    let sequences: Vec<Sequence> =
        (0..1024).map(|index| Sequence { prompt: &prompts[index / 8], response: &responses[index] }).collect();
    let pack = |members: Vec<usize>| {
        PackedBatch::new(&members.iter().map(|&index| sequences[index]).collect::<Vec<_>>(), true).unwrap()
    };
    criterion.bench_function("packing/128x8", |bencher| {
        bencher.iter(|| micro_batches(&sequences, LIMITS).into_iter().map(pack).collect::<Vec<_>>());
    });
}

/// Times a forward and a backward pass over four sequences.
fn training(criterion: &mut Criterion, backend: &Backend) {
    let name = &backend.name;
    let model = LazyCell::new(|| backend.model());
    let tokens = token_sequences(4, 0, TOKENS as u32 / 4);
    let sequences: Vec<Sequence> =
        tokens.iter().map(|run| Sequence { prompt: &run[..96], response: &run[96..] }).collect();
    let pack = PackedBatch::new(&sequences, true).unwrap();
    let pass = |_, sums: &Gradients| {
        let pass = model.policy_pass(&pack, 1.0)?;
        let d_stats = vec![0.01; pass.stats.len()];
        pass.backward(&d_stats, &d_stats, sums)
    };
    criterion
        .benchmark_group(format!("{name}/training"))
        .sample_size(10)
        .throughput(Throughput::Elements(TOKENS as u64))
        .bench_function("4x192", |bencher| bencher.iter(|| model.accumulate(1, pass).unwrap()));
}

fn sampling(criterion: &mut Criterion, backend: &Backend) {
    let name = &backend.name;
    let model = LazyCell::new(|| backend.model());
    let prompts = token_sequences(16, 24, 110);
    let requests: Vec<EngineRequest> =
        prompts.iter().zip(0..).map(|(prompt, row)| EngineRequest { prompt, streams: vec![[row; 4]] }).collect();
    let sampling = Sampling { temperature: 1.0, top_k: None, top_p: 1.0 };
    let config = EngineConfig {
        sampling,
        max_new_tokens: 64,
        end_tokens: vec![],
        limits: LIMITS,
        cache_bytes: 1 << 30,
        graphs: false,
        speculate: false,
    };
    criterion
        .benchmark_group(format!("{name}/sampling"))
        .sample_size(10)
        .throughput(Throughput::Elements(16 * 64))
        .bench_function("16x64", |bencher| bencher.iter(|| model.sample(&requests, &config, &|_| Ok(())).unwrap()));
}

/// Times every plugin call of one step of the `ppo` workload: 16 responses of 64 tokens, in two mini-batches.
fn plugins(criterion: &mut Criterion) {
    let registry = Registry::search(&[]).unwrap();
    let [mut reward, mut advantage, mut loss, mut kl, mut control] =
        ["gsm8k", "gae", "vanilla", "low_var_kl", "fixed_kl"]
            .map(|name| Instance::create(&registry.find(&name.parse().unwrap(), None).unwrap(), &[]).unwrap());
    let offsets: Vec<usize> = (0..=1024).step_by(64).collect();
    let numbers: Vec<f32> = random(&[1024]).to_vec1().unwrap();
    let mask = [true; 1024];
    let text = "She sells 16 - 3 - 4 = 9 eggs a day. ".repeat(6) + "#### 18";

    let mut response = Response::default();
    response.text = &text;
    response.ground_truth = Some("18");
    response.tokens = &[0; 64];
    response.mask = &mask[..64];

    let mut batch = AdvantageBatch::default();
    batch.offsets = &offsets;
    batch.mask = &mask;
    batch.group_ids = &[0; 16];
    batch.rewards = &numbers;
    batch.values = &numbers;

    let (first, second) = numbers.split_at(512);
    let mut mini_batch = LossBatch::default();
    mini_batch.offsets = &offsets[..=8];
    mini_batch.mask = &mask[..512];
    mini_batch.keys = &[0; 8];
    mini_batch.total_tokens = 512;
    mini_batch.log_probs = first;
    mini_batch.old_log_probs = second;
    mini_batch.advantages = first;
    mini_batch.importance = first;
    mini_batch.weights = first;
    criterion.bench_function("plugins/ppo_step", |bencher| {
        bencher.iter(|| {
            for _ in 0..16 {
                reward.score(&response).unwrap();
            }
            advantage.estimate(&batch).unwrap();
            control.coefficient(1, 1).unwrap();
            for _ in 0..2 {
                loss.loss(&mini_batch).unwrap();
                kl.divergence(first, second).unwrap();
            }
            control.observe(0.1, 16).unwrap();
        });
    });
}

fn main() {
    allocator::keep_freed_memory();
    // The benchmarks run within rayon's thread pool, as the trainer does.
    rayon::scope(|_| {
        let quick =
            Criterion::default().warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
        let mut criterion = quick.sample_size(20).configure_from_args();
        for bench in [gemms, kernels, training, sampling] {
            for backend in Backend::all() {
                bench(&mut criterion, &backend);
            }
        }
        packing(&mut criterion);
        plugins(&mut criterion);
        criterion.final_summary();
    });
}
