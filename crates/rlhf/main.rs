//! The `rlhf` command line.

mod checkpoint;
mod commands;
mod folder;
mod handover;
mod memory;
mod plan;
mod ranks;
mod run;
mod samples;
mod trainer;
mod validation;

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::{Args, CommandFactory, Parser, Subcommand};
use rlhf_dist::World;
use rlhf_kernels::allocator::{self, Allocator};
use rlhf_settings::{Inputs, Objective, reference, verl_reference};
use rlhf_track::{console, report};

use crate::commands::{ablate, data, doctor, eval, plugin, rollout, serve, train};
use crate::plan::device;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// Reinforcement learning on language models: verl's PPO recipe in one binary
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  rlhf train --plugin gae --plugin low_var_kl        the demo
  rlhf train model.path=Qwen/Qwen2.5-0.5B-Instruct data.train_files=train.parquet --plugin grpo rollout.n=8
  rlhf ablate --vary advantage=gae,grpo,rloo --seeds 3 --out runs/estimators
  rlhf eval runs/first";

const TRAIN_EXAMPLES: &str = "\
Examples:
  rlhf train --plugin gae --plugin low_var_kl
  rlhf train examples/gsm8k-ppo.yaml --dry-run
  rlhf train model.path=Qwen/Qwen2.5-0.5B-Instruct data.train_files=train.csv reward.function.path=reward.py --out runs/mine
  rlhf train examples/gsm8k-grpo.yaml --ranks 4 --plugin fsdp

`rlhf settings` lists every KEY, and `rlhf plugin list` every plugin.";

