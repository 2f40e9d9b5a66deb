//! The CPU kernels against the reference ones, on ragged sizes, at the machine's vector width and two emulated ones.

use candle_core::{DType, Device, Tensor};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::cpu::{Emulated, emulate};
use crate::*;

fn random(rng: &mut StdRng, shape: &[usize], scale: f32) -> Tensor {
    let values: Vec<f32> = (0..shape.iter().product()).map(|_| rng.random_range(-scale..scale)).collect();
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap()
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

fn on_threads<T: Send>(threads: usize, width: Option<Emulated>, work: impl FnOnce() -> T + Send) -> T {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).start_handler(move |_| emulate(width));
    pool.build().unwrap().install(work)
}

/// Runs `case` on each implementation with the same random numbers, and compares all that it returns.
fn agree(seed: u64, case: impl Fn(&dyn Kernels, &mut StdRng) -> candle_core::Result<Vec<Tensor>> + Sync) {
    let run = |kernels: &dyn Kernels| -> Vec<Vec<f32>> {
        case(kernels, &mut StdRng::seed_from_u64(seed)).unwrap().iter().map(floats).collect()
    };
    let want = run(&Reference(Device::Cpu));
    for width in [None, Some(Emulated::FourLanes), Some(Emulated::SixteenLanes)] {
        for (index, (got, want)) in on_threads(3, width, || run(&Cpu)).iter().zip(&want).enumerate() {
            assert_eq!(got.len(), want.len());
            let bound = 2e-5 * want.iter().fold(1.0f32, |max, value| max.max(value.abs()));
            for (at, (got, want)) in got.iter().zip(want).enumerate() {
                assert!((got - want).abs() <= bound, "{width:?}: result {index} at {at} is {got}, not {want}");
            }
        }
    }
    assert_eq!(on_threads(1, None, || run(&Cpu)), on_threads(5, None, || run(&Cpu)), "threads changed the bits");
}

/// A random tree of prefixes, depth first: each sequence keeps some of the one before it, and adds rows.
fn random_segments(rng: &mut StdRng, count: usize) -> Vec<Segment> {
    let (mut segments, mut path, mut end) = (Vec::new(), Vec::<usize>::new(), 0);
    for _ in 0..count {
        path.truncate(rng.random_range(0..=path.len()));
        let context = path.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect();
        let longest = if rng.random_bool(0.3) { 130 } else { 20 };
        let rows = end..end + rng.random_range(1..longest);
        path.extend(rows.clone());
        end = rows.end;
        segments.push(Segment { rows, context });
    }
    segments
}

fn heads() -> impl Strategy<Value = Heads> {
    (1..3usize, 1..11usize, 1..36usize).prop_map(|(key, group, half)| Heads { query: key * group, key, size: 2 * half })
}

