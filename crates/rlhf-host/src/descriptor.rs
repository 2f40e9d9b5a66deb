//! A plugin's description, read from its C table and checked once.

use std::ffi::{CStr, c_char};
use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rlhf_core::Needs;
use rlhf_core::abi::{self, Growing};

use crate::Kind;
use crate::python::Class;

#[derive(Clone)]
pub struct Descriptor {
    pub kind: Kind,
    pub name: String,
    pub version: String,
    pub about: String,
    pub aliases: Vec<String>,
    pub data_sources: Vec<String>,
    pub params: Vec<Param>,
    /// Whether its derivative is, by design, not that of its value.
    pub surrogate: bool,
    pub origin: Origin,
    /// For one in Python, it has only the needs.
    pub(crate) table: abi::Plugin,
    pub(crate) class: Option<Class>,
}

// SAFETY: `rlhf.h` requires all that the table points to be immutable and to live for good.
unsafe impl Send for Descriptor {}
// SAFETY: as for `Send`.
unsafe impl Sync for Descriptor {}

#[derive(Clone, Debug)]
pub struct Param {
    pub name: String,
    pub default: String,
    pub about: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    BuiltIn,
    File { path: PathBuf, sha256: String },
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::BuiltIn => f.write_str("built in"),
            Self::File { path, .. } => path.display().fmt(f),
        }
    }
}

impl Descriptor {
    /// Reads one plugin of a library; `None` if its kind is newer than this host.
    ///
    /// # Safety
    /// `raw` points to an `rlhf_plugin` that keeps the rules of `rlhf.h`.
    pub(crate) unsafe fn read(raw: *const abi::Plugin, origin: &Origin) -> Result<Option<Self>> {
        // SAFETY: the caller's promise, here and for the strings and parameters that the table points to.
        unsafe {
            let table = abi::Plugin::read_from(raw);
            let Some(kind) = Kind::ALL.into_iter().find(|&kind| kind as u32 == table.kind) else {
                ensure!(table.kind != 0, "a plugin's `size` or `kind` is not set");
                return Ok(None);
            };
            let list = |raw| text(raw).split(',').map(str::trim).filter(|s| !s.is_empty()).map(Into::into).collect();
            let name = text(table.name);
            ensure!(!name.is_empty(), "a {kind} plugin has no `name`");
            ensure!(table.param_count == 0 || !table.params.is_null(), "`{name}` has `param_count` but no `params`");
            let params = (0..table.param_count).map(|index| *table.params.add(index)).map(|param| Param {
                name: text(param.name),
                default: text(param.default_value),
                about: text(param.about),
            });
            Ok(Some(Self {
                kind,
                name,
                version: text(table.version),
                about: text(table.about),
                aliases: list(table.aliases),
                data_sources: list(table.data_sources),
                params: params.collect(),
                surrogate: table.flags & abi::FLAG_SURROGATE != 0,
                origin: origin.clone(),
                table,
                class: None,
            }))
        }
    }

    pub fn answers_to(&self, name: &str) -> bool {
        self.name == name || self.aliases.iter().any(|alias| alias == name)
    }

    pub fn needs(&self, needs: Needs) -> bool {
        self.table.needs & needs.bits() == needs.bits()
    }

    pub fn has_param(&self, name: &str) -> bool {
        self.params.iter().any(|param| param.name == name)
    }

    /// Refuses a plugin that this host cannot serve, or whose table lacks a function of its kind.
    pub(crate) fn check_usable(&self) -> Result<()> {
        let table = &self.table;
        Needs::from_bits(table.needs).context("it needs something that this rlhf cannot give; upgrade rlhf")?;
        let (function, present) = match self.kind {
            Kind::Reward => ("score", table.score.is_some()),
            Kind::Shaper => ("shape", table.shape.is_some()),
            Kind::Advantage => ("estimate", table.estimate.is_some()),
            Kind::Kl => ("divergence", table.divergence.is_some()),
            Kind::KlControl => ("coefficient", table.coefficient.is_some()),
            Kind::PolicyLoss if self.needs(Needs::MINI_BATCH) && table.prepare.is_none() => ("prepare", false),
            Kind::PolicyLoss => ("loss", table.loss.is_some()),
            Kind::PreferenceLoss => ("compare", table.compare.is_some()),
            Kind::Parallel => ("plan` or `balance", table.plan.is_some() || table.balance.is_some()),
        };
        ensure!(
            present || self.class.is_some(),
            "it does not set `{function}`, which a {} plugin must; see rlhf.h",
            self.kind
        );
        ensure!(table.save.is_some() == table.load.is_some(), "it sets only one of `save` and `load`");
        Ok(())
    }
}

/// # Safety
/// `raw` is null or a C string.
pub(crate) unsafe fn text(raw: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if raw.is_null() { String::new() } else { unsafe { CStr::from_ptr(raw) }.to_string_lossy().into_owned() }
}
