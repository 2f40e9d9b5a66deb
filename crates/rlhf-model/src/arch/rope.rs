//! Rotary position embeddings: the plain kind, and Llama 3's rescaled one.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Map;

use crate::arch::fields::Fields;

/// Radians for each position, for each of a head's pairs.
pub(crate) fn frequencies(config: Fields, head_size: usize, context: usize) -> Result<Vec<f32>> {
    // transformers 4 has `rope_theta` beside `rope_scaling`; 5 has both within `rope_parameters`.
    let given = |key: &str| anyhow::Ok(config.object(key)?.filter(|rope| !rope.0.is_empty()));
    let (older, newer, none) = (given("rope_scaling")?, given("rope_parameters")?, Map::new());
    let of = |rope| of(rope, config, head_size, context);
    let frequencies = of(older.or(newer).unwrap_or(Fields(&none)))?;
    ensure!(
        newer.map(of).transpose()?.is_none_or(|others| others == frequencies),
        "`rope_scaling` and `rope_parameters` disagree, and transformers would drop all of the second; keep one"
    );
    Ok(frequencies)
}

fn of(rope: Fields, config: Fields, head_size: usize, context: usize) -> Result<Vec<f32>> {
    if let Some((kind, _)) = rope.0.iter().find(|(_, value)| value.is_object()) {
        bail!("`rope_parameters` for each kind of layer, such as `{kind}`, are not supported; give one set for all");
    }
    for source in [rope, config] {
        let is_whole = source.number("partial_rotary_factor")?.is_none_or(|factor| factor == 1.0);
        ensure!(is_whole, "`partial_rotary_factor` is not supported");
    }
    let theta = rope.number("rope_theta")?.or(config.number("rope_theta")?).unwrap_or(10_000.0);
    let plain = (0..head_size / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_size as f64));
    match rope.text("rope_type")?.or(rope.text("type")?).unwrap_or("default") {
        "default" => Ok(plain.map(|frequency| frequency as f32).collect()),
        "llama3" => {
            let required = |key: &str| rope.number(key)?.with_context(|| format!("llama3 rope scaling needs `{key}`"));
            let (factor, low, high) =
                (required("factor")?, required("low_freq_factor")?, required("high_freq_factor")?);
            ensure!(high > low, "llama3 rope scaling needs a `high_freq_factor` above its `low_freq_factor`");
            // For this one alone, transformers prefers what stands outside.
            let original = "original_max_position_embeddings";
            let context = config.number(original)?.or(rope.number(original)?).unwrap_or(context as f64);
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
