//! Finds, loads and calls plugins. This crate is internal to rlhf, and has no stable interface.
//!
//! A [`PluginSpec`] is what the user typed after `--plugin`. The [`Registry`] resolves it to a [`Descriptor`], from
//! which an [`Instance`] is created. Built-in plugins are called through the same C ABI as shared libraries. A Python
//! plugin runs in a separate process.

#[allow(unsafe_code)]
mod calls;
mod canary;
mod check;
#[allow(unsafe_code)]
mod crash;
#[allow(unsafe_code)]
mod curriculum;
#[allow(unsafe_code)]
mod descriptor;
mod errors;
#[allow(unsafe_code)]
mod instance;
mod kind;
#[allow(unsafe_code)]
mod library;
#[allow(unsafe_code)]
mod parallel;
mod python;
mod registry;
mod scaffold;
mod spec;
#[allow(unsafe_code)]
mod watchdog;

pub use calls::{AdvantageOutput, KlOutput, LossOutput, PluginScore, PreferenceOutput};
pub use check::check;
pub use crash::on_fatal;
pub use descriptor::{Descriptor, Param, PluginOrigin};
pub use errors::PluginTimeout;
pub use instance::Instance;
pub use kind::Kind;
pub use registry::Registry;
pub use scaffold::{Language, NewPlugin, scaffold};
pub use spec::PluginSpec;

/// Returns "; did you mean `x`?" with the known name that is closest to `typed`, or an empty string if none is close.
pub fn suggestion<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let typed = typed.to_lowercase();
    let distances = known.into_iter().map(|name| (strsim::damerau_levenshtein(&typed, name), name));
    match distances.min_by_key(|(distance, _)| *distance) {
        Some((distance, name)) if distance <= (typed.len() / 4).max(2) => format!("; did you mean `{name}`?"),
        _ => String::new(),
    }
}
