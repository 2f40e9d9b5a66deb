//! The preference losses, compared with TRL's.

use rlhf_core::Pair;

use crate::common::plugin;
use crate::{Tolerance, cases, doubles};

#[test]
fn preference_losses_and_their_gradients() {
    for case in cases("objectives/preference_loss.json", |_| true) {
        let name = case.params["loss_type"].as_str().unwrap();
        let declared = plugin(name).descriptor().clone();
        let params = case.params.as_object().unwrap().iter().filter(|(key, _)| declared.has_param(key));
        let params: Vec<String> = params.map(|(key, value)| format!("{key}={value}")).collect();
        let input_kind = if name == "bradley_terry" { "scores" } else { "log_probs" };
        let pair = |index: usize| {
            let mut pair = Pair::default();
            for (side, which) in [(&mut pair.chosen, "chosen"), (&mut pair.rejected, "rejected")] {
                let tokens = doubles(&case.inputs[format!("{which}_{input_kind}")][index]);
                side.score = tokens.iter().sum();
                side.length = tokens.len();
                side.reference = doubles(&case.inputs[format!("ref_{which}_{input_kind}")][index]).iter().sum();
            }
            pair.margin = case.inputs["margin"][index].as_f64().unwrap_or(0.0);
            pair
        };
        let count = case.inputs[format!("chosen_{input_kind}")].as_array().unwrap().len();
        let pairs: Vec<Pair> = (0..count).map(pair).collect();
        let got = plugin(&format!("{name}:{}", params.join(","))).compare(&pairs).unwrap();

        let tolerance = Tolerance { absolute: 1e-5, relative: 1e-4 };
        let count = count as f32;
        tolerance.check(&case.name, [got.iter().map(|pair| pair.loss).sum::<f32>() / count], &case.expected["loss"]);
        for (side, which) in ["chosen", "rejected"].into_iter().enumerate() {
            let lengths = pairs.iter().map(|pair| [pair.chosen, pair.rejected][side].length);
            let gradients =
                got.iter().zip(lengths).flat_map(|(got, length)| vec![got.derivatives[side] / count; length]);
            tolerance.check(&case.name, gradients, &case.expected[format!("grad_{which}_{input_kind}")]);
        }
    }
}
