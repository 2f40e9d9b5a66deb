//! `rlhf train`: the loop around the step, with validation, logging and the export at the end.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use rlhf_model::DType;
use rlhf_track::Metrics;
use rlhf_track::console::{self, Bar, duration};

use crate::dataset::Example;
use crate::folder::{self, RunFolder};
use crate::learner::Learner;
use crate::order::Order;
use crate::plan::{Models, Plan};
use crate::policy::Responder;
use crate::settings::{Inputs, Precision};
use crate::step::Trainer;
use crate::validation::{Validation, validate};
use crate::{plugins, report};

/// With `dry_run`, checks everything short of the weights, and prints the resolved settings.
pub fn train(inputs: &Inputs, dry_run: bool) -> Result<()> {
    let plan = Plan::new(inputs)?;
    let out = folder::named(plan.settings());
    if let Some(out) = out.as_deref().filter(|_| !dry_run)
        && has_finished(&plan, out)?
    {
        console::result(format!(
            "This run has already finished; its model is in {}",
            out.join(folder::MODEL).display()
        ));
        return Ok(());
    }
    plan.announce()?;
    if dry_run {
        console::result(plan.job.config.to_yaml()?.trim_end());
        // The check may be for a run on a larger machine.
        plan.check_memory().unwrap_or_else(console::warn);
        return Ok(());
    }
    plan.check_memory()?;
    run(plan, out)
}

/// Whether `out` holds this very run, finished. It is an error for it to hold another.
pub(crate) fn has_finished(plan: &Plan, out: &Path) -> Result<bool> {
    let Some(earlier) = folder::earlier_run(out)? else { return Ok(false) };
    folder::require_same_run(out, &plan.job.config, &earlier)?;
    Ok(folder::is_finished(out))
}

fn run(plan: Plan, out: Option<PathBuf>) -> Result<()> {
    let Models { actor, critic, reference } = plan.load_models()?;
    let records = plan.plugins().map(|(slot, instance)| plugins::record(slot, instance)).collect();
    let mut folder = RunFolder::create(out, &plan.job.config, records)?;
    let offline = plan.is_offline();
    let Plan { job, algorithm, rewards, train, val, order, .. } = plan;
    let (settings, tokenizer, total_steps) = (&job.config.settings, &job.tokenizer, order.steps);
    let mut trainer = Trainer {
        settings,
        tokenizer,
        algorithm,
        rewards,
        actor: Learner::new("actor", actor, &settings.actor.learning, settings, total_steps),
        critic: critic.map(|critic| Learner::new("critic", critic, &settings.critic.learning, settings, total_steps)),
        reference,
        responder: (!offline).then(|| Responder::for_training(settings, tokenizer)),
        known_ref_log_probs: HashMap::new(),
        total_steps,
    };

    let started = Instant::now();
    run_steps(&mut trainer, &order, &train, &val, &mut folder)?;
    export(trainer, &job.actor.name, &folder)?;
    let (model, time) = (folder.path.join(folder::MODEL), duration(started.elapsed().as_secs_f64()));
    console::result(format!(
        "Trained in {time}. The model is in {}, beside metrics.jsonl and config.yaml.",
        model.display()
    ));
    Ok(())
}

fn run_steps(
    trainer: &mut Trainer,
    order: &Order,
    train: &[Example],
    val: &[Example],
    folder: &mut RunFolder,
) -> Result<()> {
    let (schedule, total) = (&trainer.settings.val, order.steps);
    let bar = Bar::steps("training", total);
    let (mut before, mut after) = (None, None);
    if schedule.before_train && !val.is_empty() {
        let mut metrics = Metrics::default();
        before = Some(validate_into(trainer, val, &mut metrics)?);
        folder.metrics.log(0, &metrics)?;
        report::step(0, total, &metrics, None);
    }

    let (started, mut steps_without_signal) = (Instant::now(), 0_usize);
    for ((epoch, rows), step) in order.batches().zip(1..) {
        let examples: Vec<&Example> = rows.iter().map(|&row| &train[row]).collect();
        let mut metrics = trainer.step(step, &examples).with_context(|| format!("step {step}"))?;
        metrics.set("training/global_step", step as f64);
        metrics.set("training/epoch", epoch as f64);
        if !val.is_empty() && schedule.every.is_some_and(|every| step % every == 0 || step == total) {
            after = Some(validate_into(trainer, val, &mut metrics)?);
        }
        folder.metrics.log(step, &metrics)?;

        let left = started.elapsed().as_secs_f64() / step as f64 * (total - step) as f64;
        report::step(step, total, &metrics, (step < total).then_some(left));
        bar.say(format!("{} left", duration(left)));
        bar.set(step);
        if ["min", "max"].iter().all(|end| metrics.get(&format!("critic/advantages/{end}")) == Some(0.0)) {
            steps_without_signal += 1;
            if steps_without_signal.is_power_of_two() {
                console::warn(format!(
                    "step {step} had no signal: no response did better than another. Try a larger rollout.n, easier prompts or another reward"
                ));
            }
        }
    }
    report::before_and_after(before.as_ref(), after.as_ref());
    Ok(())
}

fn validate_into(trainer: &mut Trainer, examples: &[Example], metrics: &mut Metrics) -> Result<Validation> {
    let started = Instant::now();
    let validation =
        validate(&trainer.actor.model, examples, &mut trainer.rewards, trainer.settings, trainer.tokenizer)?;
    metrics.extend(validation.metrics.clone());
    metrics.set("timing_s/testing", started.elapsed().as_secs_f64());
    Ok(validation)
}

fn export(trainer: Trainer, base: &str, folder: &RunFolder) -> Result<()> {
    let Trainer { settings, tokenizer, actor, critic, .. } = trainer;
    let dtype = match settings.model.export_dtype {
        Precision::Float32 => DType::F32,
        Precision::Bfloat16 => DType::BF16,
        Precision::Float16 => DType::F16,
    };
    let critic =
        critic.map(|critic| (critic, "critic", "critic_adapter", settings.critic.path.as_deref().unwrap_or(base)));
    for (learner, name, adapter, base) in critic.into_iter().chain([(actor, folder::MODEL, "adapter", base)]) {
        let model = learner.finish()?;
        if settings.model.lora_rank > 0 {
            folder.export(adapter, |path| model.save_adapter(path, base))?;
        }
        folder.export(name, |path| model.save(path, dtype).and_then(|()| tokenizer.copy_to(path)))?;
    }
    Ok(())
}
