//! Distillation's kernel and its reference, against the definitions in float64 and their finite differences.

use candle_core::{Device, Tensor};

use crate::{Cpu, Divergence, Kernels, Reference};

const TEMPERATURE: f64 = 0.7;

fn by_definition(kind: Divergence, student: &[f64], teacher: &[f64]) -> f64 {
    let [p, q] = [student, teacher].map(|logits| {
        let weights = logits.iter().map(|logit| (logit / TEMPERATURE).exp());
        weights.clone().map(|weight| weight / weights.clone().sum::<f64>()).collect::<Vec<_>>()
    });
    let kl = |p: &[f64], q: &[f64]| p.iter().zip(q).map(|(p, q)| p * (p / q).ln()).sum::<f64>();
    let mixture: Vec<f64> = p.iter().zip(&q).map(|(p, q)| (p + q) / 2.0).collect();
    match kind {
        Divergence::ReverseKl => kl(&p, &q),
        Divergence::ForwardKl => kl(&q, &p),
        Divergence::JensenShannon => (kl(&p, &mixture) + kl(&q, &mixture)) / 2.0,
    }
}

#[test]
fn divergences_and_their_gradients_are_as_defined() {
    let width = 71;
    let weights = [0.5, -2.0];
    let [student, teacher] =
        [0.9, 2.3].map(|rate| Vec::from_iter((0..2 * width).map(|at| 3.0 * (at as f64 * rate).sin())));
    let tensor = |values: &[f64]| {
        Tensor::from_vec(values.iter().map(|&x| x as f32).collect(), (2, width), &Device::Cpu).unwrap()
    };
    for kind in [Divergence::ReverseKl, Divergence::ForwardKl, Divergence::JensenShannon] {
        let shifted = |at: usize, shift: f64| {
            let mut student = student.clone();
            let row = at / width * width..(at / width + 1) * width;
            student[at] += shift;
            by_definition(kind, &student[row.clone()], &teacher[row])
        };
        for kernels in [&Cpu as &dyn Kernels, &Reference::beside(&Cpu)] {
            let (values, slopes) =
                kernels.divergence(tensor(&student), &tensor(&teacher), &weights, kind, TEMPERATURE as f32).unwrap();
            for (at, slope) in slopes.flatten_all().unwrap().to_vec1::<f32>().unwrap().into_iter().enumerate() {
                let want = f64::from(weights[at / width]) * (shifted(at, 1e-5) - shifted(at, -1e-5)) / 2e-5;
                assert!((f64::from(slope) - want).abs() < 1e-5, "{kind:?} at {at}: {slope} and {want}");
                assert!((f64::from(values[at / width]) - shifted(at, 0.0)).abs() < 1e-5, "{kind:?}");
            }
        }
    }
}