fn dtype() -> impl Strategy<Value = DType> {
    prop::sample::select(&[DType::F32, DType::BF16, DType::F16][..])
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn products(seed: u64, m in 1..150usize, k in 1..900usize, n in 1..300usize, dtype in dtype()) {
        agree(seed, |kernels, rng| {
            let mut results = Vec::new();
            for a in [random(rng, &[m, k], 1.0), random(rng, &[k, m], 1.0).t()?] {
                for b in [random(rng, &[k, n], 1.0).to_dtype(dtype)?, random(rng, &[n, k], 1.0).to_dtype(dtype)?.t()?] {
                    let c = random(rng, &[m, n], 1.0);
                    kernels.matmul_add(&c, 0.5, &a, &b)?;
                    results.extend([kernels.matmul(&a, &b)?, c]);
                }
            }
            Ok(results)
        });
    }

    #[test]
    fn rows_are_moved_and_added(seed: u64, rows in 1..300usize, width in 1..200usize, dtype in dtype()) {
        agree(seed, |kernels, rng| {
            let [x, table] = [rows, rows + 7].map(|height| random(rng, &[height, width], 1.0));
            let sum = random(rng, &[width], 1.0);
            let repeated: Vec<u32> = (0..rows).map(|_| rng.random_range(0..7)).collect();
            kernels.add(&x, &sum)?;
            kernels.add(&x, &kernels.gather(&table.to_dtype(dtype)?, &repeated)?)?;
            kernels.add_rows(&sum, &x)?;
            kernels.scatter_add(&table, &repeated, &x)?;
            kernels.scatter(&table, &(7..7 + rows as u32).rev().collect::<Vec<_>>(), &x)?;
            Ok(vec![x, table, sum])
        });
    }

    #[test]
    fn norms(seed: u64, rows in 1..300usize, width in 4..200usize, runs in 1..4usize, layer: bool) {
        agree(seed, |kernels, rng| {
            let [x, d] = [3.0, 1.0].map(|scale| random(rng, &[rows, runs * width], scale));
            let [weight, bias, d_weight, d_bias] = [1.0; 4].map(|scale| random(rng, &[width], scale));
            let kind = if layer { NormKind::Layer } else { NormKind::Rms };
            let norm = Norm { kind, epsilon: 0.01, weight: &weight, bias: layer.then_some(&bias) };
            kernels.norm_backward(&d, &x, &norm, Some(&d_weight), layer.then_some(&d_bias))?;
            Ok(vec![kernels.norm(&x, &norm)?, d, d_weight, d_bias])
        });
    }

    #[test]
    fn rotations(seed: u64, tokens in 1..100usize, heads in heads(), inverse: bool) {
        agree(seed, |kernels, rng| {
            let (x, angles) = (random(rng, &[tokens, heads.query_width()], 1.0), random(rng, &[tokens, heads.size / 2], 9.0));
            kernels.rotate(&x, &Rotation { cos: angles.cos()?, sin: angles.sin()? }, inverse)?;
            Ok(vec![x])
        });
    }

    #[test]
    fn activations(seed: u64, rows in 1..100usize, width in 1..400usize, gated: bool, silu: bool, wide: bool) {
        agree(seed, |kernels, rng| {
            let [x, up, d] = [if wide { 200.0 } else { 4.0 }, 1.0, 1.0].map(|scale| random(rng, &[rows, width], scale));
            let activation = if silu { Activation::Silu } else { Activation::GeluTanh };
            let output = kernels.activate(activation, &x, gated.then_some(&up))?;
            kernels.activate_backward(activation, &d, &x, gated.then_some(&up))?;
            Ok(vec![output, d, up])
        });
    }

    #[test]
    fn attention_over_prefix_trees(seed: u64, count in 1..7usize, heads in heads()) {
        agree(seed, |kernels, rng| {
            let segments = random_segments(rng, count);
            let widths = [heads.query_width(), heads.query_width(), heads.key_width(), heads.key_width()];
            let [d, query, key, value] = widths.map(|width| random(rng, &[segments[count - 1].rows.end, width], 2.0));
            let input = Qkv { query, key, value };
            let attended = kernels.attend(&input, heads, &segments)?;
            let d = kernels.attend_backward(&d, &input, &attended, heads, &segments)?;
            Ok(vec![attended.output, attended.log_sum_exp, d.query, d.key, d.value])
        });
    }

    #[test]
    fn attention_over_pages(seed: u64, count in 1..9usize, heads in heads()) {
        agree(seed, |kernels, rng| {
            let [key, value] = [2.0; 2].map(|scale| random(rng, &[8 * 32, heads.key_width()], scale));
            let input = Qkv { query: random(rng, &[count, heads.query_width()], 2.0), key, value };
            let tables: Vec<[u32; 4]> = (0..count).map(|_| [0; 4].map(|_| rng.random_range(0..8))).collect();
            let sequences = tables.iter().map(|table| (&table[..], rng.random_range(1..=128))).collect();
            Ok(vec![kernels.attend_paged(&input, heads, &Pages { size: 32, sequences })?])
        });
    }

    #[test]
    fn token_statistics(seed: u64, rows in 1..20usize, vocabulary in 2..3000u32, temperature in 0.3..1.5f32) {
        agree(seed, |kernels, rng| {
            let logits = random(rng, &[rows, vocabulary as usize], 12.0);
            let targets: Vec<u32> = (0..rows).map(|_| rng.random_range(0..vocabulary)).collect();
            let stats = kernels.token_stats(&logits, &targets, temperature)?;
            let rows = stats.iter().zip(targets).map(|(&stats, target)| {
                TokenGradient { target, stats, d_log_prob: rng.random(), d_entropy: rng.random() }
            });
            kernels.token_stats_backward(&logits, &rows.collect::<Vec<_>>(), temperature)?;
            let column = |field: fn(&TokenStats) -> f32| Tensor::from_iter(stats.iter().map(field), &Device::Cpu);
            Ok(vec![column(|s| s.log_prob)?, column(|s| s.entropy)?, column(|s| s.sum_pi_squared)?, logits])
        });
    }

    #[test]
    fn sampling(
        seed: u64,
        vocabulary in 2..3000usize,
        temperature in prop::sample::select(&[0.0f32, 0.6, 1.0, 1.3][..]),
        top_k in prop::option::of(1..50usize),
        top_p in prop::sample::select(&[1.0f32, 1.0, 0.9, 0.3][..]),
    ) {
        agree(seed, |kernels, rng| {
            let logits = random(rng, &[3, vocabulary], 12.0);
            let draws: Vec<Draw> = (0..12).map(|index| Draw { row: index % 3, uniform: rng.random() }).collect();
            let sampled = kernels.sample(&logits, &draws, Sampling { temperature, top_k, top_p })?;
            let column = |field: fn(&Sampled) -> f32| Tensor::from_iter(sampled.iter().map(field), &Device::Cpu);
            Ok(vec![column(|s| s.token as f32)?, column(|s| s.stats.log_prob)?, column(|s| s.drawn_log_prob)?])
        });
    }

    #[test]
    fn optimizer(seed: u64, count in 1..40_000usize) {
        agree(seed, |kernels, rng| {
            let [weight, gradient, m, v] = [1.0; 4].map(|scale| random(rng, &[count], scale));
            let moments = [m, v.sqr()?];
            let step = AdamStep { gradient_scale: 0.7, betas: [0.9, 0.99], epsilon: 1e-3, decay: 0.99, rate: 0.1, v_correction: 0.3 };
            kernels.adamw(&weight, &gradient, &moments, &step)?;
            let squares = Tensor::new(&[kernels.sum_squares(&gradient)? as f32], &Device::Cpu)?;
            Ok([weight, squares].into_iter().chain(moments).collect())
        });
    }
}

