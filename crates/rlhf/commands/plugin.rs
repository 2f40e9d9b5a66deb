//! `rlhf plugin`

use std::path::{Path, PathBuf};
use std::process;

use anyhow::{Result, bail, ensure};
use clap::Subcommand;
use rlhf_host::{Descriptor, Kind, Language, Registry, Spec};
use rlhf_track::console;
use serde_json::{Value, json};

#[derive(Subcommand)]
pub enum Command {
    /// List the plugins that can be named without a path
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Describe a plugin and its parameters
    Show {
        /// NAME, KIND/NAME or the path of a library or a Python file
        name: String,
    },
    /// Write a folder with a working plugin to start from
    New {
        /// The plugin's name, which is also the new folder's
        name: PathBuf,
        /// reward, shaper, advantage, kl, kl-control, policy-loss, preference-loss or parallel
        #[arg(long)]
        kind: Kind,
        #[arg(long, default_value = "rust", value_parser = ["rust", "c", "python"])]
        lang: String,
    },
    /// Try a plugin, or all in a library, on edge cases and random batches
    Check {
        /// As for --plugin
        spec: String,
        /// Do not start another process to watch for a crash
        #[arg(long, hide = true)]
        in_process: bool,
    },
}

pub fn run(command: Command) -> Result<()> {
    let registry = Registry::discover()?;
    match command {
        Command::List { json: true } => {
            console::result(format!("{:#}", sorted(&registry).map(to_json).collect::<Value>()))
        }
        Command::List { json: false } => list(&registry),
        Command::Show { name } => named(&registry, &name.parse()?)?.iter().for_each(show),
        Command::New { name, kind, lang } => match &*lang {
            "c" => new(&name, kind, Language::C)?,
            "python" => new(&name, kind, Language::Python)?,
            _ => new(&name, kind, Language::Rust)?,
        },
        Command::Check { spec, in_process: true } => check(&registry, &spec.parse()?)?,
        Command::Check { spec, in_process: false } => check_apart(&spec)?,
    }
    Ok(())
}

/// For a plugin that has crashed or cannot be halted. Unlike `process::exit`, it is safe in a signal's handler.
#[allow(unsafe_code)]
pub fn end_process() -> ! {
    // SAFETY: this is POSIX's declaration, and any status is valid.
    unsafe extern "C" {
        safe fn _exit(status: std::ffi::c_int) -> !;
    }
    _exit(1)
}

/// The plugin that a spec means, or all in a library that it names alone.
fn named(registry: &Registry, spec: &Spec) -> Result<Vec<Descriptor>> {
    match (&spec.path, &spec.name) {
        (Some(path), None) => registry.library(path),
        _ => Ok(vec![registry.find(spec, None)?]),
    }
}

fn new(folder: &Path, kind: Kind, language: Language) -> Result<()> {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let (build, library) = rlhf_host::scaffold(folder, &name, kind, language)?;
    let build = build.map(|command| format!("  {command}\n")).unwrap_or_default();
    console::result(format!(
        "Wrote the {kind} plugin `{name}`. Next:\n  cd {}\n{build}  \
         rlhf plugin check ./{library}\n  rlhf train --plugin ./{library}",
        folder.display()
    ));
    Ok(())
}

fn check(registry: &Registry, spec: &Spec) -> Result<()> {
    let mut failed = Vec::new();
    for plugin in named(registry, spec)? {
        console::result(format!("{}/{} ({})", plugin.kind, plugin.name, plugin.origin));
        for (name, outcome) in rlhf_host::check(&plugin, &spec.params)? {
            console::result(match &outcome {
                Ok(remark) if remark.is_empty() => format!("  ok      {name}"),
                Ok(remark) => format!("  ok      {name} ({remark})"),
                Err(fault) => format!("  FAILED  {name}: {fault:#}"),
            });
            failed.extend(outcome.is_err().then(|| format!("`{}` failed the check for {name}", plugin.name)));
        }
    }
    ensure!(failed.is_empty(), "{}", failed.join("; "));
    Ok(())
}

/// A plugin that crashes takes its process with it, and that too should be reported.
fn check_apart(spec: &str) -> Result<()> {
    let status = process::Command::new(std::env::current_exe()?)
        .args(["plugin", "check", "--in-process", "--", spec])
        .status()?;
    match status.code() {
        Some(code) => process::exit(code),
        None => bail!("`{spec}` crashed ({status}) in the check after those shown; look for a bad pointer or index"),
    }
}

fn sorted(registry: &Registry) -> impl Iterator<Item = &Descriptor> {
    let mut plugins: Vec<&Descriptor> = registry.plugins().iter().collect();
    plugins.sort_by_key(|plugin| plugin.kind);
    plugins.into_iter()
}

fn list(registry: &Registry) {
    let width = registry.plugins().iter().map(|plugin| plugin.name.len()).max().unwrap_or(0);
    console::result(format!("{:11}  {:width$}  {:7}  {:8}  PARAMETERS", "KIND", "NAME", "VERSION", "ORIGIN"));
    for Descriptor { kind, name, version, origin, params, .. } in sorted(registry) {
        let params: Vec<String> = params.iter().map(|param| format!("{}={}", param.name, param.default)).collect();
        console::result(format!("{kind:11}  {name:width$}  {version:7}  {origin}  {}", params.join(",")).trim_end());
    }
}

fn show(plugin: &Descriptor) {
    console::result(format!(
        "{}: {}\nkind: {}\nversion: {}\norigin: {}",
        plugin.name, plugin.about, plugin.kind, plugin.version, plugin.origin
    ));
    for (label, names) in [("also named", &plugin.aliases), ("scores the data sources", &plugin.data_sources)] {
        if !names.is_empty() {
            console::result(format!("{label}: {}", names.join(", ")));
        }
    }
    console::result(if plugin.params.is_empty() { "parameters: none" } else { "parameters:" });
    plugin
        .params
        .iter()
        .for_each(|param| console::result(format!("  {}={}  {}", param.name, param.default, param.about)));
}

fn to_json(plugin: &Descriptor) -> Value {
    let params =
        plugin.params.iter().map(|param| json!({ "name": param.name, "default": param.default, "about": param.about }));
    json!({
        "name": plugin.name,
        "kind": plugin.kind.name(),
        "version": plugin.version,
        "origin": plugin.origin.to_string(),
        "about": plugin.about,
        "aliases": plugin.aliases,
        "params": params.collect::<Value>(),
    })
}
