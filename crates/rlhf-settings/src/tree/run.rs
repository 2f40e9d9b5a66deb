//! The settings of a run's length, folder, logs and checkpoints.

use std::path::PathBuf;

use super::RewardManager;
use super::declare::{Applies, EVERY_COMMAND, RunView, only_if, section};
use crate::value::{AT_LEAST_1, NOT_NEGATIVE, POSITIVE};

/// verl's defaults for `trainer.project` and `trainer.experiment`.
pub const PROJECT: &str = "verl_examples";
pub const EXPERIMENT: &str = "gsm8k";

section! {
    Checkpoint {
        /// Save a checkpoint every this many steps. A run also saves when it is stopped, and at its end.
        every: Option<usize> = None;
        /// Also save whenever this many minutes have passed, and keep the newest such checkpoint. 0 turns this off.
        minutes: f64 = 30.0 => NOT_NEGATIVE;
        /// Save a checkpoint after the last step, so that the run can be trained for longer.
        at_end: bool = true;
        /// Keep only this many of the newest checkpoints.
        keep: Option<usize> = None => AT_LEAST_1;
        /// Also save and keep the step at which this validation metric is highest. `core` is the mean of the
        /// `val-core` metrics.
        best: Option<String> = None;
        /// Resume from the newest checkpoint in the run's folder. If false, a folder that holds a run is refused.
        #[on_resume(NotStored)]
        resume: bool = true;
        /// Resume a run even though its reward, tool, agent or plugin code has changed.
        #[on_resume(NotStored)]
        allow_changed_code: bool = false;
        /// Resume from this checkpoint folder, which may belong to another run.
        #[on_resume(NotStored)]
        resume_from: Option<PathBuf> = None;
    }
}

section! {
    Trainer {
        /// The number of epochs over the training data. If only `trainer.steps` is set, there is no limit on epochs.
        epochs: Option<usize> = Some(30) => AT_LEAST_1;
        /// The number of training steps. If `trainer.epochs` is set too, the run ends at whichever comes first.
        steps: Option<usize> = None => AT_LEAST_1;
        /// The run's output folder, the same as `--out`. By default it is a new folder under `runs/`.
        #[on_resume(NotStored)]
        out: Option<PathBuf> = None;
        /// Where to log each step besides `metrics.jsonl`: any of `console`, `wandb`, `tensorboard` and `swanlab`.
        logger: Vec<String> = vec!["console".into()];
        /// The project's name in W&B or SwanLab. As in verl, the default output folder is then
        /// `checkpoints/PROJECT/EXPERIMENT`.
        #[applies(run_names)]
        project: Option<String> = None;
        /// The run's name in W&B or SwanLab; see `trainer.project`.
        #[applies(run_names)]
        experiment: Option<String> = None;
        /// The memory that each rank or its GPU may use, in GB. A job that is estimated to need more is refused. By
        /// default it is the rank's share of the available memory.
        #[used_by(EVERY_COMMAND)]
        #[on_resume(NotStored)]
        memory_gb: Option<f64> = None => POSITIVE;
        /// End the job if an NCCL collective or a GPU kernel's self-check takes this many seconds, or if a rank does
        /// not respond for that long.
        #[used_by(EVERY_COMMAND)]
        hang_timeout: usize = 600 => AT_LEAST_1;
    }
}

/// The names choose the default folder, label tracked runs, and are passed to reward functions by verl's GDPO manager.
fn run_names(run: &RunView) -> Applies {
    let is_passed_to_rewards = run.settings.reward.function.manager == RewardManager::Gdpo;
    let names_folder = run.settings.trainer.out.is_none();
    only_if(names_folder || run.facts.has_remote_tracker || is_passed_to_rewards, "the run's folder is named")
}