#[test]
fn a_tall_transposed_operand_is_regrouped_in_parts() {
    agree(1, |kernels, rng| {
        Ok(vec![kernels.matmul(&random(rng, &[700, 7001], 1.0).t()?, &random(rng, &[700, 9], 1.0))?])
    });
}

#[test]
fn a_row_of_a_product_does_not_depend_on_the_other_rows() {
    let rng = &mut StdRng::seed_from_u64(1);
    let (a, b) = (random(rng, &[200, 1000], 1.0), random(rng, &[77, 1000], 1.0).t().unwrap());
    let all = floats(&Cpu.matmul(&a, &b).unwrap());
    for rows in [1, 9, 64, 65] {
        assert_eq!(floats(&Cpu.matmul(&a.narrow(0, 0, rows).unwrap(), &b).unwrap()), all[..rows * 77]);
    }
}

#[test]
fn every_float16_widens_exactly() {
    let halves: Vec<half::f16> = (0..=u16::MAX).map(half::f16::from_bits).collect();
    let table = Tensor::from_slice(&halves, (1, halves.len()), &Device::Cpu).unwrap();
    for (got, half) in floats(&Cpu.gather(&table, &[0]).unwrap()).into_iter().zip(halves) {
        assert!(got.to_bits() == half.to_f32().to_bits() || (got.is_nan() && half.is_nan()), "{half}: {got}");
    }
}

#[test]
fn a_nan_logit_is_not_hidden() {
    let logits = Tensor::new(&[[0.0, f32::NAN, 1.0]], &Device::Cpu).unwrap();
    assert!(Cpu.token_stats(&logits, &[0], 1.0).unwrap()[0].log_prob.is_nan());
    let sampling = Sampling { temperature: 1.0, top_k: None, top_p: 0.5 };
    assert!(Cpu.sample(&logits, &[Draw { row: 0, uniform: 0.5 }], sampling).unwrap()[0].stats.log_prob.is_nan());
}
