//! Tests what the self-check's small cases do not: equal bits in any batch, and long sequences with wide heads.

use candle_core::{DType, Device, Result, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::{backward, forward};
use crate::{Cpu, Kernels, MambaHeads, MambaInput, MambaParameterGradients, Predecessor, Reference, Scan};

fn random(rng: &mut StdRng, shape: &[usize]) -> Result<Tensor> {
    let values = (0..shape.iter().product()).map(|_| rng.random_range(-1.0_f32..1.0));
    Tensor::from_iter(values, &Device::Cpu)?.reshape(shape)
}

fn floats(x: &Tensor) -> Result<Vec<f32>> {
    x.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

fn random_input(rng: &mut StdRng, heads: MambaHeads, tokens: usize, dtype: DType) -> Result<MambaInput> {
    Ok(MambaInput {
        heads,
        xbc: random(rng, &[tokens, heads.width()])?.to_dtype(dtype)?,
        interval: random(rng, &[tokens, heads.heads])?.to_dtype(dtype)?,
        log_rate: (random(rng, &[heads.heads])? * 3.0)?.affine(1.0, -3.0)?,
        interval_bias: random(rng, &[heads.heads])?,
        skip: random(rng, &[heads.heads])?,
        interval_limits: [0.0, f32::INFINITY],
    })
}

fn select(input: &MambaInput, rows: &[u32]) -> Result<MambaInput> {
    let rows = Tensor::new(rows, &Device::Cpu)?;
    let xbc = input.xbc.index_select(&rows, 0)?;
    let interval = input.interval.index_select(&rows, 0)?;
    Ok(MambaInput { xbc, interval, ..input.clone() })
}

/// Returns a sequence of 150 tokens, and one that shares the first 70 of them and has 80 more.
fn forked_scan() -> Scan {
    let before = |row: usize| match row {
        0 => Predecessor::Nothing,
        150 => Predecessor::Row(69),
        _ => Predecessor::Row(row - 1),
    };
    Scan::new((0..230).map(before).collect(), &[])
}

fn zero_states(scan: &Scan, heads: MambaHeads) -> Result<Tensor> {
    Tensor::zeros((scan.states(), heads.state_width()), DType::F32, &Device::Cpu)
}

#[test]
fn a_token_has_the_same_bits_after_a_shared_prefix_in_its_own_sequence_and_in_decoding() -> Result<()> {
    let rng = &mut StdRng::seed_from_u64(1);
    for (size, dtype) in [(12, DType::F32), (80, DType::BF16), (87, DType::F32)] {
        let heads = MambaHeads { heads: 4, size, groups: 2, state_size: 16 };
        let tree = forked_scan();
        let input = random_input(rng, heads, tree.tokens(), dtype)?;
        let path = Vec::from_iter((0..70).chain(150..230));
        let shared = forward(&input, &zero_states(&tree, heads)?, &tree)?;
        let shared = floats(&shared.index_select(&Tensor::new(&path[..], &Device::Cpu)?, 0)?)?;

        let alone = Scan::new(tree.before[..150].to_vec(), &[]);
        assert_eq!(floats(&forward(&select(&input, &path)?, &zero_states(&alone, heads)?, &alone)?)?, shared);

        let step = Scan::steps(&[1]);
        let states = zero_states(&step, heads)?;
        let mut decoded = Vec::new();
        for row in path {
            decoded.extend(floats(&forward(&select(&input, &[row])?, &states, &step)?)?);
        }
        assert_eq!(decoded, shared);
    }
    Ok(())
}

#[test]
fn the_backward_pass_is_correct_over_many_chunks_with_heads_of_a_real_size() -> Result<()> {
    let rng = &mut StdRng::seed_from_u64(1);
    let heads = MambaHeads { heads: 4, size: 80, groups: 2, state_size: 128 };
    let scan = forked_scan();
    let input = random_input(rng, heads, scan.tokens(), DType::F32)?;
    let d = random(rng, &[scan.tokens(), heads.inner_width()])?;
    let frozen = MambaParameterGradients::default();
    let got = backward(&d, &input, &scan, frozen)?;
    let want = Reference::matching(&Cpu).selective_scan_backward(&d, &input, &scan, frozen)?;
    for (got, want) in [(got.xbc, want.xbc), (got.interval, want.interval)] {
        let error = (got - &want)?.abs()?.max_all()?.to_scalar::<f32>()?;
        let largest = want.abs()?.max_all()?.to_scalar::<f32>()?;
        assert!(error < 2e-5 * largest, "an error of {error} in values of up to {largest}");
    }
    Ok(())
}
