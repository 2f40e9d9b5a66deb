//! The plugin interface of rlhf: a stable C ABI ([`abi`], specified by `include/rlhf.h`), and safe traits over it.
//!
//! To write a plugin, implement [`Plugin`] and the trait of one kind, such as [`Advantage`] or [`Kl`]. List the type
//! in [`export_plugins!`], and build the crate as a `cdylib`. `rlhf plugin new` writes such a crate for you.
//!
//! ```
//! use rlhf_core::{Kl, Params, Plugin, Result};
//!
//! struct Cubic;
//!
//! impl Plugin for Cubic {
//!     const NAME: &str = "cubic";
//!     const ABOUT: &str = "|d|³ / 3, where d is the log-ratio to the reference";
//!
//!     fn new(_: &Params) -> Result<Self> {
//!         Ok(Self)
//!     }
//! }
//!
//! impl Kl for Cubic {
//!     fn divergence(&self, log_prob: f64, ref_log_prob: f64) -> (f64, f64) {
//!         let d = log_prob - ref_log_prob;
//!         (d.abs().powi(3) / 3.0, d * d.abs())
//!     }
//! }
//!
//! rlhf_core::export_plugins!(kl: Cubic);
//! ```

#![warn(missing_docs)]

pub mod abi;
mod batch;
mod curriculum;
#[doc(hidden)]
pub mod export;
mod kinds;
mod parallel;
mod plugin;

pub use batch::{AdvantageBatch, LossBatch, Pair, Progress, Response, Side};
pub use curriculum::{Curriculum, Group, Selection};
pub use kinds::{Advantage, Kl, KlControl, PolicyLoss, PreferenceLoss, Report, Reward, Shaper};
pub use parallel::{Cluster, Parallel, Plan, Sharded, Work};
pub use plugin::{Error, Needs, Param, Params, Plugin, Result};

/// Exports plugins from a `cdylib`. Use it once in a crate, with `KIND: Type` for each plugin, where `KIND` is
/// `reward`, `shaper`, `advantage`, `kl`, `kl_control`, `policy_loss`, `preference_loss`, `curriculum` or `parallel`.
#[macro_export]
macro_rules! export_plugins {
    ($($kind:ident: $plugin:ty),+ $(,)?) => {
        /// The library's entry point. Its symbol includes the crate's name, so several libraries can be linked.
        #[allow(unsafe_code)]
        #[unsafe(export_name = concat!("rlhf_plugin_entry_", env!("CARGO_CRATE_NAME")))]
        pub extern "C" fn rlhf_plugin_entry() -> *const $crate::abi::Library {
            static TABLE: $crate::export::Table = $crate::export::Table::new();
            TABLE.get(env!("CARGO_PKG_VERSION"), || vec![$($crate::export::$kind::<$plugin>()),+])
        }
    };
}
