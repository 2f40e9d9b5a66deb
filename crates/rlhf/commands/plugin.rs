//! The `rlhf plugin` command, which lists, describes, creates and tests plugins.

use std::path::{Path, PathBuf};
use std::process;

use anyhow::{Result, bail, ensure};
use clap::Subcommand;
use rlhf_host::{Descriptor, Kind, Language, NewPlugin, PluginSpec, Registry};
use rlhf_track::console;
use serde_json::{Value, json};

#[derive(Subcommand)]
pub enum Command {
    /// List the built-in and installed plugins
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Describe a plugin and its parameters
    Show {
        /// NAME, KIND/NAME, or the path of a shared library or a Python file
        name: String,
    },
    /// Create a folder with a working plugin to start from
    New {
        /// The plugin's name, which is also the name of the new folder
        name: PathBuf,
        /// reward, shaper, advantage, kl, kl-control, policy-loss, preference-loss, curriculum or parallel
        #[arg(long)]
        kind: Kind,
        /// The language to write the plugin in
        #[arg(long, default_value = "rust", value_parser = ["rust", "c", "python"])]
        lang: String,
    },
    /// Test a plugin, or every plugin in a file, on random batches and edge cases
    Check {
        /// The plugin and its parameters, written as for --plugin
        spec: String,
        /// Run the checks in this process, instead of in a child process
        #[arg(long, hide = true)]
        in_process: bool,
    },
}

pub fn run(command: Command) -> Result<()> {
    let registry = Registry::discover()?;
    match command {
        Command::List { json: true } => {
            console::result(format!("{:#}", sorted_by_kind(&registry).map(to_json).collect::<Value>()))
        }
        Command::List { json: false } => list(&registry),
        Command::Show { name } => {
            for plugin in selected_plugins(&registry, &name.parse()?)? {
                show(&plugin);
            }
        }
        Command::New { name, kind, lang } => {
            let language = match &*lang {
                "c" => Language::C,
                "python" => Language::Python,
                _ => Language::Rust,
            };
            new(&name, kind, language)?;
        }
        Command::Check { spec, in_process: true } => check(&registry, &spec.parse()?)?,
        Command::Check { spec, in_process: false } => check_in_child_process(&spec)?,
    }
    Ok(())
}

/// Ends the process after a plugin has crashed or cannot be stopped. Unlike `process::exit`, it is safe to call in a
/// signal handler.
#[allow(unsafe_code)]
pub fn end_process() -> ! {
    // SAFETY: this is POSIX's declaration, and any status is valid.
    unsafe extern "C" {
        safe fn _exit(status: std::ffi::c_int) -> !;
    }
    _exit(1)
}

/// Returns the plugin that `spec` selects. A path without `#NAME` selects every plugin in that file.
fn selected_plugins(registry: &Registry, spec: &PluginSpec) -> Result<Vec<Descriptor>> {
    match (&spec.path, &spec.name) {
        (Some(path), None) => registry.library(path),
        _ => Ok(vec![registry.find(spec, None)?]),
    }
}

fn new(folder: &Path, kind: Kind, language: Language) -> Result<()> {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let NewPlugin { build_command, path } = rlhf_host::scaffold(folder, &name, kind, language)?;
    let build = build_command.map(|command| format!("  {command}\n")).unwrap_or_default();
    console::result(format!(
        "Wrote the {kind} plugin `{name}`. Next:\n  cd {}\n{build}  \
         rlhf plugin check ./{path}\n  rlhf train --plugin ./{path}",
        folder.display()
    ));
    Ok(())
}

fn check(registry: &Registry, spec: &PluginSpec) -> Result<()> {
    let mut failed = Vec::new();
    for plugin in selected_plugins(registry, spec)? {
        console::result(format!("{}/{} ({})", plugin.kind, plugin.name, plugin.origin));
        for (name, outcome) in rlhf_host::check(&plugin, &spec.params)? {
            console::result(match &outcome {
                Ok(remark) if remark.is_empty() => format!("  ok      {name}"),
                Ok(remark) => format!("  ok      {name} ({remark})"),
                Err(fault) => format!("  FAILED  {name}: {fault:#}"),
            });
            if outcome.is_err() {
                failed.push(format!("`{}` failed the check for {name}", plugin.name));
            }
        }
    }
    ensure!(failed.is_empty(), "{}", failed.join("; "));
    Ok(())
}

/// Runs the checks in a child process, so that a plugin that crashes it can still be reported.
fn check_in_child_process(spec: &str) -> Result<()> {
    let status = process::Command::new(std::env::current_exe()?)
        .args(["plugin", "check", "--in-process", "--", spec])
        .status()?;
    match status.code() {
        Some(code) => process::exit(code),
        None => bail!("`{spec}` crashed ({status}) in the check after those shown; look for a bad pointer or index"),
    }
}

fn sorted_by_kind(registry: &Registry) -> impl Iterator<Item = &Descriptor> {
    let mut plugins: Vec<&Descriptor> = registry.plugins().iter().collect();
    plugins.sort_by_key(|plugin| plugin.kind);
    plugins.into_iter()
}

fn list(registry: &Registry) {
    let width = registry.plugins().iter().map(|plugin| plugin.name.len()).max().unwrap_or(0);
    console::result(format!("{:11}  {:width$}  {:7}  {:8}  PARAMETERS", "KIND", "NAME", "VERSION", "ORIGIN"));
    for Descriptor { kind, name, version, origin, params, .. } in sorted_by_kind(registry) {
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
    for param in &plugin.params {
        console::result(format!("  {}={}  {}", param.name, param.default, param.about));
    }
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
