//! What every plugin has, whatever its kind: a name, parameters, needs and state.

use std::fmt::Display;
use std::str::FromStr;

/// The error type of plugins. `Err("what went wrong".into())` makes one, and the host adds the plugin's name.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// The result of a plugin's function.
pub type Result<T> = std::result::Result<T, Error>;

/// The part of a plugin that is the same for all kinds.
pub trait Plugin: Sized + Send {
    /// The name that selects the plugin, as in `--plugin NAME`.
    const NAME: &'static str;
    /// A one-line description, which `rlhf plugin show` prints.
    const ABOUT: &'static str;
    /// Other names that select the plugin.
    const ALIASES: &'static [&'static str] = &[];
    /// The parameters that users can set.
    const PARAMS: &'static [Param] = &[];
    /// The optional inputs and services that the plugin needs from the host.
    const NEEDS: Needs = Needs::NOTHING;

    /// Makes an instance. This is the place to reject invalid parameter values.
    fn new(params: &Params) -> Result<Self>;

    /// Serialises any state that lasts from one step to the next, for a checkpoint.
    fn save(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Restores the state that [`save`](Self::save) returned, on a new instance with the same parameters.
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

/// The value of each parameter in [`Plugin::PARAMS`]: the user's if one was given, and otherwise the default.
pub struct Params<'a>(pub(crate) Vec<(&'static str, &'a str)>);

impl Params<'_> {
    /// Parses the parameter `name`. A `bool` may be written in any letter case.
    pub fn get<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T> {
        let Some((_, text)) = self.0.iter().find(|(key, _)| *key == name) else {
            return Err(format!("`{name}` is not in PARAMS").into());
        };
        let parsed = text.parse().or_else(|_| text.to_lowercase().parse());
        parsed.map_err(|error| format!("`{name}={text}` is not valid: {error}").into())
    }

    /// Parses the parameter `name` as a finite number for which `allowed` is true. `rule` states the condition for the
    /// error message, which reads "`name` must be `rule`".
    pub fn number(&self, name: &str, rule: &str, allowed: impl Fn(f64) -> bool) -> Result<f64> {
        let value: f64 = self.get(name)?;
        if value.is_finite() && allowed(value) {
            Ok(value)
        } else {
            Err(format!("`{name}` must be {rule}, not {value}").into())
        }
    }
}

/// Optional inputs and services, which the host provides only to a plugin that declares them. Combine needs with
/// [`and`](Self::and).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Needs(u32);

impl Needs {
    /// The plugin needs only the standard inputs.
    pub const NOTHING: Self = Self(0);
    /// For a reward: every row must have a ground truth. The host checks this before training.
    pub const GROUND_TRUTH: Self = Self(0x01);
    /// For an advantage estimator: in offline training, the responses to one prompt are kept in the same batch.
    pub const GROUPS: Self = Self(0x02);
    /// For an advantage estimator: the host trains a critic, and provides its
    /// [`values`](crate::AdvantageBatch::values).
    pub const VALUES: Self = Self(0x04);
    /// For an advantage estimator: the host provides [`baselines`](crate::AdvantageBatch::baselines).
    pub const BASELINES: Self = Self(0x08);
    /// For an advantage estimator: the host provides [`old_log_probs`](crate::AdvantageBatch::old_log_probs).
    pub const OLD_LOG_PROBS: Self = Self(0x10);
    /// For an advantage estimator: the host provides [`sum_pi_squared`](crate::AdvantageBatch::sum_pi_squared).
    pub const SUM_PI_SQUARED: Self = Self(0x20);
    /// For an advantage estimator: the host provides [`components`](crate::AdvantageBatch::components).
    pub const COMPONENTS: Self = Self(0x40);
    /// For a policy loss: the host calls [`prepare`](crate::PolicyLoss::prepare), which costs an extra forward pass.
    pub const MINI_BATCH: Self = Self(0x80);
    /// The host provides [`ref_log_probs`](crate::LossBatch::ref_log_probs) to a policy loss, or
    /// [`reference`](crate::Side::reference) to a preference loss.
    pub const REFERENCE: Self = Self(0x100);
    /// For a policy loss: the host provides [`entropy`](crate::LossBatch::entropy).
    pub const ENTROPY: Self = Self(0x200);
    /// For a policy loss: the host provides [`tokens`](crate::LossBatch::tokens).
    pub const TOKENS: Self = Self(0x400);
    /// For a preference loss: the loss trains a reward model instead of a policy.
    pub const SCORES: Self = Self(0x800);
    /// For a policy loss: the plugin promises a zero gradient on any sequence whose advantages are all zero, so the
    /// host may skip such sequences.
    pub const ONLY_ADVANTAGED: Self = Self(0x1000);
    /// For an advantage estimator: the host provides [`turn_ids`](crate::AdvantageBatch::turn_ids) and
    /// [`roles`](crate::AdvantageBatch::roles).
    pub const TURNS: Self = Self(0x2000);
    /// For a curriculum: the host provides [`episodes`](crate::Group::episodes), calls
    /// [`replay`](crate::Curriculum::replay), and turns on importance correction.
    pub const EPISODES: Self = Self(0x4000);

    /// Returns the union of both sets of needs.
    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Returns whether these needs include all of `other`.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Returns the needs as the `RLHF_NEEDS_*` bits of the C ABI.
    pub const fn bits(self) -> u32 {
        self.0
    }

    /// Converts `RLHF_NEEDS_*` bits. Returns `None` if they include a need that this version does not know.
    pub const fn from_bits(bits: u32) -> Option<Self> {
        if bits < Self::EPISODES.0 << 1 { Some(Self(bits)) } else { None }
    }
}
