//! Python plugins. Each file is imported by one Python process, which holds all the instances of its plugins.
//! `rlhf_plugin.py` is that process's main program.

mod calls;
mod request;

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rlhf_core::{Needs, Report, abi};
use rlhf_process::program;
use rlhf_process::python::{Interpreter, PYTHON_VARIABLE, Program};
use rlhf_track::console;
use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) use self::calls::PairColumns;
use self::request::PythonCall;
use crate::descriptor::PythonClass;
use crate::errors::PluginError;
use crate::{Descriptor, Kind, Param, PluginOrigin, PluginTimeout, suggestion};

const PROGRAM: Program = program!("rlhf_kinds", "rlhf_core_algos", "rlhf_verl_algos", "rlhf_plugin");
/// The timeout for importing a file, and for calls on an instance that has not been given its own.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// The names that a Python plugin can list in its `needs`.
const NEEDS: [(&str, Needs); 15] = [
    ("ground_truth", Needs::GROUND_TRUTH),
    ("groups", Needs::GROUPS),
    ("values", Needs::VALUES),
    ("baselines", Needs::BASELINES),
    ("old_log_probs", Needs::OLD_LOG_PROBS),
    ("sum_pi_squared", Needs::SUM_PI_SQUARED),
    ("components", Needs::COMPONENTS),
    ("mini_batch", Needs::MINI_BATCH),
    ("reference", Needs::REFERENCE),
    ("entropy", Needs::ENTROPY),
    ("tokens", Needs::TOKENS),
    ("scores", Needs::SCORES),
    ("only_advantaged", Needs::ONLY_ADVANTAGED),
    ("turns", Needs::TURNS),
    ("episodes", Needs::EPISODES),
];

/// An instance of a Python plugin.
pub(crate) struct PythonPlugin {
    class: PythonClass,
    /// The Python process's id for this instance, or null until it has been created.
    id: Value,
    /// The name and the step are part of each call's random seed.
    name: String,
    pub step: Option<usize>,
    needs: Needs,
    timeout: Duration,
    timeout_error: String,
    has_timed_out: bool,
}

/// A plugin's metadata, as `describe` in `rlhf_plugin.py` reports it.
#[derive(Deserialize)]
struct ClassInfo {
    kind: String,
    name: String,
    version: String,
    about: String,
    aliases: Vec<String>,
    needs: Vec<String>,
    surrogate: bool,
    /// Each parameter's name, default and description.
    params: Vec<[String; 3]>,
}

/// Imports a Python file in a new process, and returns its plugins.
pub(crate) fn open(path: &Path, origin: &PluginOrigin) -> Result<Vec<Descriptor>> {
    let mut process = Interpreter::start(None, PROGRAM)
        .with_context(|| format!("it needs Python with NumPy; install them, or set {PYTHON_VARIABLE}"))?;
    let when_slow = || console::note(format!("Waiting for {} to be imported", path.display()));
    let reply = process.send_setup(&json!({"path": path.to_string_lossy()}), DEFAULT_TIMEOUT, when_slow)?;
    let reply = reply.with_context(|| format!("importing it timed out after {} s", DEFAULT_TIMEOUT.as_secs()))?;
    let classes: Vec<ClassInfo> = serde_json::from_value(parse_reply(reply)?)?;
    let process = Arc::new(Mutex::new(process));
    let mut descriptors = Vec::new();
    for (index, info) in classes.into_iter().enumerate() {
        let kind: Kind = info.kind.parse()?;
        let mut table = abi::Plugin::default();
        table.needs = parse_needs(&info)?.bits();
        descriptors.push(Descriptor {
            kind,
            name: info.name,
            version: info.version,
            about: info.about,
            aliases: info.aliases,
            data_sources: Vec::new(),
            params: info.params.into_iter().map(|[name, default, about]| Param { name, default, about }).collect(),
            surrogate: info.surrogate,
            origin: origin.clone(),
            table,
            class: Some(PythonClass { process: process.clone(), index }),
        });
    }
    Ok(descriptors)
}

