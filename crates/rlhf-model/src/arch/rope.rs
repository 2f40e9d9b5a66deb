//! Rotary position embeddings (RoPE), and their scalings for longer contexts.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use rlhf_kernels::PositionTemperature;
use serde_json::{Map, Value};

use crate::arch::fields::Fields;
use crate::layers::RopeTable;

/// One set of RoPE parameters, and the config that contains it.
#[derive(Clone, Copy)]
struct RopeParams<'a> {
    own: Fields<'a>,
    config: Fields<'a>,
}

/// The sets of RoPE parameters that a config has. transformers 4 writes `rope_scaling` next to `rope_theta`, and
/// transformers 5 writes both into `rope_parameters`.
fn parameter_sets(config: Fields) -> Result<Vec<RopeParams>> {
    let given = [config.object("rope_scaling")?, config.object("rope_parameters")?].into_iter().flatten();
    Ok(given.filter(|own| !own.0.is_empty()).map(|own| RopeParams { own, config }).collect())
}

/// The RoPE table of a family that rotates the whole of each head.
pub(crate) fn read(config: Fields, head_size: usize) -> Result<RopeTable> {
    for source in parameter_sets(config)?.into_iter().map(|rope| rope.own).chain([config]) {
        let is_whole = source.number("partial_rotary_factor")?.is_none_or(|factor| factor == 1.0);
        ensure!(is_whole, "`partial_rotary_factor` is not supported in this family");
    }
    read_partial(config, head_size)
}

/// The RoPE table of a family that supports `partial_rotary_factor`.
pub(crate) fn read_partial(config: Fields, head_size: usize) -> Result<RopeTable> {
    let sets = parameter_sets(config)?;
    let empty = Map::new();
    let table = sets.first().unwrap_or(&RopeParams { own: Fields(&empty), config }).table(head_size)?;
    if let Some(second) = sets.get(1) {
        ensure!(
            second.table(head_size)? == table,
            "`rope_scaling` and `rope_parameters` disagree, and transformers would drop all of the second; keep one"
        );
    }
    Ok(table)
}

/// The RoPE tables of a family that mixes sliding-window layers with full attention.
pub(crate) struct LayerRopes {
    sliding: RopeTable,
    full: RopeTable,
}

impl LayerRopes {
    pub fn for_layer(&self, window: Option<usize>) -> &RopeTable {
        if window.is_some() { &self.sliding } else { &self.full }
    }
}

/// Unless each type of layer has its own parameters, scaling applies only to the layers with full attention, and the
/// sliding-window layers may use another base.
pub(crate) fn read_sliding_and_full(config: Fields, head_size: usize, sliding_base: Option<f64>) -> Result<LayerRopes> {
    let parameters = config.object("rope_parameters")?;
    let for_type = |layer_type: &str| parameters.and_then(|all| all.get(layer_type)).cloned();
    let shared = parameters.filter(|all| !all.0.values().any(Value::is_object));
    let shared_base = match shared {
        Some(shared) => shared.number("rope_theta")?,
        None => None,
    };
    let sliding_base = sliding_base.or(shared_base).or(config.number("rope_theta")?);
    let sliding_config = config.with([
        ("rope_parameters", for_type("sliding_attention").into()),
        ("rope_scaling", Value::Null),
        ("rope_theta", sliding_base.into()),
    ]);
    let full_parameters = for_type("full_attention").or(shared.map(|shared| shared.0.clone().into()));
    let full_config = config.with([("rope_parameters", full_parameters.into())]);
    Ok(LayerRopes { sliding: read(Fields(&sliding_config), head_size)?, full: read(Fields(&full_config), head_size)? })
}

/// The maximum sequence length of a model whose `max_position_embeddings` is `stated`.
pub(crate) fn max_context(config: Fields, stated: usize) -> Result<usize> {
    let Some(&rope) = parameter_sets(config)?.first() else { return Ok(stated) };
    Ok(match rope.kind()? {
        // Users enable YaRN without updating `max_position_embeddings`.
        "yarn" => stated.max((rope.original_context()? * rope.factor()?).min(f64::from(1 << 26)) as usize),
        // Beyond the original context, transformers switches the whole batch to the long factors. A token's activations
        // would then depend on the tokens that follow it.
        "longrope" if rope.own.get("short_factor") != rope.own.get("long_factor") => {
            stated.min(rope.original_context()? as usize)
        }
        _ => stated,
    })
}

