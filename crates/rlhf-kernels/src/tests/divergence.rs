//! Distillation's kernel: the CPU's against the reference, and the gradient against finite differences.

use candle_core::{Device, Tensor};

use crate::{Cpu, Divergence, Kernels, Reference};

#[test]
fn divergences_match_the_reference_and_their_own_slopes() {
    const STEP: f32 = 0.05;
    let (width, weights, temperature) = (71, [0.5, -2.0], 0.7);
    let wave = |rate: f32| (0..2 * width).map(|at| 3.0 * (at as f32 * rate).sin()).collect::<Vec<_>>();
    let tensor = |values: &[f32]| Tensor::from_slice(values, (2, width), &Device::Cpu).unwrap();
    for kind in [Divergence::ReverseKl, Divergence::ForwardKl, Divergence::JensenShannon] {
        let run = |kernels: &dyn Kernels, logits: &[f32]| {
            let (values, slopes) =
                kernels.divergence(tensor(logits), &tensor(&wave(2.3)), &weights, kind, temperature).unwrap();
            (values, slopes.flatten_all().unwrap().to_vec1::<f32>().unwrap())
        };
        let ((values, slopes), want) = (run(&Cpu, &wave(0.9)), run(&Reference::beside(&Cpu), &wave(0.9)));
        for (got, want) in values.iter().chain(&slopes).zip(want.0.iter().chain(&want.1)) {
            assert!((got - want).abs() < 1e-5, "{kind:?}: {got} and {want}");
        }
        for (at, slope) in slopes.into_iter().enumerate() {
            let [below, above] = [-STEP, STEP].map(|shift| {
                let mut logits = wave(0.9);
                logits[at] += shift;
                weights[at / width] * run(&Cpu, &logits).0[at / width]
            });
            let want = (above - below) / (2.0 * STEP);
            assert!((slope - want).abs() < 5e-5 + 0.01 * want.abs(), "{kind:?} at {at}: {slope} and {want}");
        }
    }
}
