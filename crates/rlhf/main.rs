//! The `rlhf` binary: parses the command line, joins the ranks, and runs the command.

mod cli;
mod commands;
mod handover;
mod ranks;

use std::num::NonZeroU16;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::{CommandFactory, Parser};
use rlhf_dist::World;
use rlhf_kernels::allocator::{self, Allocator};
use rlhf_run::device;
use rlhf_settings::{Inputs, Objective, settings_table, verl_tables};
use rlhf_track::console;

use crate::cli::{Cli, Command, TrainArgs};
use crate::commands::{ablate, data, doctor, eval, plan, plugin, report, rollout, serve, train};

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

fn main() -> ExitCode {
    allocator::keep_freed_memory();
    rlhf_host::on_fatal(plugin::end_process);
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error) if error.use_stderr() => cli::with_trl_hint(error).exit(),
        Err(help) => {
            console::record_write_result(help.print());
            return ranks::leave(World::default(), Ok(()));
        }
    };
    let world = match join_ranks(&command) {
        Ok(world) => world,
        Err(error) => return ranks::leave(World::default(), Err(error)),
    };
    // The command runs inside rayon's pool, so that starting a kernel needs no hand-over between threads.
    let outcome = ranks::share_node(world).and_then(|()| rayon::scope(|_| run(command, world)));
    ranks::leave(world, outcome.map_err(device::advise))
}

/// A command that runs a model first hands over to the CUDA build, if there is one, and then joins its ranks.
fn join_ranks(command: &Command) -> Result<World> {
    match command {
        Command::Train(TrainArgs { settings, .. })
        | Command::Sft(TrainArgs { settings, .. })
        | Command::Reward(TrainArgs { settings, .. })
        | Command::Dpo(TrainArgs { settings, .. })
        | Command::Distill(TrainArgs { settings, .. })
        | Command::Rollout { settings, .. }
        | Command::Eval { settings, .. }
        | Command::Ablate { settings, .. } => {
            handover::to_cuda()?;
            ranks::join(settings.ranks)
        }
        Command::Doctor(arguments) if arguments.worker.is_none() => {
            handover::to_cuda()?;
            ranks::join(arguments.ranks)
        }
        Command::Plan { .. } | Command::Serve { .. } | Command::Chat { .. } => {
            handover::to_cuda()?;
            Ok(World::default())
        }
        _ => Ok(World::default()),
    }
}

fn run(command: Command, world: World) -> Result<()> {
    match command {
        Command::Train(arguments) => run_training(arguments, None, world),
        Command::Sft(arguments) => run_training(arguments, Some(Objective::Sft), world),
        Command::Reward(arguments) => run_training(arguments, Some(Objective::Reward), world),
        Command::Dpo(arguments) => run_training(arguments, Some(Objective::Dpo), world),
        Command::Distill(arguments) => run_training(arguments, Some(Objective::Distill), world),
        Command::Rollout { settings, out } => rollout::rollout(&settings.into_inputs()?, &out, world),
        Command::Eval { settings, json } => eval::eval(&settings.into_inputs()?, json, world),
        Command::Serve { settings, .. } | Command::Chat { settings, .. } if settings.ranks > NonZeroU16::new(1) => {
            bail!("a model is served by one process; leave --ranks out")
        }
        Command::Serve { settings, host, port } => serve::serve(&settings.into_inputs()?, &host, port),
        Command::Chat { settings, prompt } => serve::chat(&settings.into_inputs()?, prompt),
        Command::Ablate { settings, vary, seeds, out } => {
            ablate::ablate(&settings.into_inputs()?, &vary, seeds.get().into(), &out, world)
        }
        Command::Plan { settings, arguments } => {
            let ranks = settings.ranks;
            plan::predict(&settings.into_inputs()?, ranks, &arguments)
        }
        Command::Report { runs, out } => report::report(&runs, &out),
        Command::Plugin(command) => plugin::run(command),
        Command::Data(command) => data::run(command),
        Command::Doctor(arguments) => doctor::run(&arguments, world),
        Command::Settings { words, verl } => {
            let table = if verl { verl_tables(&words)? } else { settings_table(&words)? };
            console::result(table.trim_end());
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

/// With no `objective`, the settings choose it, and the default is PPO.
fn run_training(arguments: TrainArgs, objective: Option<Objective>, world: World) -> Result<()> {
    let inputs = Inputs { objective, out: arguments.out, ..arguments.settings.into_inputs()? };
    if arguments.dry_run { train::dry_run(&inputs, world) } else { train::train(&inputs, world) }
}
