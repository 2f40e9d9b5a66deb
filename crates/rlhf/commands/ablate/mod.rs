//! `rlhf ablate`: trains every combination of the given values with several seeds, and compares the results.

mod summary;
mod variants;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rlhf_dist::World;
use rlhf_dist::interrupt::Interrupted;
use rlhf_host::Registry;
use rlhf_run::checkpoint::Start;
use rlhf_run::{estimate, folder, resolve};
use rlhf_settings::Inputs;
use rlhf_track::{console, report};
use serde_json::json;

use self::variants::{Axis, Variant};
use super::train::train;

pub fn ablate(base: &Inputs, vary: &[String], seeds: u64, out: &Path, world: World) -> Result<()> {
    folder::require_outside_run_files(&out.join(report::FILE))?;
    let registry = Registry::discover()?;
    let axes = Axis::parse_all(vary)?;
    let mut variants = Variant::all(base, &axes, &registry)?;
    console::note(format!("Checking {} variants", variants.len()));
    let mut resolved = Vec::new();
    for variant in &mut variants {
        resolved.push(
            check_variant(variant, seeds, out, &registry, world)
                .with_context(|| format!("the variant {}", variant.label))?,
        );
    }
    ensure!(
        variants.len() == 1 || resolved.iter().any(|settings| *settings != resolved[0]),
        "all the variants come to the same settings; vary one that applies to this run, and that --plugin does not \
         override"
    );

    // The loop over seeds is the outer one, so an interrupted ablation has compared all variants on the same seeds.
    let total = variants.len() as u64 * seeds;
    let mut failures = Vec::new();
    let runs = (0..seeds).flat_map(|offset| variants.iter().map(move |variant| (variant, offset)));
    for ((variant, offset), number) in runs.zip(1..) {
        let name = format!("{}, seed {}", variant.label, variant.seed(offset));
        console::note(format!("\nRun {number} of {total}: {name}"));
        if let Err(error) = train(&variant.run_inputs(offset, out), world) {
            // After a failure, the ranks may no longer be at the same collective, so several ranks cannot continue.
            if error.is::<Interrupted>() || world.group.size() > 1 {
                return Err(error);
            }
            console::warn(format!("{name} failed, and the others go on: {error:#}"));
            failures.push(name);
        }
    }
    world.group.broadcast_from_leader(|| summary::write(&axes, &variants, seeds, out))?;
    ensure!(
        failures.is_empty(),
        "{} of {total} runs failed: {}. The same command tries them again",
        failures.len(),
        failures.join("; ")
    );
    Ok(())
}

/// Validates a variant as far as possible without loading weights, and records its seed and dump folders. Returns its
/// resolved settings as YAML.
fn check_variant(variant: &mut Variant, seeds: u64, out: &Path, registry: &Registry, world: World) -> Result<String> {
    let draft = resolve::read_settings(&variant.inputs, registry)?;
    let settings = &draft.settings;
    variant.first_seed = settings.seed;
    for (key, folder) in [("rollout.dump_dir", &settings.rollout.dump_dir), ("val.dump_dir", &settings.val.dump_dir)] {
        if let Some(folder) = folder {
            variant.dump_dirs.push((key, folder.clone()));
        }
    }
    if !draft.is_given("checkpoint.at_end") {
        // A checkpoint is three times the size of its models, and an ablation has many runs.
        variant.inputs.overrides.push("checkpoint.at_end=false".into());
    }
    let first_run = resolve::training(&variant.run_inputs(0, out), world)?;
    first_run.job.require_adapter()?;
    estimate::check_fits_here(&first_run.spec, world)?;
    let existing = world.group.broadcast_from_leader(|| {
        Ok((0..seeds).filter(|&offset| variant.folder(offset, out).exists()).collect::<Vec<_>>())
    })?;
    for offset in existing {
        let mut run = resolve::training(&variant.run_inputs(offset, out), world)?;
        world.group.broadcast_from_leader(|| {
            Start::require_same_run(&variant.folder(offset, out), &run.identity()?, &run.spec.settings)
        })?;
    }
    first_run.spec.settings.to_yaml()
}

impl Variant {
    fn seed(&self, offset: u64) -> u64 {
        self.first_seed.wrapping_add(offset)
    }

    fn folder(&self, offset: u64, out: &Path) -> PathBuf {
        out.join(&self.folder_name).join(format!("seed-{}", self.seed(offset)))
    }

    /// Returns the settings of the variant's run with the seed `first_seed + offset`.
    fn run_inputs(&self, offset: u64, out: &Path) -> Inputs {
        let mut inputs = Inputs { out: Some(self.folder(offset, out)), ..self.inputs.clone() };
        inputs.overrides.push(format!("seed={}", self.seed(offset)));
        for (key, folder) in &self.dump_dirs {
            inputs.overrides.push(format!("{key}={}", json!(self.folder(offset, folder))));
        }
        inputs
    }
}
