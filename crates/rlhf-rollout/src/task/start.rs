//! Starts the task that the settings name.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rlhf_data::read_text;
use rlhf_rewards::split_function_spec;
use rlhf_serve::{EpisodeLimits, ServiceConfig, server};
use rlhf_settings::Settings;
use rlhf_track::console;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Task;
use super::agent::Agent;
use super::runner::{EpisodeRunner, TaskKind};
use super::template_check::check_template;
use super::tool_loop::ToolLoop;
use super::workers::TaskWorkerPool;
use crate::tool_catalog::{EnvironmentClass, ToolCatalog};

/// The environment variables that hold rlhf's own credentials.
const CREDENTIAL_VARIABLES: [&str; 7] = [
    "RLHF_API_KEY",
    "RLHF_JUDGE_API_KEY",
    "RLHF_REWARD_TOKEN",
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "WANDB_API_KEY",
    "SWANLAB_API_KEY",
];
const SCRIPT_EXTENSIONS: [&str; 6] = ["py", "sh", "js", "mjs", "ts", "rb"];

/// Python's description of the code that it imported.
#[derive(Default, Deserialize)]
#[serde(default)]
struct TaskDescription {
    /// The JSON schemas of the tools that belong to no environment.
    tools: Vec<Value>,
    environments: BTreeMap<String, EnvironmentClass>,
    runs_reward_function: bool,
    /// The files that define verl's tool classes.
    files: Vec<PathBuf>,
    /// The user's own modules that were imported.
    modules: Vec<PathBuf>,
}

impl Task {
    /// The paths in `settings` must be absolute.
    pub fn start(settings: &Settings, mut service_config: ServiceConfig) -> Result<Self> {
        let Settings { tools, environment, agent, rollout, data, model, .. } = settings;
        check_one_kind_of_task(settings)?;
        let paths = [&agent.path, &tools.path, &environment.path, &tools.verl_config, &tools.verl_functions];
        let mut files: Vec<PathBuf> = paths.into_iter().flatten().cloned().collect();
        let file_names = files.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join(" and ");
        let hidden_variables = credential_variables(settings);
        let (workers, description) = match &agent.command {
            Some(command) => {
                files.extend(scripts_in(command));
                (None, TaskDescription::default())
            }
            None => {
                let (workers, description) = start_workers(settings, &file_names, &hidden_variables)
                    .with_context(|| format!("cannot load {file_names}"))?;
                (Some(workers), description)
            }
        };
        files.extend(description.files);
        files.extend(description.modules);

        let runtime = server::runtime()?;
        let max_turns = rollout.max_turns.unwrap_or(usize::MAX);
        let is_agent = agent.path.is_some() || agent.command.is_some();
        let (kind, notes) = if is_agent {
            let note = agent_note(agent.command.as_ref().unwrap_or(&file_names), &service_config);
            let model_name = model.path.as_deref().unwrap_or_default();
            let agent = Agent::start(agent.command.clone(), hidden_variables, model_name, &runtime)?;
            (TaskKind::Agent(agent), vec![note])
        } else {
            let catalog = ToolCatalog {
                tools: description.tools,
                environments: description.environments,
                settings: tools.clone(),
            };
            let tool_loop = ToolLoop {
                catalog: Arc::new(catalog),
                runs_reward_function: description.runs_reward_function,
                max_turns,
            };
            let notes = check_template(&tool_loop, &mut service_config)?;
            (TaskKind::Tools(tool_loop), notes)
        };
        let limits = EpisodeLimits {
            max_prompt_length: data.max_prompt_length,
            max_response_length: data.max_response_length,
            max_sequence_length: service_config
                .max_sequence_length
                .min(data.max_prompt_length + data.max_response_length),
            max_turns,
            allows_concurrent_requests: is_agent,
        };
        Ok(Self {
            runner: Arc::new(EpisodeRunner { kind, workers }),
            service_config,
            limits,
            timeout: Duration::from_secs_f64(rollout.timeout),
            max_concurrent_episodes: rollout.max_episodes,
            files,
            notes,
            runtime,
        })
    }
}

