//! The self-check at the start of a GPU run: the kernels that its models use are compared with their references.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use rlhf_dist::{ProcessGroup, watchdog};
use rlhf_host::suggestion;
use rlhf_kernels::Kernels;
use rlhf_kernels::check::{self, FallbackKernels, MIN_ROUNDS, Sizes};
use rlhf_model::{ModelConfig, ModelUse};
use rlhf_settings::{Gpu, SelfCheck};
use rlhf_track::console;
use serde::{Deserialize, Serialize};

pub struct KernelChecker {
    pub kernels: Arc<FallbackKernels>,
    policy: SelfCheck,
    world: ProcessGroup,
    checked: BTreeSet<KernelVariant>,
}

/// An operation, with the properties of the attention heads that choose among its kernels.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct KernelVariant {
    operation: &'static str,
    head_size: usize,
    has_window: bool,
    has_soft_cap: bool,
}

/// An operation whose kernel disagrees with its reference.
#[derive(Serialize, Deserialize)]
struct Mismatch {
    operation: String,
    description: String,
}

/// Refuses a name that is none of the `known` operations. `source` says where it was given.
pub fn require_known(names: &[String], known: &[&str], source: &str) -> Result<()> {
    match names.iter().find(|name| !known.contains(&name.as_str())) {
        Some(name) => {
            bail!(
                "{source} names `{name}`, which is none of {}{}",
                known.join(", "),
                suggestion(name, known.iter().copied())
            )
        }
        None => Ok(()),
    }
}

impl KernelChecker {
    pub fn new(kernels: Arc<dyn Kernels>, settings: &Gpu, world: ProcessGroup) -> Result<Self> {
        require_known(&settings.use_reference, &Vec::from_iter(check::operations()), "gpu.use_reference")?;
        let kernels = Arc::new(FallbackKernels::new(kernels, settings.use_reference.clone()));
        Ok(Self { kernels, policy: settings.self_check, world, checked: BTreeSet::new() })
    }

    /// Checks the kernels that these models use, unless they have been checked. Every rank calls it together. A kernel
    /// that is wrong on any rank is replaced by its reference on all, so that all compute alike.
    pub fn check<'a>(&mut self, models: impl IntoIterator<Item = (&'a ModelConfig, ModelUse)>) -> Result<()> {
        if self.policy == SelfCheck::Off {
            return Ok(());
        }
        let mut wrong = Vec::new();
        for (model, usage) in models {
            for (operation, heads) in model.kernel_variants(usage)? {
                let is_new = self.checked.insert(KernelVariant {
                    operation,
                    head_size: heads.size,
                    has_window: heads.window.is_some(),
                    has_soft_cap: heads.soft_cap.is_some(),
                });
                if is_new && !self.kernels.uses_reference(operation) {
                    wrong.extend(self.compare(operation, Sizes::SmallLike(heads), &wrong)?);
                }
            }
        }
        self.replace(wrong)
    }

    /// If the GPU crashes, the error also lists the `earlier` mismatches, which would otherwise be lost.
    fn compare(&self, operation: &str, sizes: Sizes, earlier: &[Mismatch]) -> Result<Option<Mismatch>> {
        let mut unusable = self.kernels.replaced();
        unusable.extend(earlier.iter().map(|mismatch| mismatch.operation.clone()));
        unusable.insert(operation.into());
        let remedy = format!("gpu.use_reference=[{}]", Vec::from_iter(unusable).join(","));

        let what = format!("the self-check of the kernel `{operation}`, which {remedy} would do without,");
        let verdict = watchdog::watch(what, || check::compare(&*self.kernels, operation, MIN_ROUNDS, sizes));
        let verdict = verdict.with_context(|| {
            let before = String::from_iter(
                earlier.iter().map(|Mismatch { operation, description }| format!("`{operation}` {description}. ")),
            );
            format!(
                "the GPU failed in the self-check of the kernel `{operation}`. {before}Set {remedy} to run on the \
                 slower reference, and please report this with the output of `rlhf doctor`, which checks every kernel"
            )
        })?;
        Ok((!verdict.agrees()).then(|| Mismatch { operation: operation.into(), description: verdict.to_string() }))
    }

    fn replace(&self, own: Vec<Mismatch>) -> Result<()> {
        let mut faults = BTreeSet::new();
        for (rank, found) in self.world.all_gather_object(own)?.into_iter().enumerate() {
            let place = if self.world.size() > 1 { format!(" on rank {rank}") } else { String::new() };
            for Mismatch { operation, description } in found {
                faults.insert(format!("\n  `{operation}`{place} {description}"));
                self.kernels.replace(operation);
            }
        }
        if faults.is_empty() {
            return Ok(());
        }
        let report = format!(
            "the self-check found WRONG KERNELS on this GPU:{}\nPlease report this, with the output of `rlhf doctor`.",
            String::from_iter(faults)
        );
        if self.policy == SelfCheck::Fatal {
            bail!("{report} gpu.self_check=warn would go on without them.");
        }
        console::warn(format!(
            "{report} The slower reference takes their place; gpu.self_check=fatal would stop here."
        ));
        Ok(())
    }
}