fn parse_needs(info: &ClassInfo) -> Result<Needs> {
    let mut needs = Needs::NOTHING;
    for need in &info.needs {
        let Some(&(_, found)) = NEEDS.iter().find(|(known, _)| known == need) else {
            let known = NEEDS.map(|(known, _)| known);
            bail!("`{}` needs `{need}`, which is none of {}{}", info.name, known.join(", "), suggestion(need, known));
        };
        needs = needs.and(found);
    }
    Ok(needs)
}

/// Shows whatever the plugin printed, and returns the reply's result or error. A `ValueError` that the plugin raised on
/// purpose becomes a [`PluginError`].
fn parse_reply(mut reply: Value) -> Result<Value> {
    let printed = reply["printed"].as_str().unwrap_or_default().trim_end();
    if !printed.is_empty() {
        console::note(printed);
    }
    match reply["error"].as_str() {
        Some(trace) if reply["is_deliberate"] == true => Err(PluginError(trace.into()).into()),
        Some(trace) => bail!("{trace}"),
        None => Ok(reply["result"].take()),
    }
}

impl PythonPlugin {
    /// Creates an instance. `values` has one element for each of the plugin's parameters.
    pub fn create(class: &PythonClass, plugin: &Descriptor, values: &[String]) -> Result<Self> {
        let mut instance = Self {
            class: class.clone(),
            id: Value::Null,
            name: plugin.name.clone(),
            step: None,
            needs: Needs::from_bits(plugin.table.needs).unwrap_or(Needs::NOTHING),
            timeout: DEFAULT_TIMEOUT,
            timeout_error: format!("`{}` timed out after {} s", plugin.name, DEFAULT_TIMEOUT.as_secs()),
            has_timed_out: false,
        };
        let (id, _) = instance.call(PythonCall::new("create", json!({"index": class.index, "values": values})))?;
        instance.id = id;
        Ok(instance)
    }

    pub fn set_timeout(&mut self, timeout: Duration, timeout_error: String) {
        self.timeout = timeout;
        self.timeout_error = timeout_error;
    }

    /// Makes a call, and returns its JSON result and the bytes attached to it. A timeout ends the Python process.
    fn call(&mut self, request: PythonCall) -> Result<(Value, Vec<u8>)> {
        let mut process = self.class.process.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.has_timed_out {
            let (request, arrays) = request.finish(self);
            process.send_with_attachment(&request, arrays);
            if let Some((reply, bytes)) = process.receive_with_attachment(self.timeout)? {
                return Ok((parse_reply(reply)?, bytes));
            }
        }
        self.has_timed_out = true;
        process.kill();
        Err(anyhow!(PluginTimeout(self.timeout_error.clone())))
    }

    /// Makes a call, and copies the attached float32 arrays into `outputs`. Returns the call's scalar result and its
    /// metrics.
    fn call_with_outputs(&mut self, request: PythonCall, outputs: &mut [&mut [f32]]) -> Result<(f64, Report)> {
        let (result, bytes) = self.call(request)?;
        let values = bytes.as_chunks().0;
        let expected = outputs.iter().map(|output| output.len()).sum::<usize>();
        ensure!(values.len() == expected, "its reply has {} numbers, not {expected}", values.len());
        let slots = outputs.iter_mut().flat_map(|output| output.iter_mut());
        for (slot, value) in slots.zip(values) {
            *slot = f32::from_ne_bytes(*value);
        }
        // JSON cannot represent NaN or infinity, so those arrive as strings.
        let number = |value: &Value| value.as_f64().or_else(|| value.as_str()?.parse().ok()).unwrap_or(f64::NAN);
        let mut report = Report::default();
        if let Some(metrics) = result["metrics"].as_object() {
            for (name, value) in metrics {
                report.add(name, number(value));
            }
        }
        Ok((number(&result["value"]), report))
    }
}

impl Drop for PythonPlugin {
    fn drop(&mut self) {
        if !self.id.is_null() {
            // If the process has already exited, there is nothing left to destroy.
            let _ = self.call(PythonCall::new("destroy", json!({})));
        }
    }
}
