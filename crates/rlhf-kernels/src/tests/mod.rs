//! Tests the CPU kernels against the reference, at this processor's vector width and at three others. Also tests
//! the self-check.

mod bfloat;
mod divergence;
mod quantized;
mod sparse;

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::check::{CheckResult, FallbackKernels, MIN_ROUNDS, Sizes, cases_for, compare, difference, operations};
use crate::cpu::{Emulated, emulate};
use crate::*;

fn random(rng: &mut StdRng, shape: &[usize]) -> Tensor {
    let values: Vec<f32> = (0..shape.iter().product()).map(|_| rng.random_range(-1.0..1.0)).collect();
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap()
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

fn on_threads<T: Send>(threads: usize, width: Option<Emulated>, work: impl FnOnce() -> T + Send) -> T {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).start_handler(move |_| emulate(width));
    pool.build().unwrap().install(work)
}

#[test]
fn every_kernel_agrees_with_its_reference_on_any_threads() {
    for case in cases_for(&Cpu) {
        let name = case.operation;
        for round in 0..24 {
            let run = || case.results(&Cpu, round, Sizes::Small).unwrap();
            let want = case.results(&Reference::matching(&Cpu), round, Sizes::Small).unwrap();
            for width in [None, Some(Emulated::Neon), Some(Emulated::Avx2), Some(Emulated::Avx512)] {
                let difference = difference(&on_threads(3, width, run), &want, DType::F32).unwrap();
                assert!(difference <= 1.0, "{name}, round {round}, {width:?}: {difference} times the tolerance");
            }
            assert!(on_threads(1, None, run) == on_threads(5, None, run), "threads changed the bits of {name}");
        }
    }
}

#[test]
fn a_wrong_kernel_is_named_and_replaced() {
    let faulty = |kernels: &dyn Kernels| -> Vec<CheckResult> {
        let verdicts = operations().map(|operation| compare(kernels, operation, MIN_ROUNDS, Sizes::Small).unwrap());
        verdicts.filter(|verdict| !verdict.agrees()).collect()
    };
    // The faulty kernel is a GEMM that rounds its operands, as TF32 would.
    let mut planted = FallbackKernels::new(Arc::new(Cpu), vec!["matmul_add".into()]);
    planted.fallback = Box::new(Reference { device: Device::Cpu, precision: DType::F16 });

    let verdicts = faulty(&planted);
    assert_eq!(verdicts.iter().map(|verdict| verdict.operation).collect::<Vec<_>>(), ["matmul_add"]);
    assert!(verdicts[0].to_string().starts_with("differs by"), "{}", verdicts[0]);
    assert!(faulty(&FallbackKernels::new(Arc::new(planted), vec!["matmul_add".into()])).is_empty());
}

#[test]
fn reference_attention_is_correct_when_it_cuts_a_segment_into_chunks() {
    let rng = &mut StdRng::seed_from_u64(1);
    let heads = Heads::new(2, 1, 4);
    let segments = [Segment { rows: 0..9, context: vec![] }, Segment { rows: 9..1100, context: vec![0..3, 3..5] }];
    let [d, query, key, value] = [8, 8, 4, 4].map(|width| random(rng, &[1100, width]));
    let input = Qkv { query, key, value };
    let segments = segments.into_iter().collect();
    let [got, want] = [&Reference::matching(&Cpu) as &dyn Kernels, &Cpu].map(|kernels| {
        let attended = kernels.attend(&input, heads, &segments).unwrap();
        let d = kernels.attend_backward(&d, &input, &attended, heads, &segments).unwrap();
        [attended.output, d.query, d.key, d.value].iter().flat_map(floats).collect::<Vec<_>>()
    });
    assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() < 2e-5));
}

