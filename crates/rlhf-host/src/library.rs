//! Opens plugin libraries: the built-in ones, shared libraries and Python files.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use object::{Object, ObjectSymbol};
use rlhf_core::abi::{self, Growing};
use sha2::{Digest, Sha256};

use crate::crash::CrashLabel;
use crate::descriptor::{Descriptor, PluginOrigin};
use crate::python;

const ENTRY: &str = "rlhf_plugin_entry";

/// The entry points of rlhf's own plugins. They are linked into the binary, because `cargo install` does not install
/// shared libraries.
const BUILT_IN: &[abi::Entry] = &[
    rlhf_reward::rlhf_plugin_entry,
    rlhf_shaper::rlhf_plugin_entry,
    rlhf_advantage::rlhf_plugin_entry,
    rlhf_kl::rlhf_plugin_entry,
    rlhf_kl_control::rlhf_plugin_entry,
    rlhf_policy_loss::rlhf_plugin_entry,
    rlhf_preference_loss::rlhf_plugin_entry,
    rlhf_curriculum::rlhf_plugin_entry,
    rlhf_parallel::rlhf_plugin_entry,
];

pub(crate) fn built_in() -> Result<Vec<Descriptor>> {
    // SAFETY: these entry points come from `export_plugins!`.
    let libraries = BUILT_IN.iter().map(|&entry| unsafe { read(entry, &PluginOrigin::BuiltIn) });
    Ok(libraries.collect::<Result<Vec<_>>>()?.concat())
}

/// Returns the plugins in a file. For a shared library without an entry point it returns `None`, and does not load the
/// library.
pub(crate) fn open(path: &Path) -> Result<Option<Vec<Descriptor>>> {
    let open = || {
        // Given a bare file name, the dynamic loader would search the system's directories.
        let path = std::path::absolute(path)?;
        let bytes = std::fs::read(&path)?;
        let sha256 = Sha256::digest(&bytes).iter().map(|byte| format!("{byte:02x}")).collect();
        let origin = PluginOrigin::File { path: path.clone(), sha256 };
        if path.extension().is_some_and(|extension| extension == "py") {
            return python::open(&path, &origin).map(Some);
        }
        let Some(symbol) = entry_symbol(&bytes)? else { return Ok(None) };
        let crash_label = CrashLabel::new(format!("the plugin library {}", path.display()));
        // SAFETY: the user chose to run this library, and by exporting the entry point it promises to keep the rules
        // of `rlhf.h`. It is never unloaded, so its pointers stay valid.
        crash_label.during(|| unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(&path)?));
            let entry = *library.get::<abi::Entry>(symbol.as_str())?;
            read(entry, &origin).map(Some)
        })
    };
    open().with_context(|| format!("cannot load the plugin library {}", path.display()))
}

/// Finds the entry point's name in the file's symbol table, because that name may have any suffix.
fn entry_symbol(bytes: &[u8]) -> Result<Option<String>> {
    let Ok(file) = object::File::parse(bytes) else { bail!("it is not a shared library") };
    let exported = file.dynamic_symbols().chain(file.symbols()).filter(|s| s.is_definition() && s.is_global());
    // Mach-O puts an underscore before C names.
    let names = exported.filter_map(|symbol| symbol.name().ok()).map(|name| name.trim_start_matches('_'));
    let mut entries: Vec<&str> = names.filter(|name| name.starts_with(ENTRY)).collect();
    entries.sort_unstable();
    entries.dedup();
    ensure!(entries.len() <= 1, "it has several entry points ({}); export one", entries.join(", "));
    Ok(entries.pop().map(Into::into))
}

/// Calls a library's entry point, and reads the plugins that it lists.
///
/// # Safety
/// `entry` must follow the rules of `rlhf.h`.
unsafe fn read(entry: abi::Entry, origin: &PluginOrigin) -> Result<Vec<Descriptor>> {
    // SAFETY: the caller guarantees `entry`, and pointers are checked for null before they are read.
    unsafe {
        let raw = entry();
        ensure!(!raw.is_null(), "its {ENTRY} returned NULL");
        let library = abi::Library::read_from(raw);
        ensure!(
            library.abi_major == abi::MAJOR,
            "it was built for plugin ABI version {}.{}, and this rlhf loads major version {}; rebuild it against \
             this release's rlhf.h or rlhf-core",
            library.abi_major,
            library.abi_minor,
            abi::MAJOR
        );
        ensure!(library.plugin_count > 0 && !library.plugins.is_null(), "it lists no plugins");
        let mut descriptors = Vec::new();
        for index in 0..library.plugin_count {
            let plugin = *library.plugins.add(index);
            ensure!(!plugin.is_null(), "its plugin number {} is NULL", index + 1);
            descriptors.extend(Descriptor::read(plugin, origin)?);
        }
        Ok(descriptors)
    }
}
