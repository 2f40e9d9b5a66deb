//! Starts the task that the settings name.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rlhf_data::read_text;
use rlhf_process::python::Interpreter;
use rlhf_rewards::split_function_spec;
use rlhf_serve::{EpisodeLimits, ServiceConfig, server};
use rlhf_settings::Settings;
use rlhf_track::console;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Task;
use super::agent::{Agent, NO_TELEMETRY};
use super::reference::{ModelLoader, ReferenceModel};
use super::runner::{EpisodeRunner, TaskKind};
use super::template_check::check_template;
use super::tool_loop::ToolLoop;
use super::workers::TaskWorkerPool;
use crate::python::TASK_PROGRAM;
use crate::row_generator::{RowCounts, RowGenerator};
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
    /// The numbers of rows of a named environment.
    rows: Option<RowCounts>,
    /// How many episodes the environment's server accepts concurrently.
    max_episodes: Option<usize>,
}

impl Task {
    /// The paths in `settings` must be absolute.
    pub fn start(settings: &Settings, mut service_config: ServiceConfig, reference: ModelLoader) -> Result<Self> {
        let Settings { tools, environment, agent, rollout, data, model, .. } = settings;
        check_one_kind_of_task(settings)?;
        let paths =
            [&agent.path, &tools.path, &tools.mcp, &environment.path, &tools.verl_config, &tools.verl_functions];
        let mut files: Vec<PathBuf> = paths.into_iter().flatten().cloned().collect();
        let file_names = files
            .iter()
            .map(|file| file.display().to_string())
            .chain(environment.id.clone())
            .collect::<Vec<_>>()
            .join(" and ");
        let mut rows = None;
        let (workers, description) = match &agent.command {
            Some(command) => {
                files.extend(scripts_in(command));
                (None, TaskDescription::default())
            }
            None => {
                let setup = task_setup(settings).with_context(|| format!("cannot load {file_names}"))?;
                let (process, description) = import_user_code(settings, &setup, &file_names)?;
                let description: TaskDescription = serde_json::from_value(description)?;
                if let Some((id, counts)) = environment.id.clone().zip(description.rows) {
                    rows = Some(RowGenerator::new(id, process.clone(), counts, settings));
                }
                (Some(TaskWorkerPool::new(process)?), description)
            }
        };
        files.extend(description.files);
        files.extend(description.modules);

        let runtime = server::runtime()?;
        let max_turns = rollout.max_turns.unwrap_or(usize::MAX);
        let is_agent = settings.has_agent();
        let max_sequence_length =
            service_config.max_sequence_length.min(data.max_prompt_length + data.max_response_length);
        let max_concurrent_episodes = rollout.max_episodes.min(description.max_episodes.unwrap_or(usize::MAX));
        let (kind, notes) = if is_agent {
            let note = agent_note(agent.command.as_ref().unwrap_or(&file_names), &service_config);
            let model_name = model.path.as_deref().unwrap_or_default();
            // The reference model's own replies do not count against the episode's tokens, so it gets room for them.
            let longest = service_config.max_sequence_length.min(max_sequence_length + data.max_response_length);
            let reference = ReferenceModel::start(reference, service_config.clone(), longest, max_concurrent_episodes)?;
            let agent =
                Agent::start(agent.command.clone(), credential_variables(settings), model_name, reference, &runtime)?;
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
            max_sequence_length,
            max_turns,
            allows_concurrent_requests: is_agent,
        };
        Ok(Self {
            runner: Arc::new(EpisodeRunner { kind, workers }),
            service_config,
            limits,
            timeout: Duration::from_secs_f64(rollout.timeout),
            max_concurrent_episodes,
            rows,
            files,
            notes,
            runtime,
        })
    }
}

fn check_one_kind_of_task(settings: &Settings) -> Result<()> {
    let Settings { tools, environment, agent, .. } = settings;
    ensure!(
        environment.path.is_none() || environment.id.is_none(),
        "environment.path and environment.id are both set; leave one out"
    );
    let has_environment = environment.path.is_some() || (environment.id.is_some() && !environment.is_agent());
    let has_trl_tools = tools.path.is_some() || tools.mcp.is_some() || has_environment;
    let kinds =
        [agent.path.is_some(), agent.command.is_some(), environment.is_agent(), tools.are_verls(), has_trl_tools];
    ensure!(
        kinds.iter().filter(|&&is_set| is_set).count() == 1,
        "a run can use only one of agent.path, agent.command, an environment of verifiers or OpenEnv, verl's tools, or \
         tools.path, tools.mcp and another environment; leave the others out"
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

/// Starts `rlhf_task.py` on the code that `setup` names, which messages call `name`. Returns the process and its
/// description of that code.
pub fn import_user_code(settings: &Settings, setup: &Value, name: &str) -> Result<(Arc<Mutex<Interpreter>>, Value)> {
    let function = &settings.reward.function;
    let import = || {
        let python = settings.rollout.python.as_deref().or(function.python.as_deref());
        let mut process = Interpreter::start_without_variables(python, TASK_PROGRAM, &credential_variables(settings))
            .context("it needs Python; install it, or set rollout.python")?;
        let on_slow = || console::note(format!("Waiting for {name} to be imported"));
        let description = process.import_user_code(setup, Duration::from_secs_f64(function.import_timeout), on_slow)?;
        anyhow::Ok((Arc::new(Mutex::new(process)), description))
    };
    import().with_context(|| format!("cannot load {name}"))
}

/// Describes the task to `rlhf_task.py`.
fn task_setup(settings: &Settings) -> Result<Value> {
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
    let mcp = tools.mcp.as_deref().map(|path| anyhow::Ok(serde_json::from_str::<Value>(&read_text(path)?)?));
    Ok(json!({
        "agent": agent.path,
        "tools": tools.path,
        "mcp": mcp.transpose().context("tools.mcp is not valid JSON")?,
        "environment": environment.path,
        "environment_id": environment.id,
        "environment_args": environment.args,
        "has_system_prompt": settings.data.system_prompt.is_some(),
        "max_episodes": rollout.max_episodes,
        "variables": Value::from_iter(NO_TELEMETRY),
        "verl_config": tools.verl_config,
        "verl_tools": tools.verl_config.as_deref().map(read_verl_tool_config).transpose()?,
        "verl_functions": tools.verl_functions,
        "reward": {"path": reward_path, "name": reward_name, "kwargs": function.kwargs},
    }))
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