fn check_one_kind_of_task(settings: &Settings) -> Result<()> {
    let Settings { tools, environment, agent, .. } = settings;
    let has_trl_tools = tools.path.is_some() || environment.path.is_some();
    let kinds = [agent.path.is_some(), agent.command.is_some(), tools.are_verls(), has_trl_tools];
    ensure!(
        kinds.iter().filter(|&&is_set| is_set).count() == 1,
        "a run can use only one of agent.path, agent.command, verl's tools, or tools.path and environment.path; \
         leave the others out"
    );
    Ok(())
}

fn agent_note(name: &str, config: &ServiceConfig) -> String {
    match &config.tool_call_format {
        Ok(format) => format!("agent: {name}; any calls are read as {}", format.name),
        Err(reason) => format!("agent: {name}; a request with tools will be rejected, since {reason}"),
    }
}

/// Returns the names of the environment variables that tools and agents must not inherit, because they run what the
/// model writes.
fn credential_variables(settings: &Settings) -> Vec<String> {
    let mut names = Vec::from(CREDENTIAL_VARIABLES.map(String::from));
    for (name, _) in std::env::vars_os() {
        if let Some(name) = name.to_str()
            && name.starts_with("RLHF_SECRET_")
        {
            names.push(name.into());
        }
    }
    names.extend(settings.reward.judge.key_env.clone());
    names
}

/// Returns the words of a shell command that are paths of scripts.
fn scripts_in(command: &str) -> impl Iterator<Item = PathBuf> {
    let is_script = |path: &PathBuf| {
        let extension = path.extension().unwrap_or_default();
        path.is_file() && SCRIPT_EXTENSIONS.iter().any(|known| extension == *known)
    };
    command.split([' ', '"', '\'', ';']).map(PathBuf::from).filter(is_script)
}

/// Imports the user's code in the process that workers are forked from. `file_names` is for messages.
fn start_workers(
    settings: &Settings,
    file_names: &str,
    hidden_variables: &[String],
) -> Result<(TaskWorkerPool, TaskDescription)> {
    let Settings { tools, environment, agent, rollout, reward, .. } = settings;
    let function = &reward.function;
    // A reward function can run in the environments' workers only if it is the only one that the settings name.
    let mut reward_path = None;
    let mut reward_name = function.name.first().cloned().unwrap_or_default();
    if let ([spec], [_]) = (&function.path[..], &function.name[..]) {
        let (path, name_in_spec) = split_function_spec(spec);
        reward_path = Some(path);
        reward_name = name_in_spec.unwrap_or(reward_name);
    }
    let setup = json!({
        "agent": agent.path,
        "tools": tools.path,
        "environment": environment.path,
        "verl_config": tools.verl_config,
        "verl_tools": tools.verl_config.as_deref().map(read_verl_tool_config).transpose()?,
        "verl_functions": tools.verl_functions,
        "reward": {"path": reward_path, "name": reward_name, "kwargs": function.kwargs},
    });
    let python = rollout.python.as_deref().or(function.python.as_deref());
    let import_timeout = Duration::from_secs_f64(function.import_timeout);
    let on_slow = || console::note(format!("Waiting for {file_names} to be imported"));
    let (workers, description) = TaskWorkerPool::start(python, hidden_variables, &setup, import_timeout, on_slow)?;
    Ok((workers, serde_json::from_value(description)?))
}

/// Returns the `tools` list of verl's YAML file.
fn read_verl_tool_config(path: &Path) -> Result<Value> {
    let text = read_text(path)?;
    ensure!(
        !text.contains("${"),
        "it refers to a variable with ${{…}}, which is not resolved in a file of tools; write the value"
    );
    let config: Value = serde_saphyr::from_str(&text).context("it is not valid YAML")?;
    let is_valid =
        config["tools"].as_array().is_some_and(|tools| tools.iter().all(|tool| tool["class_name"].is_string()));
    ensure!(is_valid, "it needs `tools`, a list in which each has a `class_name`");
    Ok(config["tools"].clone())
}
