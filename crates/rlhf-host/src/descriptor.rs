//! A plugin's metadata and function table, which are read once from its `rlhf_plugin` struct.

use std::ffi::{CStr, c_char};
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use rlhf_core::Needs;
use rlhf_core::abi::{self, Growing};
use rlhf_process::python::Interpreter;

use crate::Kind;

/// Everything that is known about a plugin before an instance of it is created.
#[derive(Clone)]
pub struct Descriptor {
    pub kind: Kind,
    pub name: String,
    pub version: String,
    pub about: String,
    pub aliases: Vec<String>,
    pub data_sources: Vec<String>,
    pub params: Vec<Param>,
    /// Whether the plugin's derivative is deliberately not that of its value.
    pub surrogate: bool,
    pub origin: PluginOrigin,
    /// The plugin's C struct. For a Python plugin, only `needs` is set.
    pub(crate) table: abi::Plugin,
    /// This is set only for a Python plugin.
    pub(crate) class: Option<PythonClass>,
}

// SAFETY: `rlhf.h` requires everything that the table points to to be immutable and never freed.
unsafe impl Send for Descriptor {}
// SAFETY: the data is immutable, so threads can share it.
unsafe impl Sync for Descriptor {}

/// A plugin class in a Python file.
#[derive(Clone)]
pub(crate) struct PythonClass {
    /// The process that imported the file. All the file's plugins share it.
    pub process: Arc<Mutex<Interpreter>>,
    /// The class's position among the file's plugins.
    pub index: usize,
}

#[derive(Clone, Debug)]
pub struct Param {
    pub name: String,
    pub default: String,
    pub about: String,
}

/// Where a plugin was loaded from.
#[derive(Clone, Debug, PartialEq)]
pub enum PluginOrigin {
    BuiltIn,
    File { path: PathBuf, sha256: String },
}

impl fmt::Display for PluginOrigin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::BuiltIn => f.write_str("built in"),
            Self::File { path, .. } => path.display().fmt(f),
        }
    }
}

impl Descriptor {
    /// Reads one plugin of a library. Returns `None` if its kind was added after this version of rlhf.
    ///
    /// # Safety
    /// `raw` must point to an `rlhf_plugin` that follows the rules of `rlhf.h`.
    pub(crate) unsafe fn read(raw: *const abi::Plugin, origin: &PluginOrigin) -> Result<Option<Self>> {
        // SAFETY: the caller guarantees the struct, and the strings and parameters that it points to.
        unsafe {
            let table = abi::Plugin::read_from(raw);
            let Some(kind) = Kind::ALL.into_iter().find(|&kind| kind as u32 == table.kind) else {
                ensure!(table.kind != 0, "a plugin's `size` or `kind` is not set");
                return Ok(None);
            };
            let read_list =
                |raw| read_c_string(raw).split(',').map(str::trim).filter(|s| !s.is_empty()).map(Into::into).collect();
            let name = read_c_string(table.name);
            ensure!(!name.is_empty(), "a {kind} plugin has no `name`");
            ensure!(table.param_count == 0 || !table.params.is_null(), "`{name}` has `param_count` but no `params`");
            let params = (0..table.param_count).map(|index| *table.params.add(index)).map(|param| Param {
                name: read_c_string(param.name),
                default: read_c_string(param.default_value),
                about: read_c_string(param.about),
            });
            Ok(Some(Self {
                kind,
                name,
                version: read_c_string(table.version),
                about: read_c_string(table.about),
                aliases: read_list(table.aliases),
                data_sources: read_list(table.data_sources),
                params: params.collect(),
                surrogate: table.flags & abi::FLAG_SURROGATE != 0,
                origin: origin.clone(),
                table,
                class: None,
            }))
        }
    }

    /// Returns whether `name` is the plugin's name or one of its aliases.
    pub fn has_name(&self, name: &str) -> bool {
        self.name == name || self.aliases.iter().any(|alias| alias == name)
    }

    pub fn needs(&self, needs: Needs) -> bool {
        self.table.needs & needs.bits() == needs.bits()
    }

    pub fn has_param(&self, name: &str) -> bool {
        self.params.iter().any(|param| param.name == name)
    }

    /// Fails if the plugin has a need that this version does not know, or lacks a function that its kind requires.
    pub(crate) fn check_usable(&self) -> Result<()> {
        let table = &self.table;
        Needs::from_bits(table.needs)
            .context("it declares a need that this version of rlhf does not know; upgrade rlhf")?;
        let (function, present) = match self.kind {
            Kind::Reward => ("score", table.score.is_some()),
            Kind::Shaper => ("shape", table.shape.is_some()),
            Kind::Advantage => ("estimate", table.estimate.is_some()),
            Kind::Kl => ("divergence", table.divergence.is_some()),
            Kind::KlControl => ("coefficient", table.coefficient.is_some()),
            Kind::PolicyLoss if self.needs(Needs::MINI_BATCH) && table.prepare.is_none() => ("prepare", false),
            Kind::PolicyLoss => ("loss", table.loss.is_some()),
            Kind::PreferenceLoss => ("compare", table.compare.is_some()),
            Kind::Curriculum if self.needs(Needs::EPISODES) => ("replay", table.replay.is_some()),
            Kind::Curriculum => ("select", table.select.is_some()),
            Kind::Parallel => ("plan` or `balance", table.plan.is_some() || table.balance.is_some()),
        };
        ensure!(
            present || self.class.is_some(),
            "it does not set `{function}`, which a {} plugin requires; see rlhf.h",
            self.kind
        );
        ensure!(table.save.is_some() == table.load.is_some(), "it sets only one of `save` and `load`");
        Ok(())
    }
}

/// Copies a C string. A null pointer gives an empty string.
///
/// # Safety
/// `raw` must be null or point to a NUL-terminated string.
pub(crate) unsafe fn read_c_string(raw: *const c_char) -> String {
    // SAFETY: the caller guarantees that a non-null `raw` is a C string.
    if raw.is_null() { String::new() } else { unsafe { CStr::from_ptr(raw) }.to_string_lossy().into_owned() }
}
