//! Tests the distillation kernel and its reference against the definitions in float64, and against their finite
//! differences.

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
        [0.9, 2.3].map(|rate| Vec::from_iter((0..2 * width).map(|index| 3.0 * (index as f64 * rate).sin())));
    let tensor = |values: &[f64]| {
        Tensor::from_vec(values.iter().map(|&x| x as f32).collect(), (2, width), &Device::Cpu).unwrap()
    };
    for kind in [Divergence::ReverseKl, Divergence::ForwardKl, Divergence::JensenShannon] {
        let shifted = |index: usize, shift: f64| {
            let mut student = student.clone();
            let row = index / width * width..(index / width + 1) * width;
            student[index] += shift;
            by_definition(kind, &student[row.clone()], &teacher[row])
        };
        for kernels in [&Cpu as &dyn Kernels, &Reference::matching(&Cpu)] {
            let (values, gradients) =
                kernels.divergence(tensor(&student), &tensor(&teacher), &weights, kind, TEMPERATURE as f32).unwrap();
            for (index, gradient) in gradients.flatten_all().unwrap().to_vec1::<f32>().unwrap().into_iter().enumerate()
            {
                let want = f64::from(weights[index / width]) * (shifted(index, 1e-5) - shifted(index, -1e-5)) / 2e-5;
                assert!((f64::from(gradient) - want).abs() < 1e-5, "{kind:?} index {index}: {gradient} and {want}");
                assert!((f64::from(values[index / width]) - shifted(index, 0.0)).abs() < 1e-5, "{kind:?}");
            }
        }
    }
}
