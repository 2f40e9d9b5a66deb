//! Resolves a [`PluginSpec`] to a plugin.
//!
//! A spec with a path selects that file. A name is looked up first in `RLHF_PLUGIN_PATH`, then in the installation's
//! plugin directory, and then among the built-in plugins. The current directory is never searched.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};

use crate::{Descriptor, Kind, PluginSpec, library, suggestion};

/// The plugins that can be named without a path.
pub struct Registry {
    /// The plugins in search order. If several have the same kind and name, only the first is kept.
    plugins: Vec<Descriptor>,
    /// A cache of the files that were named by path, because importing a Python file is slow.
    opened: Mutex<HashMap<PathBuf, Vec<Descriptor>>>,
}

impl Registry {
    /// Searches `RLHF_PLUGIN_PATH`, the installation's plugin directory and the built-in plugins.
    pub fn discover() -> Result<Self> {
        let listed = std::env::var_os("RLHF_PLUGIN_PATH").unwrap_or_default();
        // An empty entry would mean the current folder.
        let mut search_paths: Vec<PathBuf> = std::env::split_paths(&listed).filter(|p| p != Path::new("")).collect();
        if let Some(missing) = search_paths.iter().find(|path| !path.exists()) {
            bail!("RLHF_PLUGIN_PATH names {}, which does not exist; correct or unset it", missing.display());
        }
        let installation = std::env::current_exe().ok().and_then(|exe| Some(exe.parent()?.parent()?.join("lib/rlhf")));
        search_paths.extend(installation.filter(|folder| folder.is_dir()));
        Self::search(&search_paths)
    }

    /// Searches `search_paths`, which are folders or libraries, and then the built-in plugins.
    pub fn search(search_paths: &[PathBuf]) -> Result<Self> {
        let mut found = Vec::new();
        for place in search_paths {
            for file in libraries_in(place).with_context(|| format!("cannot list plugins in {}", place.display()))? {
                found.extend(library::open(&file)?.unwrap_or_default());
            }
        }
        let mut plugins: Vec<Descriptor> = Vec::new();
        for plugin in found.into_iter().chain(library::built_in()?) {
            if !plugins.iter().any(|earlier| earlier.kind == plugin.kind && earlier.name == plugin.name) {
                plugins.push(plugin);
            }
        }
        Ok(Self { plugins, opened: Mutex::default() })
    }

    pub fn plugins(&self) -> &[Descriptor] {
        &self.plugins
    }

    /// Returns the default reward for rows from `data_source`. An exact match takes precedence over a prefix pattern
    /// such as `aime*`.
    pub fn reward_for(&self, data_source: &str) -> Option<&Descriptor> {
        let rewards = || self.plugins.iter().filter(|plugin| plugin.kind == Kind::Reward);
        let matches_exactly = |name: &String| name == data_source;
        let matches_prefix = |name: &String| name.strip_suffix('*').is_some_and(|start| data_source.starts_with(start));
        let exact = rewards().find(|plugin| plugin.data_sources.iter().any(matches_exactly));
        exact.or_else(|| rewards().find(|plugin| plugin.data_sources.iter().any(matches_prefix)))
    }

    /// Returns the plugin that `spec` selects. `expected_kind` is the kind that the setting requires, if any.
    pub fn find(&self, spec: &PluginSpec, expected_kind: Option<Kind>) -> Result<Descriptor> {
        let Some(path) = &spec.path else { return choose(&self.plugins, spec, expected_kind, "") };
        choose(&self.library(path)?, spec, expected_kind, &format!(" in {}", path.display()))
    }

    /// Returns all the plugins in a file.
    pub fn library(&self, path: &Path) -> Result<Vec<Descriptor>> {
        let mut opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        let key = std::path::absolute(path)?;
        if let Some(plugins) = opened.get(&key) {
            return Ok(plugins.clone());
        }
        let plugins = library::open(path)?.with_context(|| {
            format!("{} is not an rlhf plugin: it does not export rlhf_plugin_entry", path.display())
        })?;
        Ok(opened.entry(key).or_insert(plugins).clone())
    }
}

/// Lists the shared libraries in a directory, sorted by name. If `place` is a file, it returns just that file.
fn libraries_in(place: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !place.is_dir() {
        return Ok(vec![place.to_owned()]);
    }
    let mut files = std::fs::read_dir(place)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|suffix| suffix == std::env::consts::DLL_EXTENSION));
    files.sort();
    Ok(files)
}

/// Picks from `plugins` the one that `spec` selects. `place` is " in PATH" or empty, for error messages.
fn choose(plugins: &[Descriptor], spec: &PluginSpec, expected_kind: Option<Kind>, place: &str) -> Result<Descriptor> {
    if let (Some(named), Some(expected_kind)) = (spec.kind, expected_kind) {
        ensure!(named == expected_kind, "`{spec}` names a {named} plugin where a {expected_kind} plugin belongs");
    }
    let kind = spec.kind.or(expected_kind);
    let is_named = |plugin: &&Descriptor| spec.name.as_ref().is_none_or(|name| plugin.has_name(name));
    let of_kind = || plugins.iter().filter(|plugin| kind.is_none_or(|kind| plugin.kind == kind));
    let matches: Vec<&Descriptor> = of_kind().filter(is_named).collect();
    let names = |plugins: &[&Descriptor], qualified: bool| {
        let name = |p: &&Descriptor| if qualified { format!("{}/{}", p.kind, p.name) } else { p.name.clone() };
        plugins.iter().map(name).collect::<Vec<_>>().join(", ")
    };

    match (&spec.name, matches.as_slice()) {
        (None, [only]) => Ok((*only).clone()),
        (Some(_), [first, rest @ ..]) if rest.iter().all(|other| other.kind == first.kind) => Ok((*first).clone()),
        (Some(name), [_, ..]) => {
            bail!("several kinds of plugin are named `{name}`; write one of {}", names(&matches, true))
        }
        (None, [_, ..]) => bail!("there are several plugins{place}; add #NAME with one of {}", names(&matches, false)),
        (name, []) => {
            if let (Some(other), Some(kind)) = (plugins.iter().find(is_named), kind) {
                bail!("`{}`{place} is a plugin of kind {}, where one of kind {kind} belongs", other.name, other.kind);
            }
            let name = name.as_deref().unwrap_or_default();
            let known: Vec<&Descriptor> = of_kind().collect();
            bail!(
                "there is no {}plugin named `{name}`{place}{}\nThere are: {}. Select your own plugin by its path, or \
                 put its folder in RLHF_PLUGIN_PATH.",
                kind.map(|kind| format!("{kind} ")).unwrap_or_default(),
                suggestion(name, known.iter().map(|plugin| plugin.name.as_str())),
                names(&known, false),
            )
        }
    }
}
