//! The command line, and its help.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Args, Parser, Subcommand};
use rlhf_settings::{Inputs, trl_equivalent};

use crate::commands::{self, data, doctor, plugin};

/// Reinforcement learning on language models: verl's PPO recipe in one binary
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

const EXAMPLES: &str = "\
Examples:
  rlhf train --plugin gae --plugin low_var_kl        the demo
  rlhf train model.path=Qwen/Qwen2.5-0.5B-Instruct data.train_files=train.parquet --plugin grpo rollout.n=8
  rlhf ablate --vary advantage=gae,grpo,rloo --seeds 3 --out runs/estimators
  rlhf eval runs/first";

const TRAIN_HELP: &str = "\
The settings that most runs need:
  model.path=NAME                a hub name, or the folder of a model, an adapter or a run
  data.train_files=FILE          the prompts: JSONL, CSV, Parquet, or a hub dataset
  data.val_files=FILE            held-out prompts, which are scored before and after training
  reward.function.path=FILE.py   your reward function, in verl's or TRL's form
  data.batch_size=N              prompts in a step
  data.max_response_length=N     the most tokens in a response
  rollout.n=N                    responses to each prompt; `--plugin grpo` compares them
  actor.lr=RATE                  the learning rate
  model.lora_rank=N              train LoRA adapters of this rank, instead of every weight
  trainer.steps=N                the length of the run

Examples:
  rlhf train --plugin gae --plugin low_var_kl
  rlhf train examples/gsm8k-ppo.yaml --dry-run
  rlhf train model.path=Qwen/Qwen2.5-0.5B-Instruct data.train_files=train.csv reward.function.path=reward.py --out runs/mine
  rlhf train examples/gsm8k-grpo.yaml --ranks 4 --plugin fsdp

`rlhf settings WORD` searches all the settings, and `rlhf plugin list` lists the plugins.";

