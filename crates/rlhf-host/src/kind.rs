//! The kinds of plugin.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, anyhow};
use rlhf_core::abi;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u32)]
pub enum Kind {
    Reward = abi::KIND_REWARD,
    Shaper = abi::KIND_SHAPER,
    Advantage = abi::KIND_ADVANTAGE,
    Kl = abi::KIND_KL,
    KlControl = abi::KIND_KL_CONTROL,
    PolicyLoss = abi::KIND_POLICY_LOSS,
    Parallel = abi::KIND_PARALLEL,
    PreferenceLoss = abi::KIND_PREFERENCE_LOSS,
    Curriculum = abi::KIND_CURRICULUM,
}

impl Kind {
    pub const ALL: [Self; 9] = [
        Self::Reward,
        Self::Shaper,
        Self::Advantage,
        Self::Kl,
        Self::KlControl,
        Self::PolicyLoss,
        Self::Parallel,
        Self::PreferenceLoss,
        Self::Curriculum,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Reward => "reward",
            Self::Shaper => "shaper",
            Self::Advantage => "advantage",
            Self::Kl => "kl",
            Self::KlControl => "kl-control",
            Self::PolicyLoss => "policy-loss",
            Self::Parallel => "parallel",
            Self::PreferenceLoss => "preference-loss",
            Self::Curriculum => "curriculum",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Kind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|kind| kind.name() == text.replace('_', "-")).ok_or_else(|| {
            anyhow!("`{text}` is not a kind of plugin; the kinds are {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}
