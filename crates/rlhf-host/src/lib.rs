//! Finds, loads and calls plugins. Internal to rlhf: nothing here is a stable interface.
//!
//! A [`Spec`] is what the user typed. The [`Registry`] resolves it to a [`Descriptor`], from which an [`Instance`] is
//! created. Built-in plugins go through the same C table as loaded ones. One in Python runs in a process of its own.

#[allow(unsafe_code)]
mod calls;
mod check;
#[allow(unsafe_code)]
mod crash;
#[allow(unsafe_code)]
mod descriptor;
mod fence;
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
mod watch;

pub use calls::{Comparison, Divergence, Estimate, Loss, Score};
pub use check::check;
pub use crash::on_fatal;
pub use descriptor::{Descriptor, Origin, Param};
pub use instance::Instance;
pub use kind::Kind;
pub use registry::Registry;
pub use scaffold::{Language, scaffold};
pub use spec::Spec;
pub use watch::Hung;

/// "; did you mean `x`?" for the known name nearest to a misspelt one, or nothing if none is near.
pub fn suggestion<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let typed = typed.to_lowercase();
    let distances = known.into_iter().map(|name| (strsim::damerau_levenshtein(&typed, name), name));
    match distances.min_by_key(|(distance, _)| *distance) {
        Some((distance, name)) if distance <= (typed.len() / 4).max(2) => format!("; did you mean `{name}`?"),
        _ => String::new(),
    }
}
