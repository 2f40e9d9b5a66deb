//! Loads a task from the settings, and says whether the model suits it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rlhf_data::{CALL_FORMATS, TemplateInputs, read_text};
use rlhf_settings::Settings;
use rlhf_track::console;
use serde_json::{Value, json};

use super::agent::Agent;
use super::tools::{ToolLoop, Toolbox, name_of};
use super::workers::Workers;
use super::{Door, Players, Task};
use crate::completion::{Bounds, Rules};
use crate::rewards::split_function;
use crate::server;

impl Task {
    /// The settings' paths must be absolute.
    pub fn start(settings: &Settings, mut rules: Rules) -> Result<Self> {
        let Settings { tools, environment, agent, rollout, data, model, .. } = settings;
        let doors = [
            agent.path.is_some(),
            agent.command.is_some(),
            tools.are_verls(),
            tools.path.is_some() || environment.path.is_some(),
        ];
        ensure!(
            doors.iter().filter(|&&is_named| is_named).count() == 1,
            "a run has one of agent.path, agent.command, verl's tools, or tools.path and environment.path; \
             leave the others out"
        );
        let paths = [&agent.path, &tools.path, &environment.path, &tools.verl_config, &tools.verl_functions];
        let mut files: Vec<PathBuf> = paths.into_iter().flatten().cloned().collect();
        let names = files.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join(" and ");
        let withheld = own_keys(settings);
        files.extend(agent.command.iter().flat_map(|command| scripts_in(command)));
        let loaded = agent.command.is_none().then(|| load(settings, &names, &withheld)).transpose();
        let (workers, toolbox) = loaded.with_context(|| format!("cannot load {names}"))?.unzip();

        for file in toolbox.iter().flat_map(|toolbox| toolbox.files.iter().chain(&toolbox.modules)) {
            files.push(file.clone());
        }

        let runtime = server::runtime()?;
        let max_turns = rollout.max_turns.unwrap_or(usize::MAX);
        let (door, notes) = match toolbox.filter(|_| agent.path.is_none()) {
            Some(toolbox) => {
                let tools = ToolLoop { toolbox, settings: tools.clone(), max_turns };
                let notes = check_tools(&tools, &mut rules)?;
                (Door::Tools(tools), notes)
            }
            None => {
                let agents =
                    Agent::start(agent.command.clone(), withheld, model.path.as_deref().unwrap_or_default(), &runtime)?;
                let calls = match &rules.format {
                    Ok(format) => format!("any calls are read as {}", format.name),
                    Err(why) => format!("a request with tools will be refused, since {why}"),
                };
                (Door::Agent(agents), vec![format!("agent: {}; {calls}", agent.command.as_ref().unwrap_or(&names))])
            }
        };
        let prompt = data.max_prompt_length;
        let response = data.max_response_length;
        let bounds = Bounds {
            prompt,
            response,
            sequence: rules.longest.min(prompt + response),
            turns: max_turns,
            is_concurrent: matches!(door, Door::Agent(_)),
        };
        let timeout = Duration::from_secs_f64(rollout.timeout);
        let at_once = rollout.max_episodes;
        Ok(Self { players: Players { door, workers }.into(), rules, bounds, timeout, at_once, files, notes, runtime })
    }
}

/// The variables with rlhf's own keys. Tools and agents run what a model writes, so they do not inherit them.
fn own_keys(settings: &Settings) -> Vec<String> {
    let known = "RLHF_API_KEY RLHF_JUDGE_API_KEY RLHF_REWARD_TOKEN HF_TOKEN HUGGING_FACE_HUB_TOKEN \
                 WANDB_API_KEY SWANLAB_API_KEY";
    let stored = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let stored = stored.filter(|name| name.starts_with("RLHF_SECRET_"));
    known.split(' ').map(String::from).chain(stored).chain(settings.reward.judge.key_env.clone()).collect()
}

/// Those of a command's words that name a program's source.
fn scripts_in(command: &str) -> impl Iterator<Item = PathBuf> {
    let is_script = |path: &PathBuf| {
        path.is_file()
            && path.extension().is_some_and(|end| ["py", "sh", "js", "mjs", "ts", "rb"].iter().any(|it| end == *it))
    };
    command.split([' ', '"', '\'', ';']).map(PathBuf::from).filter(is_script)
}