#[test]
fn attention_over_long_sequences_with_shared_prefixes_is_correct_and_the_same_on_any_threads() {
    let rng = &mut StdRng::seed_from_u64(1);
    for round in 0..12 {
        let key_heads = rng.random_range(1..3);
        let size = [64, 20, 128, 256][round % 4];
        let window = (round % 3 == 0).then(|| rng.random_range(1..300));
        let heads = Heads { window, ..Heads::new(key_heads * rng.random_range(1..5), key_heads, size) };
        // Each segment continues some of the previous segment's ancestors, which gives a tree in depth-first order.
        let mut segments: Vec<Segment> = Vec::new();
        for _ in 0..rng.random_range(1..6) {
            let start = segments.last().map_or(0, |last| last.rows.end);
            let mut context = segments.last().map_or(Vec::new(), |last| last.visible().cloned().collect());
            context.truncate(rng.random_range(0..3));
            segments.push(Segment { rows: start..start + rng.random_range(1..250), context });
        }
        let tokens = segments[segments.len() - 1].rows.end;
        let segments: Segments = segments.into_iter().collect();
        let [d, query] = [(); 2].map(|()| random(rng, &[tokens, heads.query_width()]));
        let [key, value] = [(); 2].map(|()| random(rng, &[tokens, heads.key_width()]));
        let input = Qkv { query, key, value };
        let run = |kernels: &dyn Kernels| {
            let attended = kernels.attend(&input, heads, &segments).unwrap();
            let d = kernels.attend_backward(&d, &input, &attended, heads, &segments).unwrap();
            [attended.output, d.query, d.key, d.value].iter().flat_map(floats).collect::<Vec<_>>()
        };

        let got = on_threads(1, None, || run(&Cpu));
        let want = run(&Reference::matching(&Cpu));
        assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() < 2e-5), "round {round}");
        for (threads, width) in [(7, None), (3, Some(Emulated::Avx2))] {
            assert!(on_threads(threads, width, || run(&Cpu)) == got, "round {round}, {threads} threads, {width:?}");
        }
    }
}

#[test]
fn the_backward_scratch_is_linear_and_its_jobs_cover_every_pair_once() {
    use crate::layout::tiles::{TILE, Tiles};
    use crate::workspace::BACKWARD_SCRATCH_ROWS;

    // The first three batches have one sequence, and the others have many that share a prefix.
    for (prefix, responses, length) in [(70, 0, 0), (3000, 0, 0), (65_536, 0, 0), (8000, 64, 700), (100, 4000, 3)] {
        let response = |index: usize| Segment {
            rows: prefix + index * length..prefix + (index + 1) * length,
            context: vec![0..prefix; 1],
        };
        let segments: Segments =
            [Segment { rows: 0..prefix, context: vec![] }].into_iter().chain((0..responses).map(response)).collect();
        let heads = Heads::new(1, 1, 64);
        let Tiles { reach, jobs, job_tiles, starts, firsts, .. } = Tiles::new(&segments, heads);
        let windowed = Tiles::new(&segments, Heads { window: Some(128), ..heads });
        assert_eq!(windowed.window, Some(128));
        assert!(windowed.firsts.len() <= 10 * windowed.earliest.len().div_ceil(TILE));
        assert!(job_tiles.len() <= BACKWARD_SCRATCH_ROWS * reach.len().div_ceil(TILE), "{} jobs", job_tiles.len());
        assert_eq!(starts[starts.len() - 1] as usize, firsts.len());
        for (tile, jobs) in jobs.as_chunks::<3>().0.chunk_by(|a, b| a[0] == b[0]).enumerate() {
            let follow = |next: u32, &[_, first, steps]: &[u32; 3]| (first == next).then_some(first + 32 * steps);
            let end = jobs.iter().try_fold((tile * TILE) as u32, follow).unwrap();
            assert_eq!(end, reach[tile * TILE..].iter().take(TILE).max().unwrap().next_multiple_of(32));
        }
    }
}

#[test]
fn a_gemm_is_correct_with_a_tall_transposed_operand() {
    let rng = &mut StdRng::seed_from_u64(1);
    let a = random(rng, &[700, 7001]).t().unwrap();
    let b = random(rng, &[700, 9]);
    let got = floats(&Cpu.matmul(&a, &b.clone().into(), DType::F32).unwrap());
    let want = floats(&a.matmul(&b).unwrap());
    assert_eq!(got.len(), want.len());
    assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() < 2e-4));
}

