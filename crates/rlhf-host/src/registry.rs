//! Resolves a [`Spec`]: by its path, else in `RLHF_PLUGIN_PATH`, else in the installation's plugin folder, else among
//! the built-in plugins. The current folder is never searched.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};

use crate::{Descriptor, Kind, Spec, library, suggestion};

/// The plugins that can be named without a path.
pub struct Registry {
    /// The first of each kind and name, in search order.
    plugins: Vec<Descriptor>,
    /// The files that were named by their paths. One in Python takes a while to import.
    opened: Mutex<HashMap<PathBuf, Vec<Descriptor>>>,
}

impl Registry {
    /// Searches the places that the environment and the installation give.
    pub fn discover() -> Result<Self> {
        let listed = std::env::var_os("RLHF_PLUGIN_PATH").unwrap_or_default();
        // An empty entry would mean the current folder.
        let mut places: Vec<PathBuf> = std::env::split_paths(&listed).filter(|p| p != Path::new("")).collect();
        if let Some(missing) = places.iter().find(|place| !place.exists()) {
            bail!("RLHF_PLUGIN_PATH names {}, which does not exist; correct or unset it", missing.display());
        }
        let installation = std::env::current_exe().ok().and_then(|exe| Some(exe.parent()?.parent()?.join("lib/rlhf")));
        places.extend(installation.filter(|folder| folder.is_dir()));
        Self::search(&places)
    }

    /// Searches `places`, which are folders or libraries, and then the built-in plugins.
    pub fn search(places: &[PathBuf]) -> Result<Self> {
        let mut found = Vec::new();
        for place in places {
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

    /// The reward that scores rows from `data_source` when a run names none. A whole name wins over a `START*`.
    pub fn reward_for(&self, data_source: &str) -> Option<&Descriptor> {
        let declaring = |matches: &dyn Fn(&String) -> bool| {
            self.plugins.iter().find(|plugin| plugin.kind == Kind::Reward && plugin.data_sources.iter().any(matches))
        };
        declaring(&|name| name == data_source)
            .or_else(|| declaring(&|name| name.strip_suffix('*').is_some_and(|start| data_source.starts_with(start))))
    }

    /// The plugin that `spec` means. `slot` is the kind that the context calls for, if it calls for one.
    pub fn find(&self, spec: &Spec, slot: Option<Kind>) -> Result<Descriptor> {
        let Some(path) = &spec.path else { return choose(&self.plugins, spec, slot, "") };
        choose(&self.library(path)?, spec, slot, &format!(" in {}", path.display()))
    }

    /// All the plugins in a file.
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

fn libraries_in(place: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !place.is_dir() {
        return Ok(vec![place.to_owned()]);
    }
    let mut files = std::fs::read_dir(place)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|suffix| suffix == std::env::consts::DLL_EXTENSION));
    files.sort();
    Ok(files)
}

fn choose(plugins: &[Descriptor], spec: &Spec, slot: Option<Kind>, place: &str) -> Result<Descriptor> {
    if let (Some(named), Some(slot)) = (spec.kind, slot) {
        ensure!(named == slot, "`{spec}` names a {named} plugin where a {slot} plugin belongs");
    }
    let kind = spec.kind.or(slot);
    let is_named = |plugin: &&Descriptor| spec.name.as_ref().is_none_or(|name| plugin.answers_to(name));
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
                "there is no {}plugin named `{name}`{place}{}\nThere are: {}. Name your own by its path, or put its \
                 folder in RLHF_PLUGIN_PATH.",
                kind.map(|kind| format!("{kind} ")).unwrap_or_default(),
                suggestion(name, known.iter().map(|plugin| plugin.name.as_str())),
                names(&known, false),
            )
        }
    }
}
