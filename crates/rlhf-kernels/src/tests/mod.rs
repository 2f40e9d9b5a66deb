//! Tests the CPU kernels against the reference, at this processor's vector width and at two emulated ones. Also tests
//! the self-check.

mod bfloat;
mod divergence;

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
            for width in [None, Some(Emulated::FourLanes), Some(Emulated::SixteenLanes)] {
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
    let a = random(rng, &[200, 1000]);
    let b = Weight::Dense(random(rng, &[77, 1000]).t().unwrap());
    let all = floats(&Cpu.matmul(&a, &b, DType::F32).unwrap());
    for rows in [1, 9, 64, 65] {
        assert_eq!(floats(&Cpu.matmul(&a.narrow(0, 0, rows).unwrap(), &b, DType::F32).unwrap()), all[..rows * 77]);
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