/// A table that rotates nothing, and scales each query by Llama 4's temperature. It is `None` if that is off.
pub(crate) fn query_temperature(config: Fields, head_size: usize) -> Result<Option<RopeTable>> {
    let missing = "its RoPE parameters have no `llama_4_scaling_beta`";
    let rope = *parameter_sets(config)?.first().context(missing)?;
    let beta = rope.own.typed("llama_4_scaling_beta", "a number", Value::as_f64)?.context(missing)? as f32;
    let temperature = PositionTemperature { beta, period: rope.own.required_size("original_max_position_embeddings")? };
    Ok((beta != 0.0).then(|| RopeTable { temperature, ..RopeTable::new(vec![0.0; head_size / 2], head_size) }))
}

/// The factor by which DeepSeek multiplies its attention scores under RoPE scaling.
pub(crate) fn attention_scale_factor(config: Fields) -> Result<f64> {
    let Some(&rope) = parameter_sets(config)?.first() else { return Ok(1.0) };
    match rope.nonzero("mscale_all_dim")? {
        Some(weight) if rope.kind()? != "default" => Ok(yarn_mscale(rope.factor()?, weight).powi(2)),
        _ => Ok(1.0),
    }
}

/// YaRN's correction of the attention's temperature.
fn yarn_mscale(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

impl<'a> RopeParams<'a> {
    fn kind(self) -> Result<&'a str> {
        let kind = self.own.text("rope_type")?.or(self.own.text("type")?).unwrap_or("default");
        // Older Phi-3 configs call LongRoPE `su` or `yarn`.
        Ok(if ["su", "yarn"].contains(&kind) && self.own.get("short_factor").is_some() { "longrope" } else { kind })
    }

    fn required(self, key: &str) -> Result<f64> {
        let kind = self.kind()?;
        self.own.number(key)?.with_context(|| format!("{kind} rope scaling needs `{key}`"))
    }

    /// A number for which 0 means that it is absent.
    fn nonzero(self, key: &str) -> Result<Option<f64>> {
        Ok(self.own.typed(key, "a number", Value::as_f64)?.filter(|&weight| weight != 0.0))
    }

    fn stated_context(self) -> Result<f64> {
        Ok(self.config.number("max_position_embeddings")?.unwrap_or(2048.0))
    }

    /// The context length before scaling. For this field alone, transformers prefers the top level of the config.
    fn original_context(self) -> Result<f64> {
        let key = "original_max_position_embeddings";
        self.config.number(key)?.or(self.own.number(key)?).map_or_else(|| self.stated_context(), Ok)
    }

    fn factor(self) -> Result<f64> {
        Ok(self.own.number("factor")?.unwrap_or(self.stated_context()? / self.original_context()?))
    }

    fn table(self, head_size: usize) -> Result<RopeTable> {
        if let Some((kind, _)) = self.own.0.iter().find(|(_, value)| value.is_object()) {
            bail!(
                "`rope_parameters` for each kind of layer, such as `{kind}`, are not supported; give one set for all"
            );
        }
        let either = |key: &str| anyhow::Ok(self.own.number(key)?.or(self.config.number(key)?));
        let base = either("rope_theta")?.unwrap_or(1e4);
        if self.kind()? == "proportional" {
            return self.proportional(base, either("partial_rotary_factor")?.unwrap_or(1.0), head_size);
        }
        let size = (head_size as f64 * either("partial_rotary_factor")?.unwrap_or(1.0)) as usize;
        ensure!(
            (2..=head_size).contains(&size) && size.is_multiple_of(2),
            "`partial_rotary_factor` must leave an even part of a head, not {size}"
        );
        let base_frequencies: Vec<f64> =
            (0..size / 2).map(|pair| base.powf(-2.0 * pair as f64 / size as f64)).collect();
        // Scaling multiplies each frequency by a number of its own, and the rotated vectors by `factor`.
        let (scales, factor) = match self.kind()? {
            "default" => (vec![1.0; base_frequencies.len()], 1.0),
            "linear" => (vec![self.required("factor")?.recip(); base_frequencies.len()], 1.0),
            "llama3" => (self.llama3(&base_frequencies)?, 1.0),
            "yarn" => self.yarn(base, size)?,
            "longrope" => self.longrope(base_frequencies.len())?,
            other => bail!(
                "the rope type `{other}` (in `rope_scaling` or `rope_parameters`) is not supported; default, linear, \
                 llama3, yarn, longrope and proportional are"
            ),
        };
        let frequencies =
            base_frequencies.iter().zip(scales).map(|(frequency, scale)| (frequency * scale) as f32).collect();
        Ok(RopeTable { factor: factor as f32, ..RopeTable::new(frequencies, head_size) })
    }

    /// Pairs the elements of the whole head, and rotates only the fastest `proportion` of those pairs.
    fn proportional(self, base: f64, proportion: f64, head_size: usize) -> Result<RopeTable> {
        ensure!(proportion <= 1.0, "`partial_rotary_factor` is more than 1");
        let factor = self.own.number("factor")?.unwrap_or(1.0);
        let rotated = (proportion * head_size as f64 / 2.0) as usize;
        let frequency = |pair: usize| (base.powf(-2.0 * pair as f64 / head_size as f64) / factor) as f32;
        let mut frequencies = Vec::from_iter((0..rotated).map(frequency));
        frequencies.resize(head_size / 2, 0.0);
        Ok(RopeTable::new(frequencies, head_size))
    }

    /// Keeps the frequencies that complete many rotations within the original context, divides the low ones by the
    /// factor, and blends those between.
    fn llama3(self, base_frequencies: &[f64]) -> Result<Vec<f64>> {
        let factor = self.required("factor")?;
        let low = self.required("low_freq_factor")?;
        let high = self.required("high_freq_factor")?;
        ensure!(high > low, "llama3 rope scaling needs a `high_freq_factor` above its `low_freq_factor`");
        let context = self.original_context()?;
        let kept =
            base_frequencies.iter().map(|frequency| ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0));
        Ok(kept.map(|kept| kept + (1.0 - kept) / factor).collect())
    }

    /// Like [`Self::llama3`], but the blend is linear in the pair's index. Also returns the attention factor.
    fn yarn(self, base: f64, size: usize) -> Result<(Vec<f64>, f64)> {
        let factor = self.factor()?;
        let context = self.original_context()?;
        let pair_with_rotations = |rotations: f64| size as f64 * (context / (rotations * TAU)).ln() / (2.0 * base.ln());
        let mut low = pair_with_rotations(self.nonzero("beta_fast")?.unwrap_or(32.0));
        let mut high = pair_with_rotations(self.nonzero("beta_slow")?.unwrap_or(1.0));
        if self.own.flag("truncate")?.unwrap_or(true) {
            low = low.floor();
            high = high.ceil();
        }
        let low = low.max(0.0);
        let high = high.min(size as f64 - 1.0);
        let ramp_width = if low == high { 1e-3 } else { high - low };
        let ramp = (0..size / 2).map(|pair| ((pair as f64 - low) / ramp_width).clamp(0.0, 1.0));
        let scales = ramp.map(|ramp| 1.0 - ramp + ramp / factor).collect();
        let attention_factor = match self.nonzero("mscale")?.zip(self.nonzero("mscale_all_dim")?) {
            Some((own, all)) => yarn_mscale(factor, own) / yarn_mscale(factor, all),
            None => yarn_mscale(factor, 1.0),
        };
        Ok((scales, self.own.number("attention_factor")?.unwrap_or(attention_factor)))
    }

    /// Uses only the short factors, for the reason given in [`max_context`]. Also returns the attention factor.
    fn longrope(self, pairs: usize) -> Result<(Vec<f64>, f64)> {
        let positive = |factor: &Value| factor.as_f64().filter(|&factor| factor > 0.0).map(f64::recip);
        let scales = self.own.typed("short_factor", "a list of factors", |list| {
            list.as_array()?.iter().map(positive).collect::<Option<Vec<_>>>()
        })?;
        let scales = scales.filter(|scales| scales.len() == pairs);
        let scales =
            scales.with_context(|| format!("longrope needs a `short_factor` for each of a head's {pairs} pairs"))?;
        let attention_factor = (1.0 + self.factor()?.max(1.0).ln() / self.original_context()?.ln()).sqrt();
        Ok((scales, self.own.number("attention_factor")?.unwrap_or(attention_factor)))
    }
}
