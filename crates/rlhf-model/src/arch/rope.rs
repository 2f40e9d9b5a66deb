//! Rotary position embeddings: the plain kind, and those that are rescaled for a longer context.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::arch::fields::Fields;
use crate::layers::RopeTable;

/// A set of parameters, and the config that it is part of.
#[derive(Clone, Copy)]
struct Rope<'a> {
    own: Fields<'a>,
    config: Fields<'a>,
}

/// transformers 4 has `rope_theta` beside `rope_scaling`; 5 has both within `rope_parameters`.
fn spellings(config: Fields) -> Result<Vec<Rope>> {
    let given = [config.object("rope_scaling")?, config.object("rope_parameters")?].into_iter().flatten();
    Ok(given.filter(|own| !own.0.is_empty()).map(|own| Rope { own, config }).collect())
}

/// For a family that turns whole heads.
pub(crate) fn read(config: Fields, head_size: usize) -> Result<RopeTable> {
    for source in spellings(config)?.into_iter().map(|rope| rope.own).chain([config]) {
        let is_whole = source.number("partial_rotary_factor")?.is_none_or(|factor| factor == 1.0);
        ensure!(is_whole, "`partial_rotary_factor` is not supported in this family");
    }
    read_partial(config, head_size)
}

pub(crate) fn read_partial(config: Fields, head_size: usize) -> Result<RopeTable> {
    let spellings = spellings(config)?;
    let none = Map::new();
    let table = spellings.first().unwrap_or(&Rope { own: Fields(&none), config }).table(head_size)?;
    ensure!(
        spellings.get(1).map(|newer| newer.table(head_size)).transpose()?.is_none_or(|other| other == table),
        "`rope_scaling` and `rope_parameters` disagree, and transformers would drop all of the second; keep one"
    );
    Ok(table)
}

/// Of the layers with a window, and of those without. Unless each kind has its own parameters, only the second is
/// rescaled, and the first may have another base.
pub(crate) fn read_by_kind(config: Fields, head_size: usize, sliding_base: Option<f64>) -> Result<[RopeTable; 2]> {
    let parameters = config.object("rope_parameters")?;
    let own = |kind: &str| parameters.and_then(|all| all.get(kind)).cloned();
    let shared = parameters.filter(|all| !all.0.values().any(Value::is_object));
    let base = sliding_base.or(shared.map_or(Ok(None), |it| it.number("rope_theta"))?).or(config.number("rope_theta")?);
    let sliding = [
        ("rope_parameters", own("sliding_attention").into()),
        ("rope_scaling", Value::Null),
        ("rope_theta", base.into()),
    ];
    let full = [("rope_parameters", own("full_attention").or(shared.map(|it| it.0.clone().into())).into())];
    Ok([read(Fields(&config.with(sliding)), head_size)?, read(Fields(&config.with(full)), head_size)?])
}

/// The longest sequence, where the config says `stated`.
pub(crate) fn context(config: Fields, stated: usize) -> Result<usize> {
    let Some(&rope) = spellings(config)?.first() else { return Ok(stated) };
    Ok(match rope.kind()? {
        // Users add YaRN to a config and leave the rest as it is.
        "yarn" => stated.max((rope.original_context()? * rope.factor()?).min(f64::from(1 << 26)) as usize),
        // Past this, transformers moves a whole batch to other factors, so a token's value depends on what follows it.
        "longrope" if rope.own.get("short_factor") != rope.own.get("long_factor") => {
            stated.min(rope.original_context()? as usize)
        }
        _ => stated,
    })
}

/// What DeepSeek multiplies its scores by.
pub(crate) fn score_factor(config: Fields) -> Result<f64> {
    let Some(&rope) = spellings(config)?.first() else { return Ok(1.0) };
    match rope.weight("mscale_all_dim")? {
        Some(weight) if rope.kind()? != "default" => Ok(magnitude(rope.factor()?, weight).powi(2)),
        _ => Ok(1.0),
    }
}