fn load(
    Settings { tools, environment, agent, rollout, reward, .. }: &Settings,
    names: &str,
    withheld: &[String],
) -> Result<(Workers, Toolbox)> {
    let function = &reward.function;
    // Only a function that is named alone can run beside the environments.
    let (path, name) = match (&function.path[..], &function.name[..]) {
        ([place], [name]) => Some(split_function(place)).map(|(path, own)| (path, own.unwrap_or(name.clone()))).unzip(),
        (_, names) => (None, names.first().cloned()),
    };
    let setup = json!({
        "agent": agent.path,
        "tools": tools.path,
        "environment": environment.path,
        "verl_config": tools.verl_config,
        "verl_tools": tools.verl_config.as_deref().map(listed_tools).transpose()?,
        "verl_functions": tools.verl_functions,
        "reward": {"path": path, "name": name.unwrap_or_default(), "kwargs": function.kwargs},
    });
    let python = rollout.python.as_ref().or(function.python.as_ref()).map(String::as_str);
    let when_slow = || console::note(format!("Waiting for {names} to be imported"));
    let (workers, toolbox) =
        Workers::start(python, withheld, &setup, Duration::from_secs_f64(function.import_timeout), when_slow)?;
    Ok((workers, serde_json::from_value(toolbox)?))
}

fn listed_tools(path: &Path) -> Result<Value> {
    let text = read_text(path)?;
    ensure!(
        !text.contains("${"),
        "it refers to a variable with ${{…}}, which is not resolved in a file of tools; write the value"
    );
    let file: Value = serde_saphyr::from_str(&text).context("it is not valid YAML")?;
    let is_list = file["tools"].as_array().is_some_and(|all| all.iter().all(|tool| tool["class_name"].is_string()));
    ensure!(is_list, "it needs `tools`, a list in which each has a `class_name`");
    Ok(file["tools"].clone())
}

/// Refuses a template that cannot hold a tool's result, and settles how calls are read. Gives what a user should know.
fn check_tools(tools: &ToolLoop, rules: &mut Rules) -> Result<Vec<String>> {
    let Toolbox { tools: shared, environments, .. } = &tools.toolbox;
    let names = |schemas: &[Value]| schemas.iter().map(name_of).collect::<Vec<_>>().join(", ");
    let mut notes: Vec<String> =
        environments.iter().map(|(name, it)| format!("environment {name}: {}", names(&it.tools))).collect();
    let all: Vec<Value> = shared.iter().chain(environments.values().flat_map(|it| &it.tools)).cloned().collect();
    if all.is_empty() {
        ensure!(
            !environments.is_empty(),
            "there are no tools in the files that are named; a tool is a public function"
        );
        return Ok(notes);
    }
    notes.extend((!shared.is_empty()).then(|| format!("tools: {}", names(shared))));

    let tokenizer = &rules.tokenizer;
    let result = "the result";
    let seam = tokenizer.seam(
        &Value::Null,
        true,
        &[tools.result(name_of(&all[0]), result.into())],
        TemplateInputs::with_tools(&all),
        usize::MAX,
    );
    let shown = seam.and_then(|ids| tokenizer.decode_all(&ids));
    shown.and_then(|text| text.contains(result).then_some(()).context("it leaves the result out")).context(
        "the chat template does not suit tools, since it cannot hold a tool's result; \
         set data.chat_template to one that can",
    )?;
    let written = tokenizer.call_format();
    let format = match (&rules.format, &written) {
        (Ok(format), _) | (_, Ok(Some(format))) => *format,
        (Err(why), Err(_)) => anyhow::bail!("{why}"),
        (Err(_), Ok(None)) => &CALL_FORMATS[0],
    };
    let name = format.name;
    notes.push(match written {
        _ if !tokenizer.reads_tools() => format!(
            "warning: the chat template does not suit tools: it has no place for them, so the model sees no schemas. \
             Calls are read as {name}. Teach the model that, or set data.chat_template to one for tools"
        ),
        Ok(Some(own)) if own.name == name => {
            format!("the chat template suits tools: it shows their schemas, and writes calls as {name}")
        }
        Ok(Some(own)) => format!(
            "warning: calls are read as {name} (tools.format), but the chat template writes them as {}",
            own.name
        ),
        _ => format!(
            "warning: the chat template shows the tools, but no call that rlhf can read; calls are read as {name}"
        ),
    });
    rules.format = Ok(format);
    Ok(notes)
}