#[test]
fn a_row_of_a_gemm_does_not_depend_on_the_other_rows() {
    let rng = &mut StdRng::seed_from_u64(1);
    // The inner dimension splits into blocks of an odd length.
    let a = random(rng, &[200, 1002]);
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let b = Weight::Dense(random(rng, &[77, 1002]).to_dtype(dtype).unwrap().t().unwrap());
        for width in [None, Some(Emulated::Neon), Some(Emulated::Avx2)] {
            let first_rows = |rows: usize| {
                on_threads(2, width, || floats(&Cpu.matmul(&a.narrow(0, 0, rows).unwrap(), &b, DType::F32).unwrap()))
            };
            let all = first_rows(200);
            for rows in (1..=9).chain([64, 65]) {
                assert_eq!(first_rows(rows), all[..rows * 77], "{dtype:?}, {width:?}, {rows} rows");
            }
        }
    }
}

#[test]
fn decoding_attends_with_the_bits_of_a_packed_batch_whatever_pages_are_shared() {
    let rng = &mut StdRng::seed_from_u64(1);
    for round in 0..40 {
        let key_heads = rng.random_range(1..3);
        let size = if round < 38 { [8, 20, 64, 96][round % 4] } else { 512 };
        let window = (round % 3 == 0).then(|| rng.random_range(1..200));
        let soft_cap = (round % 5 == 0).then_some(0.5);
        let heads = Heads { window, soft_cap, ..Heads::new(key_heads * rng.random_range(1..9), key_heads, size) };

        // Each sequence starts with some pages of the first one, and then has pages of its own.
        let tables = Vec::from_iter((0..rng.random_range(1..7)).map(|sequence: u32| {
            let shared = rng.random_range(0..9);
            Vec::from_iter((0..10).map(|page| if page < shared { page } else { 10 * sequence + page }))
        }));
        let sequences = Vec::from_iter(tables.iter().map(|pages| (&pages[..], rng.random_range(1..=10 * PAGE_SIZE))));
        let pages = PageTables { size: PAGE_SIZE, sequences };
        let [key, value] = [(); 2].map(|()| random(rng, &[tables.len() * 10 * PAGE_SIZE, heads.key_width()]));
        let input = Qkv { query: random(rng, &[tables.len(), heads.query_width()]), key, value };

        let width = [None, Some(Emulated::Avx2)][round / 4 % 2];
        let decoded = on_threads(1 + round % 2, width, || Cpu.attend_paged(&input, heads, &pages).unwrap());
        for sequence in 0..tables.len() {
            let tokens = pages.tokens(sequence);
            let slots: Indices = pages.slots(sequence).flatten().collect();
            let packed = Qkv {
                query: Cpu.gather(&input.query, &std::iter::repeat_n(sequence, tokens).collect()).unwrap(),
                key: Cpu.gather(&input.key, &slots).unwrap(),
                value: Cpu.gather(&input.value, &slots).unwrap(),
            };
            let segments = [Segment { rows: 0..tokens, context: vec![] }].into_iter().collect();
            let want = Cpu.attend(&packed, heads, &segments).unwrap();
            assert_eq!(floats(&decoded.output.get(sequence).unwrap()), floats(&want.output.get(tokens - 1).unwrap()));
        }
    }
}

#[test]
fn every_float16_widens_exactly() {
    let halves: Vec<half::f16> = (0..=u16::MAX).map(half::f16::from_bits).collect();
    let table = Tensor::from_slice(&halves, (1, halves.len()), &Device::Cpu).unwrap();
    for (got, half) in floats(&Cpu.gather(&table, &(0..1_u32).collect()).unwrap()).into_iter().zip(halves) {
        assert!(got.to_bits() == half.to_f32().to_bits() || (got.is_nan() && half.is_nan()), "{half}: {got}");
    }
}

#[test]
fn a_nan_logit_is_not_hidden() {
    let logits = Tensor::new(&[[0.0, f32::NAN, 1.0]], &Device::Cpu).unwrap();
    assert!(Cpu.token_stats(&logits, &[0], 1.0).unwrap()[0].log_prob.is_nan());
    let sampling = Sampling { temperature: 1.0, top_k: None, top_p: 0.5 };
    assert!(
        Cpu.sample(&logits, &[SampleRequest { row: 0, uniform: 0.5, sampling }]).unwrap()[0].stats.log_prob.is_nan()
    );
}
