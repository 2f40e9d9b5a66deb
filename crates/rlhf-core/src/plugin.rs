//! What every plugin has, whatever its kind: a name, parameters, needs and state.

use std::fmt::Display;
use std::str::FromStr;

/// Any error; `Err("what went wrong".into())` makes one. The host adds the plugin's name.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// The result of a plugin's function.
pub type Result<T> = std::result::Result<T, Error>;

/// The part of a plugin that is the same for all kinds.
pub trait Plugin: Sized + Send {
    /// What `--plugin` calls it.
    const NAME: &'static str;
    /// One line on what it does.
    const ABOUT: &'static str;
    /// Other names that it answers to.
    const ALIASES: &'static [&'static str] = &[];
    /// What users can set.
    const PARAMS: &'static [Param] = &[];
    /// Work that the host must do for it.
    const NEEDS: Needs = Needs::NOTHING;

    /// Makes an instance. Refuse bad parameter values here.
    fn new(params: &Params) -> Result<Self>;

    /// State that outlives a step.
    fn save(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Restores what [`save`](Self::save) gave, on a new instance with the same parameters.
    fn load(&mut self, _state: &[u8]) -> Result<()> {
        Ok(())
    }
}

/// A parameter, which users set as `--plugin NAME:name=value`.
pub struct Param {
    pub(crate) name: &'static str,
    pub(crate) default: &'static str,
    pub(crate) about: &'static str,
}

impl Param {
    /// Declares a parameter. The default is text, as a user would type it.
    pub const fn new(name: &'static str, default: &'static str, about: &'static str) -> Self {
        Self { name, default, about }
    }
}

/// The value of each of [`Plugin::PARAMS`]: the user's, or else the default.
pub struct Params<'a>(pub(crate) Vec<(&'static str, &'a str)>);

impl Params<'_> {
    /// Parses a value. A `bool` may be written in any letter case.
    pub fn get<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T> {
        let (_, text) =
            self.0.iter().find(|(key, _)| *key == name).ok_or_else(|| format!("`{name}` is not in PARAMS"))?;
        let parsed = text.parse().or_else(|_| text.to_lowercase().parse());
        parsed.map_err(|error| format!("`{name}={text}` is not valid: {error}").into())
    }

    /// Parses a number, and refuses one that is not finite or that fails `allowed`, which `rule` puts in words.
    pub fn number(&self, name: &str, rule: &str, allowed: impl Fn(f64) -> bool) -> Result<f64> {
        let value: f64 = self.get(name)?;
        if value.is_finite() && allowed(value) {
            Ok(value)
        } else {
            Err(format!("`{name}` must be {rule}, not {value}").into())
        }
    }
}

/// Work that the host does only for a plugin that asks for it. Combine needs with [`and`](Self::and).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Needs(u32);

impl Needs {
    /// No needs.
    pub const NOTHING: Self = Self(0);
    /// For a reward: a row without a ground truth is refused before training.
    pub const GROUND_TRUTH: Self = Self(0x01);
    /// For an advantage: stored rows are batched as whole groups.
    pub const GROUPS: Self = Self(0x02);
    /// For an advantage: a critic is trained, and gives [`values`](crate::AdvantageBatch::values).
    pub const VALUES: Self = Self(0x04);
    /// For an advantage: [`baselines`](crate::AdvantageBatch::baselines).
    pub const BASELINES: Self = Self(0x08);
    /// For an advantage: [`old_log_probs`](crate::AdvantageBatch::old_log_probs).
    pub const OLD_LOG_PROBS: Self = Self(0x10);
    /// For an advantage: [`sum_pi_squared`](crate::AdvantageBatch::sum_pi_squared).
    pub const SUM_PI_SQUARED: Self = Self(0x20);
    /// For an advantage: [`components`](crate::AdvantageBatch::components).
    pub const COMPONENTS: Self = Self(0x40);
    /// For a policy loss: [`prepare`](crate::PolicyLoss::prepare) is called, at the cost of a forward pass.
    pub const MINI_BATCH: Self = Self(0x80);
    /// For a policy loss, [`ref_log_probs`](crate::LossBatch::ref_log_probs); for a preference loss,
    /// [`reference`](crate::Side::reference).
    pub const REFERENCE: Self = Self(0x100);
    /// For a policy loss: [`entropy`](crate::LossBatch::entropy).
    pub const ENTROPY: Self = Self(0x200);
    /// For a policy loss: [`tokens`](crate::LossBatch::tokens).
    pub const TOKENS: Self = Self(0x400);
    /// For a preference loss: it trains a reward model, and not a policy.
    pub const SCORES: Self = Self(0x800);
    /// For a policy loss: it has no gradient on a sequence whose advantages are all zero, so that need not be computed.
    pub const ONLY_ADVANTAGED: Self = Self(0x1000);

    /// The needs of both.
    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether all of `other` is among these.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// As the ABI spells them.
    pub const fn bits(self) -> u32 {
        self.0
    }

    /// From the ABI's spelling; `None` if that holds a need unknown to this version.
    pub const fn from_bits(bits: u32) -> Option<Self> {
        if bits < Self::ONLY_ADVANTAGED.0 << 1 { Some(Self(bits)) } else { None }
    }
}
