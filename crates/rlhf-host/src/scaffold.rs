//! Implements `rlhf plugin new`, which writes a working plugin from a template. The new folder has its own copy of the
//! plugin interface, so it builds on its own.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::Kind;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Language {
    Rust,
    C,
    Python,
}

macro_rules! core_files {
    ($($path:literal),+) => { [$((concat!("rlhf-core/", $path), include_str!(concat!("../../rlhf-core/", $path)))),+] };
}

/// The source files of `rlhf-core`. That crate is not published, so each new Rust plugin gets a copy.
const CORE: [(&str, &str); 9] = core_files!(
    "Cargo.toml",
    "src/lib.rs",
    "src/abi.rs",
    "src/batch.rs",
    "src/curriculum.rs",
    "src/export.rs",
    "src/kinds.rs",
    "src/parallel.rs",
    "src/plugin.rs"
);

const MANIFEST: &str = r#"[package]
name = "my_plugin"
version = "0.1.0"
edition = "2024"

[lib]
crate-type = ["cdylib"]

[dependencies]
rlhf-core = { path = "rlhf-core" }

# This makes the crate its own workspace, so that it also builds inside another one.
[workspace]
"#;

const MAKEFILE: &str = "CFLAGS ?= -O2 -Wall -Wextra -Wno-unused-parameter

LIBRARY: plugin.c rlhf.h
\t$(CC) $(CFLAGS) -shared -fPIC plugin.c -o $@ -lm
";

/// What the user needs to know about a plugin that [`scaffold`] wrote.
pub struct NewPlugin {
    /// The command that builds it, or `None` for a Python plugin.
    pub build_command: Option<&'static str>,
    /// The file to pass to `--plugin`, relative to the plugin's folder.
    pub path: String,
}

/// Writes a working plugin called `name` into `folder`, which must be empty or absent.
pub fn scaffold(folder: &Path, name: &str, kind: Kind, language: Language) -> Result<NewPlugin> {
    let is_valid_name = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    ensure!(is_valid_name, "`{name}` cannot name a plugin; use letters, digits, `_` and `-`, and begin with a letter");
    let is_empty_or_absent = !folder.exists() || folder.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    ensure!(is_empty_or_absent, "{} already exists; choose another name, or remove it", folder.display());

    macro_rules! sources {
        ($stem:literal) => {
            (include_str!(concat!("../templates/", $stem, ".rs")), include_str!(concat!("../templates/", $stem, ".c")))
        };
    }
    let (rust, c) = match kind {
        Kind::Reward => sources!("reward"),
        Kind::Shaper => sources!("shaper"),
        Kind::Advantage => sources!("advantage"),
        Kind::Kl => sources!("kl"),
        Kind::KlControl => sources!("kl_control"),
        Kind::PolicyLoss => sources!("policy_loss"),
        Kind::PreferenceLoss => sources!("preference_loss"),
        Kind::Curriculum => sources!("curriculum"),
        Kind::Parallel => sources!("parallel"),
    };
    let library = format!("{}{}{}", std::env::consts::DLL_PREFIX, name.replace('-', "_"), std::env::consts::DLL_SUFFIX);
    let makefile = MAKEFILE.replace("LIBRARY", &library);
    let c = [c, include_str!("../templates/entry.c")].concat();
    let script = format!("{name}.py");
    let (files, plugin) = match language {
        Language::Rust => {
            let mut files = vec![("Cargo.toml", MANIFEST), ("src/lib.rs", rust), (".gitignore", "/target\n")];
            files.extend(CORE);
            let path = format!("target/release/{library}");
            (files, NewPlugin { build_command: Some("cargo build --release"), path })
        }
        Language::C => {
            let header = include_str!("../../rlhf-core/include/rlhf.h");
            let files = vec![("Makefile", &*makefile), ("plugin.c", &c), ("rlhf.h", header)];
            (files, NewPlugin { build_command: Some("make"), path: library })
        }
        Language::Python => {
            let files = vec![(&*script, python_source(kind)?)];
            (files, NewPlugin { build_command: None, path: script.clone() })
        }
    };
    for (file, text) in files {
        let path = folder.join(file);
        let write = || {
            std::fs::create_dir_all(path.parent().unwrap_or(folder))?;
            std::fs::write(&path, text.replace("my_plugin", name))
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(plugin)
}

fn python_source(kind: Kind) -> Result<&'static str> {
    Ok(match kind {
        Kind::Reward => include_str!("../templates/reward.py"),
        Kind::Shaper => include_str!("../templates/shaper.py"),
        Kind::Advantage => include_str!("../templates/advantage.py"),
        Kind::Kl => include_str!("../templates/kl.py"),
        Kind::KlControl => include_str!("../templates/kl_control.py"),
        Kind::PolicyLoss => include_str!("../templates/policy_loss.py"),
        Kind::PreferenceLoss => include_str!("../templates/preference_loss.py"),
        Kind::Curriculum => include_str!("../templates/curriculum.py"),
        Kind::Parallel => bail!("a parallel strategy cannot be in Python; choose --lang rust or c"),
    })
}
