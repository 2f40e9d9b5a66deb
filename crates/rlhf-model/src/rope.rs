//! Rotary position embeddings: the plain kind, and Llama 3's rescaled one.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};

use crate::config::Fields;

/// Radians for each position, for each of a head's pairs.
pub(crate) fn frequencies(config: Fields, head_size: usize) -> Result<Vec<f32>> {
    // transformers 4 has `rope_theta` beside `rope_scaling`; 5 has both within `rope_parameters`.
    let sources: Vec<Fields> = [config.object("rope_scaling")?, config.object("rope_parameters")?, Some(config)]
        .into_iter()
        .flatten()
        .collect();
    let number = |key: &str| sources.iter().find_map(|source| source.number(key).transpose()).transpose();
    ensure!(
        number("partial_rotary_factor")?.is_none_or(|factor| factor == 1.0),
        "`partial_rotary_factor` is not supported"
    );

    let theta = number("rope_theta")?.unwrap_or(10_000.0);
    let plain = (0..head_size / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_size as f64));
    match sources[0].text("rope_type")?.or(sources[0].text("type")?).unwrap_or("default") {
        "default" => Ok(plain.map(|frequency| frequency as f32).collect()),
        "llama3" => {
            let required = |key: &str| number(key)?.with_context(|| format!("llama3 rope scaling needs `{key}`"));
            let (factor, context) = (required("factor")?, required("original_max_position_embeddings")?);
            let (low, high) = (required("low_freq_factor")?, required("high_freq_factor")?);
            // Waves that turn often within the original context are kept, slow ones slowed, and the rest blended.
            let rescale = |frequency: f64| {
                let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                (frequency * (kept + (1.0 - kept) / factor)) as f32
            };
            Ok(plain.map(rescale).collect())
        }
        other => bail!(
            "the rope type `{other}` (in `rope_scaling` or `rope_parameters`) is not supported; default and llama3 are"
        ),
    }
}
