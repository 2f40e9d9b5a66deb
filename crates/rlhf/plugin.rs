//! `rlhf plugin`

use anyhow::Result;
use clap::Subcommand;
use rlhf_host::{Descriptor, Registry};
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
        /// NAME, KIND/NAME or the path of a library
        name: String,
    },
}

pub fn run(command: Command) -> Result<()> {
    let registry = Registry::discover()?;
    match command {
        Command::List { json: true } => {
            console::result(format!("{:#}", sorted(&registry).map(to_json).collect::<Value>()))
        }
        Command::List { json: false } => list(&registry),
        Command::Show { name } => show(&registry.find(&name.parse()?, None)?),
    }
    Ok(())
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