#[derive(Subcommand)]
pub enum Command {
    /// Train a model with PPO, GRPO or another RL algorithm, online or offline; with no model and no data, run the demo
    #[command(after_help = TRAIN_HELP)]
    Train(TrainArgs),
    /// Supervised fine-tuning on demonstrations: `messages`, `prompt` and `completion`, or `text`
    #[command(after_help = "Example:\n  rlhf sft model.path=Qwen/Qwen2.5-0.5B data.train_files=chats.jsonl")]
    Sft(TrainArgs),
    /// Train a reward model on preference pairs: `chosen` and `rejected`
    #[command(after_help = "Example:\n  rlhf reward model.path=runs/sft/model data.train_files=pairs.jsonl")]
    Reward(TrainArgs),
    /// Train a model on preference pairs, with DPO or another preference loss
    #[command(after_help = "Example:\n  rlhf dpo model.path=runs/sft/model data.train_files=pairs.jsonl --plugin ipo")]
    Dpo(TrainArgs),
    /// Distil a teacher into a student, on the student's own samples or on stored responses
    #[command(after_help = "Example:\n  rlhf distill model.path=SMALL teacher.path=LARGE data.train_files=train.csv")]
    Distill(TrainArgs),
    /// Sample and score responses to every training prompt, and store them as trajectories
    #[command(after_help = "Example:\n  rlhf rollout rollout.n=4 data.train_max_samples=80 --out samples.parquet")]
    Rollout {
        #[command(flatten)]
        settings: SettingsArgs,
        /// The file to write
        #[arg(long, value_name = "FILE.parquet")]
        out: PathBuf,
    },
    /// Score a model, or the model that a run trained, on the validation data
    #[command(after_help = "Example:\n  rlhf eval runs/first val.n=8 val.temperature=1")]
    Eval {
        #[command(flatten)]
        settings: SettingsArgs,
        /// Print the metrics as one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Serve a model, an adapter or a run's folder through an OpenAI-compatible API
    #[command(after_help = "Example:\n  rlhf serve runs/first --port 8000")]
    Serve {
        #[command(flatten)]
        settings: SettingsArgs,
        /// The address to listen on. Any address but loopback needs an API key in RLHF_API_KEY
        #[arg(long, default_value = "127.0.0.1")]
        host: String,
        /// The port to listen on; 0 picks a free one
        #[arg(long, default_value = "8000")]
        port: u16,
    },
    /// Chat with a model in the terminal; each line is one turn
    #[command(after_help = "Example:\n  rlhf chat runs/first --prompt 'What is 17 + 25?'")]
    Chat {
        #[command(flatten)]
        settings: SettingsArgs,
        /// Answer this one prompt, and exit
        #[arg(long, value_name = "TEXT")]
        prompt: Option<String>,
    },
    /// Train every combination of some plugins or settings, over several seeds, and compare them
    #[command(
        after_help = "Example:\n  rlhf ablate --vary advantage=gae,grpo --vary actor.lr=1e-5,2e-5 --seeds 3 --out runs/sweep"
    )]
    Ablate {
        #[command(flatten)]
        settings: SettingsArgs,
        /// A kind of plugin or a setting, and its values, as in advantage=gae,grpo or actor.lr=1e-5,2e-5
        #[arg(long, value_name = "NAME=A,B...", required = true)]
        vary: Vec<String>,
        /// The number of runs of each variant; their seeds count up from the setting `seed`
        #[arg(long, value_name = "N", default_value = "1")]
        seeds: NonZeroU16,
        /// The folder for the runs, summary.csv and report.html
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Predict each rank's memory, traffic and time on a cluster that you describe, and recommend its parallelism
    #[command(
        after_help = "Example:\n  rlhf plan model.path=Qwen/Qwen2.5-7B-Instruct --plugin fsdp --ranks 8 trainer.memory_gb=80"
    )]
    Plan {
        #[command(flatten)]
        settings: SettingsArgs,
        #[command(flatten)]
        arguments: commands::plan::Arguments,
    },
    /// Plot one or more runs on one self-contained HTML page
    #[command(after_help = "Example:\n  rlhf report runs/first runs/second --out both.html")]
    Report {
        #[arg(value_name = "RUN_DIR", required = true)]
        runs: Vec<PathBuf>,
        /// The page to write
        #[arg(long, value_name = "FILE.html")]
        out: PathBuf,
    },
    /// List, describe, write and check plugins
    #[command(subcommand)]
    Plugin(plugin::Command),
    /// Show how a data file is read, or prepare GSM8K
    #[command(subcommand)]
    Data(data::Command),
    /// Show the devices, MPI and Python, and check each fast kernel against its reference
    #[command(after_help = doctor::EXAMPLES)]
    Doctor(doctor::Arguments),
    /// List the settings with their defaults, or search them
    #[command(after_help = "Examples:\n  rlhf settings lora\n  rlhf settings learning_rate\n  rlhf settings --verl kl")]
    Settings {
        /// List only the settings that match all these words, by name, by description, or by verl's or TRL's name
        #[arg(value_name = "WORD")]
        words: Vec<String>,
        /// List verl's keys instead, with what each does here
        #[arg(long)]
        verl: bool,
    },
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(rlhf completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct TrainArgs {
    #[command(flatten)]
    pub settings: SettingsArgs,
    /// The run's folder. If it holds this run, training resumes from its newest checkpoint [default: a new folder in runs/]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Check the settings and the data, print the resolved settings, and load no weights
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct SettingsArgs {
    /// A YAML file of settings, and KEY=VALUE settings that override it. verl's keys work too
    #[arg(value_name = "CONFIG.yaml | KEY=VALUE")]
    arguments: Vec<String>,
    /// A plugin to use: NAME, or the path of a library or a Python file, optionally followed by :key=value,...
    #[arg(long = "plugin", value_name = "SPEC")]
    plugins: Vec<String>,
    /// Start this many ranks on this machine, with mpirun. For `plan`, the world size of the described cluster
    #[arg(long, value_name = "N")]
    pub ranks: Option<NonZeroU16>,
    /// verl's scripts pass these two flags to Hydra. Only verl's own default configs can be named
    #[arg(long, hide = true, value_parser = ["config", "./config"])]
    config_path: Option<String>,
    #[arg(long, hide = true)]
    config_name: Option<String>,
}

impl SettingsArgs {
    pub fn into_inputs(mut self) -> Result<Inputs> {
        match self.config_name.as_deref().map(|name| name.trim_end_matches(".yaml")) {
            None | Some("ppo_trainer") => {}
            Some("ppo_megatron_trainer") => self.arguments.insert(0, "model_engine=megatron".into()),
            Some(other) => bail!("--config-name={other} is none of verl's own; give your YAML file as an argument"),
        }
        let is_file = |argument: &String| !argument.contains('=') || Path::new(argument).exists();
        let (files, overrides): (Vec<String>, _) = self.arguments.into_iter().partition(is_file);
        for file in &files {
            ensure!(Path::new(file).exists(), "`{file}` is neither a config file that exists nor a KEY=VALUE setting");
        }
        ensure!(files.len() <= 1, "give one config file, not {}", files.join(" and "));
        Ok(Inputs { file: files.first().map(Into::into), overrides, plugins: self.plugins, ..Inputs::default() })
    }
}

/// TRL's scripts take their settings as flags, such as `--learning_rate`. This adds what to write here instead.
pub fn with_trl_hint(mut error: clap::Error) -> clap::Error {
    if error.kind() == ErrorKind::UnknownArgument
        && let Some(ContextValue::String(flag)) = error.get(ContextKind::InvalidArg)
        && let Some(ours) = trl_equivalent(flag.trim_start_matches('-'))
    {
        let tip = format!("that is TRL's name; use {ours}. Settings are written as KEY=VALUE");
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}