/// YaRN's.
fn magnitude(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

impl<'a> Rope<'a> {
    fn kind(self) -> Result<&'a str> {
        let kind = self.own.text("rope_type")?.or(self.own.text("type")?).unwrap_or("default");
        // Phi-3's earlier names for it.
        Ok(if ["su", "yarn"].contains(&kind) && self.own.get("short_factor").is_some() { "longrope" } else { kind })
    }

    fn required(self, key: &str) -> Result<f64> {
        let kind = self.kind()?;
        self.own.number(key)?.with_context(|| format!("{kind} rope scaling needs `{key}`"))
    }

    /// 0 counts as absent.
    fn weight(self, key: &str) -> Result<Option<f64>> {
        Ok(self.own.typed(key, "a number", Value::as_f64)?.filter(|&weight| weight != 0.0))
    }

    fn stated_context(self) -> Result<f64> {
        Ok(self.config.number("max_position_embeddings")?.unwrap_or(2048.0))
    }

    /// For this one alone, transformers prefers what stands outside.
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
        let size = (head_size as f64 * either("partial_rotary_factor")?.unwrap_or(1.0)) as usize;
        ensure!(
            (2..=head_size).contains(&size) && size.is_multiple_of(2),
            "`partial_rotary_factor` must leave an even part of a head, not {size}"
        );
        let plain: Vec<f64> = (0..size / 2).map(|pair| base.powf(-2.0 * pair as f64 / size as f64)).collect();
        // How much of its speed each pair keeps.
        let (speeds, factor) = match self.kind()? {
            "default" => (vec![1.0; plain.len()], 1.0),
            "linear" => (vec![self.required("factor")?.recip(); plain.len()], 1.0),
            "llama3" => (self.llama3(&plain)?, 1.0),
            "yarn" => self.yarn(base, size)?,
            "longrope" => self.longrope(plain.len())?,
            other => bail!(
                "the rope type `{other}` (in `rope_scaling` or `rope_parameters`) is not supported; default, linear, \
                 llama3, yarn and longrope are"
            ),
        };
        let frequencies = plain.iter().zip(speeds).map(|(frequency, speed)| (frequency * speed) as f32).collect();
        Ok(RopeTable { frequencies, factor: factor as f32 })
    }

    /// Waves that turn often within the original context are kept, slow ones slowed, and the rest blended.
    fn llama3(self, plain: &[f64]) -> Result<Vec<f64>> {
        let factor = self.required("factor")?;
        let low = self.required("low_freq_factor")?;
        let high = self.required("high_freq_factor")?;
        ensure!(high > low, "llama3 rope scaling needs a `high_freq_factor` above its `low_freq_factor`");
        let context = self.original_context()?;
        let kept = plain.iter().map(|frequency| ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0));
        Ok(kept.map(|kept| kept + (1.0 - kept) / factor).collect())
    }

    /// The same, blended along the pairs.
    fn yarn(self, base: f64, size: usize) -> Result<(Vec<f64>, f64)> {
        let factor = self.factor()?;
        let context = self.original_context()?;
        let pair_that_turns = |times: f64| size as f64 * (context / (times * TAU)).ln() / (2.0 * base.ln());
        let mut low = pair_that_turns(self.weight("beta_fast")?.unwrap_or(32.0));
        let mut high = pair_that_turns(self.weight("beta_slow")?.unwrap_or(1.0));
        if self.own.flag("truncate")?.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        let low = low.max(0.0);
        let high = high.min(size as f64 - 1.0);
        let slowed = (0..size / 2)
            .map(|pair| ((pair as f64 - low) / if low == high { 1e-3 } else { high - low }).clamp(0.0, 1.0));
        let length = match self.weight("mscale")?.zip(self.weight("mscale_all_dim")?) {
            Some((own, all)) => magnitude(factor, own) / magnitude(factor, all),
            None => magnitude(factor, 1.0),
        };
        Ok((
            slowed.map(|slowed| 1.0 - slowed + slowed / factor).collect(),
            self.own.number("attention_factor")?.unwrap_or(length),
        ))
    }

    /// By the short factors; see [`context`].
    fn longrope(self, pairs: usize) -> Result<(Vec<f64>, f64)> {
        let positive = |factor: &Value| factor.as_f64().filter(|&factor| factor > 0.0).map(f64::recip);
        let speeds = self.own.typed("short_factor", "a list of factors", |it| {
            it.as_array()?.iter().map(positive).collect::<Option<Vec<_>>>()
        })?;
        let speeds = speeds.filter(|speeds| speeds.len() == pairs);
        let speeds =
            speeds.with_context(|| format!("longrope needs a `short_factor` for each of a head's {pairs} pairs"))?;
        let length = (1.0 + self.factor()?.max(1.0).ln() / self.original_context()?.ln()).sqrt();
        Ok((speeds, self.own.number("attention_factor")?.unwrap_or(length)))
    }
}
