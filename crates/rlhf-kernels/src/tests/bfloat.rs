//! Tests the CPU kernels in bfloat16, on each backend that this processor can run. The software model is always one of
//! them.

use half::bf16;

use super::*;

fn rounded(rng: &mut StdRng, shape: &[usize]) -> Tensor {
    random(rng, shape).to_dtype(DType::BF16).unwrap()
}

fn widened(tensor: &Tensor) -> Vec<f32> {
    floats(&tensor.to_dtype(DType::F32).unwrap())
}

#[test]
fn every_kernel_agrees_with_its_reference_on_any_threads() {
    let all = CpuBf16::all();
    for (case, round) in cases_for(&all[0]).flat_map(|case| (0..12).map(move |round| (case, round))) {
        let want = case.results(&Reference::matching(&all[0]), round, Sizes::Small).unwrap();
        let depends_on_backend = ["matmul", "attend"].iter().any(|start| case.operation.starts_with(start));
        for kernels in &all[..if depends_on_backend { all.len() } else { 1 }] {
            let name = case.operation;
            let run = || case.results(kernels, round, Sizes::Small).unwrap();
            let width = [None, Some(Emulated::Neon), Some(Emulated::Avx512)][round / 4];
            let got = on_threads(1, width, run);
            let difference = difference(&got, &want, DType::BF16).unwrap();
            assert!(difference <= 1.0, "{kernels:?}, {name}, round {round}: {difference} times the tolerance");
            assert!(got == on_threads(5, width, run), "threads changed the bits of {name} in {kernels:?}");
        }
    }
}

/// The operands are small integers, whose sums are exact in any order. The sizes span several cache blocks of terms and
/// of columns.
#[test]
fn large_gemms_are_exact_in_every_layout() {
    let rng = &mut StdRng::seed_from_u64(1);
    let mut whole = |shape: &[usize]| (random(rng, shape) * 8.0).unwrap().round().unwrap();
    for [m, k, n] in [[70, 3100, 450], [17, 3073, 95], [129, 33, 2], [1, 1, 1]] {
        let lefts = [whole(&[m, k]), whole(&[k, m]).t().unwrap()];
        let rights = [whole(&[k, n]), whole(&[n, k]).t().unwrap()];
        for (a, b) in lefts.iter().flat_map(|a| rights.iter().map(move |b| (a, b))) {
            let want = a.matmul(b).unwrap();
            let b = &Weight::Dense(b.clone());
            for kernels in CpuBf16::all() {
                let c = kernels.matmul(a, b, DType::F32).unwrap();
                assert!(floats(&c) == floats(&want), "{kernels:?}, {m} by {k} by {n}");
                kernels.matmul_add(&c, -2.0, a, b).unwrap();
                assert!(floats(&c) == floats(&want.neg().unwrap()), "{kernels:?}, {m} by {k} by {n}");
            }
        }
    }
}

#[test]
fn a_row_of_a_gemm_does_not_depend_on_the_other_rows() {
    let rng = &mut StdRng::seed_from_u64(1);
    let a = rounded(rng, &[200, 1700]);
    for b in [rounded(rng, &[77, 1700]).t().unwrap(), rounded(rng, &[1700, 77])].map(Weight::Dense) {
        for (kernels, dtype) in
            CpuBf16::all().into_iter().flat_map(|kernels| [(kernels, DType::F32), (kernels, DType::BF16)])
        {
            let all = widened(&kernels.matmul(&a, &b, dtype).unwrap());
            for rows in [1, 9, 17, 64, 65] {
                let some = kernels.matmul(&a.narrow(0, 3, rows).unwrap(), &b, dtype).unwrap();
                assert!(widened(&some) == all[3 * 77..][..rows * 77], "{kernels:?}, {rows} rows");
            }
        }
    }
}

/// The sequence is longer than two of the kernel's spans of keys.
#[test]
fn attention_is_bit_identical_for_any_segments_and_from_the_kv_cache() {
    let rng = &mut StdRng::seed_from_u64(1);
    let heads = Heads::new(6, 2, 40);
    let tokens = 600;
    let [query, key, value] = heads.widths().map(|width| (rounded(rng, &[tokens, width]) * 3.0).unwrap());
    let input = Qkv { query, key, value };
    let cut = |ends: &[usize]| -> Segments {
        ends.windows(2).map(|ends| Segment { rows: ends[0]..ends[1], context: vec![0..ends[0]; 1] }).collect()
    };
    let pages: Vec<u32> = (0..tokens.div_ceil(PAGE_SIZE) as u32).collect();
    let pages = PageTables { size: PAGE_SIZE, sequences: (1..=tokens).map(|seen| (&pages[..], seen)).collect() };
    let variants = [(None, None), (Some(1), None), (Some(37), None), (Some(300), None), (Some(300), Some(2.0))]
        .map(|(window, soft_cap)| Heads { window, soft_cap, ..heads });
    for (kernels, heads) in CpuBf16::all().into_iter().flat_map(|kernels| variants.map(|heads| (kernels, heads))) {
        let [whole, parts] = [cut(&[0, tokens]), cut(&[0, 1, 45, 255, 257, 530, tokens])]
            .map(|segments| widened(&kernels.attend(&input, heads, &segments).unwrap().output));
        assert!(whole == parts, "{kernels:?}");
        assert!(whole == widened(&kernels.attend_paged(&input, heads, &pages).unwrap().output), "{kernels:?}");
    }
}

/// The kernels reuse scratch memory without clearing it.
#[test]
fn a_nan_propagates_and_does_not_leak_into_the_next_call() {
    let rng = &mut StdRng::seed_from_u64(1);
    let heads = Heads::new(2, 1, 24);
    let mut inputs =
        |tokens: usize, scale: f64| [48, 48, 24, 24].map(|width| (rounded(rng, &[tokens, width]) * scale).unwrap());
    let clean = inputs(41, 1.0);
    let with_nans = inputs(300, f64::NAN);
    for kernels in CpuBf16::all() {
        let run = |[d, query, key, value]: [Tensor; 4]| {
            let segments = [Segment { rows: 0..d.dim(0).unwrap(), context: vec![] }].into_iter().collect();
            let product = kernels.matmul(&d.t().unwrap(), &key.clone().into(), DType::BF16);
            let input = Qkv { query, key, value };
            let attended = kernels.attend(&input, heads, &segments).unwrap();
            let d = kernels.attend_backward(&d, &input, &attended, heads, &segments).unwrap();
            [product.unwrap(), attended.output, d.query, d.key, d.value].iter().flat_map(widened).collect::<Vec<_>>()
        };
        on_threads(1, None, || {
            let before = run(clean.clone());
            // Scratch buffers are handed out in a different order from one call to the next.
            for _ in 0..8 {
                assert!(run(with_nans.clone()).iter().all(|value| value.is_nan()), "{kernels:?}");
                assert!(run(clean.clone()) == before, "{kernels:?}");
            }
        });
    }
}

#[test]
fn rounding_is_to_the_nearest_even() {
    let ends = [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff];
    let values: Vec<f32> = (0..1 << 16).flat_map(|high| ends.map(|low| f32::from_bits(high << 16 | low))).collect();
    let got = Cpu.convert(&Tensor::new(&values[..], &Device::Cpu).unwrap(), DType::BF16).unwrap();
    for (got, value) in got.to_vec1::<bf16>().unwrap().into_iter().zip(values) {
        assert!(got.to_bits() == bf16::from_f32(value).to_bits() || (got.is_nan() && value.is_nan()), "{value}: {got}");
    }
}
