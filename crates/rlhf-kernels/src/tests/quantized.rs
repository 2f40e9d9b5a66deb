//! Tests the int8 and int4 formats, and their GEMMs on the CPU.

use super::*;

const FORMATS: [Quantization; 2] = [Quantization::Int8, Quantization::Int4];

/// Returns a random matrix whose rows have different magnitudes.
fn uneven(rng: &mut StdRng, rows: usize, columns: usize) -> Tensor {
    let magnitudes = Tensor::from_iter((0..rows).map(|row| (1 + row % 7) as f32), &Device::Cpu).unwrap();
    random(rng, &[rows, columns]).broadcast_mul(&magnitudes.unsqueeze(1).unwrap()).unwrap()
}

fn relative_error(got: &Tensor, want: &Tensor) -> f32 {
    let norm = |x: &Tensor| x.sqr().unwrap().sum_all().unwrap().to_scalar::<f32>().unwrap().sqrt();
    norm(&(got - want).unwrap()) / norm(want)
}

#[test]
fn the_rounding_error_is_that_of_the_number_of_levels() {
    let original = uneven(&mut StdRng::seed_from_u64(1), 40, 1000);
    let error =
        |format: Quantization| relative_error(&format.quantize(&original).unwrap().to_dense().unwrap(), &original);
    // Uniform values on n evenly spread levels have a relative error of 1 / n. int4 does better by fitting each group.
    assert!(error(Quantization::Int8) < 1.0 / 250.0);
    assert!(error(Quantization::Int4) < 1.0 / 17.0);
}

#[test]
fn constant_rows_survive_and_a_nan_is_not_hidden() {
    let original = Tensor::new(&[[0.0_f32; 40], [0.25; 40], [f32::NAN; 40]], &Device::Cpu).unwrap();
    for format in FORMATS {
        let rows = format.quantize(&original).unwrap().to_dense().unwrap().to_vec2::<f32>().unwrap();
        assert_eq!(rows[0], [0.0; 40]);
        assert_eq!(rows[1], [0.25; 40]);
        assert!(rows[2][0].is_nan());
    }
}

#[test]
fn gemms_match_the_dequantized_matrix_with_the_same_bits_in_any_batch_and_at_any_vector_width() {
    let rng = &mut StdRng::seed_from_u64(1);
    let reference = Reference::matching(&Cpu);
    for format in FORMATS {
        for (terms, outputs) in [(3, 2), (50, 33), (2100, 70), (37, 1111)] {
            let quantized = format.quantize(&uneven(rng, outputs, terms)).unwrap();
            let forward = (uneven(rng, 13, terms), quantized.t().unwrap());
            let backward = (uneven(rng, 13, outputs), quantized);
            for (a, b) in [forward, backward] {
                let all = Cpu.matmul(&a, &b, DType::F32).unwrap();
                let want = reference.matmul(&a, &b, DType::F32).unwrap();
                assert!(relative_error(&all, &want) < 2e-4, "{format:?} {terms} {outputs}");
                for rows in [1, 2, 3, 5, 8, 13] {
                    let want = floats(&all.narrow(0, 0, rows).unwrap());
                    let first_rows = || floats(&Cpu.matmul(&a.narrow(0, 0, rows).unwrap(), &b, DType::F32).unwrap());
                    assert_eq!(first_rows(), want, "{format:?} {rows} {terms} {outputs}");
                    assert_eq!(on_threads(3, Some(Emulated::Avx2), first_rows), want);
                }
                let from_nan = Cpu.matmul(&(a * f64::NAN).unwrap(), &b, DType::F32).unwrap();
                assert!(floats(&from_nan)[0].is_nan());
            }
        }
    }
}

#[test]
fn a_view_of_some_rows_keeps_their_scales() {
    for format in FORMATS {
        let quantized = format.quantize(&uneven(&mut StdRng::seed_from_u64(1), 9, 20)).unwrap();
        let got = quantized.narrow_rows(3, 4).unwrap().to_dense().unwrap();
        let want = quantized.to_dense().unwrap().narrow(0, 3, 4).unwrap();
        assert_eq!(floats(&got), floats(&want));
    }
}

#[test]
fn the_largest_int8_terms_do_not_overflow() {
    let ones = |rows: usize| Tensor::ones((rows, 4096), DType::F32, &Device::Cpu).unwrap();
    let b = Quantization::Int8.quantize(&ones(3)).unwrap().t().unwrap();
    for rows in [1, 5, 20] {
        let sum = floats(&Cpu.matmul(&ones(rows), &b, DType::F32).unwrap())[0];
        assert!((sum - 4096.0).abs() < 0.01, "{rows} rows: {sum}");
    }
}