#[derive(Subcommand)]
enum Command {
    /// Train a model, on its own samples or on stored trajectories; with no model and no data, run the demo
    #[command(after_help = TRAIN_EXAMPLES)]
    Train(TrainArgs),
    /// Fine-tune a model on demonstrations: `messages`, `prompt` and `completion`, or `text`
    #[command(after_help = "Example:\n  rlhf sft model.path=Qwen/Qwen2.5-0.5B data.train_files=chats.jsonl")]
    Sft(TrainArgs),
    /// Train a reward model on pairs: `chosen` and `rejected`
    #[command(after_help = "Example:\n  rlhf reward model.path=runs/sft/model data.train_files=pairs.jsonl")]
    Reward(TrainArgs),
    /// Train a model on pairs, with DPO or another preference loss
    #[command(after_help = "Example:\n  rlhf dpo model.path=runs/sft/model data.train_files=pairs.jsonl --plugin ipo")]
    Dpo(TrainArgs),
    /// Train a model towards a teacher's distribution, on its own samples or on stored responses
    #[command(after_help = "Example:\n  rlhf distill model.path=SMALL teacher.path=LARGE data.train_files=train.csv")]
    Distill(TrainArgs),
    /// Sample and score every training prompt, and store the trajectories
    #[command(after_help = "Example:\n  rlhf rollout rollout.n=4 data.train_max_samples=80 --out samples.parquet")]
    Rollout {
        #[command(flatten)]
        settings: SettingsArgs,
        /// The file to write
        #[arg(long, value_name = "FILE.parquet")]
        out: PathBuf,
    },
    /// Score a model on the validation data; given a run's folder, the model that it trained
    #[command(after_help = "Example:\n  rlhf eval runs/first val.n=8 val.temperature=1")]
    Eval {
        #[command(flatten)]
        settings: SettingsArgs,
        /// Print the metrics as one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Serve a model, an adapter or a run's folder through OpenAI's API
    #[command(after_help = "Example:\n  rlhf serve runs/first --port 8000")]
    Serve {
        #[command(flatten)]
        settings: SettingsArgs,
        /// The address to listen on. Any but loopback needs a key, in RLHF_API_KEY
        #[arg(long, default_value = "127.0.0.1")]
        host: String,
        /// 0 takes any that is free
        #[arg(long, default_value = "8000")]
        port: u16,
    },
    /// Talk to a model in the terminal, a line for each turn
    #[command(after_help = "Example:\n  rlhf chat runs/first --prompt 'What is 17 + 25?'")]
    Chat {
        #[command(flatten)]
        settings: SettingsArgs,
        /// Answer this, and end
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
        /// Runs of each variant, with seeds counted up from `seed`
        #[arg(long, value_name = "N", default_value = "1")]
        seeds: NonZeroU16,
        /// The folder for the runs, summary.csv and report.html
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Predict each rank's memory, traffic and time on a cluster that need not exist, and recommend a layout
    #[command(
        after_help = "Example:\n  rlhf plan model.path=Qwen/Qwen2.5-7B-Instruct --plugin fsdp --ranks 8 trainer.memory_gb=80"
    )]
    Plan {
        #[command(flatten)]
        settings: SettingsArgs,
        #[command(flatten)]
        arguments: commands::plan::Arguments,
    },
    /// Draw one or more runs on one self-contained page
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
    /// Show how a data file is understood, or prepare GSM8K
    #[command(subcommand)]
    Data(data::Command),
    /// Show the devices, MPI and Python, and check each fast kernel against its reference
    #[command(after_help = doctor::EXAMPLES)]
    Doctor(doctor::Arguments),
    /// List every setting, with its default
    Settings {
        /// List verl's keys instead, with what each does here
        #[arg(long)]
        verl: bool,
    },
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(rlhf completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
struct TrainArgs {
    #[command(flatten)]
    settings: SettingsArgs,
    /// The run's folder, from whose newest checkpoint it resumes [default: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Check the settings and the data, print the resolved settings, and load no weights
    #[arg(long)]
    dry_run: bool,
}

#[derive(Args)]
struct SettingsArgs {
    /// A YAML file of settings, and settings that override it, in our keys or verl's
    #[arg(value_name = "CONFIG.yaml | KEY=VALUE")]
    arguments: Vec<String>,
    /// A plugin to use: NAME, or the path of a library or a Python file, optionally followed by :key=value,...
    #[arg(long = "plugin", value_name = "SPEC")]
    plugins: Vec<String>,
    /// Run as this many processes, through the local mpirun; for `plan`, the ranks of the described cluster
    #[arg(long, value_name = "N")]
    ranks: Option<NonZeroU16>,
    /// Hydra's; only verl's own files of defaults can be named
    #[arg(long, hide = true, value_parser = ["config", "./config"])]
    config_path: Option<String>,
    #[arg(long, hide = true)]
    config_name: Option<String>,
}

impl SettingsArgs {
    fn into_inputs(mut self, out: Option<PathBuf>) -> Result<Inputs> {
        match self.config_name.as_deref().map(|name| name.trim_end_matches(".yaml")) {
            None | Some("ppo_trainer") => {}
            Some("ppo_megatron_trainer") => self.arguments.insert(0, "model_engine=megatron".into()),
            Some(other) => bail!("--config-name={other} is none of verl's own; give your YAML file as an argument"),
        }
        let is_file = |argument: &String| !argument.contains('=') || PathBuf::from(argument).exists();
        let (files, overrides): (Vec<String>, _) = self.arguments.into_iter().partition(is_file);
        for file in &files {
            ensure!(
                PathBuf::from(file).exists(),
                "`{file}` is neither a config file that exists nor a KEY=VALUE setting"
            );
        }
        ensure!(files.len() <= 1, "give one config file, not {}", files.join(" and "));
        Ok(Inputs { file: files.first().map(Into::into), overrides, plugins: self.plugins, out, ..Inputs::default() })
    }
}

fn run(command: Command, world: World) -> Result<()> {
    let train = |TrainArgs { settings, out, dry_run }, objective| {
        train::train(&Inputs { objective, ..settings.into_inputs(out)? }, dry_run, world)
    };
    match command {
        Command::Train(arguments) => train(arguments, None),
        Command::Sft(arguments) => train(arguments, Some(Objective::Sft)),
        Command::Reward(arguments) => train(arguments, Some(Objective::Reward)),
        Command::Dpo(arguments) => train(arguments, Some(Objective::Dpo)),
        Command::Distill(arguments) => train(arguments, Some(Objective::Distill)),
        Command::Rollout { settings, out } => rollout::rollout(&settings.into_inputs(None)?, &out, world),
        Command::Eval { settings, json } => eval::eval(&settings.into_inputs(None)?, json, world),
        Command::Serve { settings, .. } | Command::Chat { settings, .. } if settings.ranks > NonZeroU16::new(1) => {
            bail!("a model is served by one process; leave --ranks out")
        }
        Command::Serve { settings, host, port } => serve::serve(&settings.into_inputs(None)?, &host, port),
        Command::Chat { settings, prompt } => serve::chat(&settings.into_inputs(None)?, prompt),
        Command::Ablate { settings, vary, seeds, out } => {
            ablate::ablate(&settings.into_inputs(None)?, &vary, seeds.get().into(), &out, world)
        }
        Command::Plan { settings, arguments } => {
            let ranks = settings.ranks;
            commands::plan::predict(&settings.into_inputs(None)?, ranks, &arguments)
        }
        Command::Report { runs, out } => {
            let group = |run: &PathBuf| report::Group { label: run.display().to_string(), folders: vec![run.clone()] };
            let title = if let [run] = &runs[..] { run.display().to_string() } else { format!("{} runs", runs.len()) };
            folder::require_room_for_report(&runs, &out)?;
            report::write(&title, &runs.iter().map(group).collect::<Vec<_>>(), &out)?;
            console::result(format!("The report is in {}", out.display()));
            Ok(())
        }
        Command::Plugin(command) => plugin::run(command),
        Command::Data(command) => data::run(command),
        Command::Doctor(arguments) => doctor::run(&arguments, world),
        Command::Settings { verl } => {
            console::result(if verl { verl_reference() } else { reference() }.trim_end());
            Ok(())
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rlhf", &mut script);
            console::result(String::from_utf8_lossy(&script).trim_end());
            Ok(())
        }
    }
}

fn main() -> ExitCode {
    allocator::keep_freed_memory();
    rlhf_host::on_fatal(plugin::end_process);
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(usage) if usage.use_stderr() => usage.exit(),
        Err(help) => {
            console::note_written(help.print());
            return ranks::leave(World::default(), Ok(()));
        }
    };
    let joined = match &command {
        Command::Plan { .. } | Command::Serve { .. } | Command::Chat { .. } => {
            handover::to_cuda().map(|()| World::default())
        }
        Command::Train(TrainArgs { settings, .. })
        | Command::Sft(TrainArgs { settings, .. })
        | Command::Reward(TrainArgs { settings, .. })
        | Command::Dpo(TrainArgs { settings, .. })
        | Command::Distill(TrainArgs { settings, .. })
        | Command::Rollout { settings, .. }
        | Command::Eval { settings, .. }
        | Command::Ablate { settings, .. } => handover::to_cuda().and_then(|()| ranks::join(settings.ranks)),
        Command::Doctor(arguments) if arguments.worker.is_some() => Ok(World::default()),
        Command::Doctor(arguments) => handover::to_cuda().and_then(|()| ranks::join(arguments.ranks)),
        _ => Ok(World::default()),
    };
    let world = joined.as_ref().copied().unwrap_or_default();
    // Within rayon's pool, starting a kernel costs no hand-over between threads.
    let outcome = joined.and_then(ranks::share_host).and_then(|()| rayon::scope(|_| run(command, world)));
    ranks::leave(world, outcome.map_err(device::advise))
}
