//! Plugins in Python. A file runs in one process, which holds all its instances; `rlhf_plugin.py` is the other end.

mod calls;
mod request;

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rlhf_core::{Needs, Report, abi};
use rlhf_process::program;
use rlhf_process::python::{Interpreter, Program, VARIABLE};
use rlhf_track::console;
use serde::Deserialize;
use serde_json::{Value, json};

use self::request::Request;
use crate::instance::Refusal;
use crate::{Descriptor, Hung, Kind, Origin, Param, suggestion};

const PROGRAM: Program = program!("rlhf_kinds", "rlhf_core_algos", "rlhf_verl_algos", "rlhf_plugin");
/// For an import, and for a call that has no limit of its own.
const PATIENCE: Duration = Duration::from_secs(600);

const NEEDS: [(&str, Needs); 13] = [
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
];

/// One of a file's plugins.
#[derive(Clone)]
pub(crate) struct Class {
    process: Arc<Mutex<Interpreter>>,
    index: usize,
}

/// An instance of one.
pub(crate) struct Object {
    class: Class,
    id: Value,
    needs: Needs,
    /// For one call, and what to say when that is passed.
    pub limit: (Duration, String),
    has_hung: bool,
}

/// What Python says of a plugin.
#[derive(Deserialize)]
struct Described {
    kind: String,
    name: String,
    version: String,
    about: String,
    aliases: Vec<String>,
    needs: Vec<String>,
    surrogate: bool,
    /// Each one's name, default and meaning.
    params: Vec<[String; 3]>,
}

/// Runs a file, and gives its plugins.
pub(crate) fn open(path: &Path, origin: &Origin) -> Result<Vec<Descriptor>> {
    let mut process = Interpreter::start(None, PROGRAM)
        .with_context(|| format!("it needs Python with NumPy; install them, or set {VARIABLE}"))?;
    let when_slow = || console::note(format!("Waiting for {} to be imported", path.display()));
    let reply = process.load(&json!({"path": path.to_string_lossy()}), PATIENCE, when_slow)?;
    let reply = reply.with_context(|| format!("importing it timed out after {} s", PATIENCE.as_secs()))?;
    let (all, process): (Vec<Described>, _) = (serde_json::from_value(outcome(reply)?)?, Arc::new(Mutex::new(process)));
    let descriptor = |(index, plugin): (usize, Described)| {
        let Described { kind, name, version, about, aliases, needs, surrogate, params } = plugin;
        let (kind, mut table): (Kind, _) = (kind.parse()?, abi::Plugin::default());
        for need in &needs {
            let known = || NEEDS.iter().map(|(known, _)| *known);
            let (_, found) = NEEDS.iter().find(|(known, _)| known == need).with_context(|| {
                let all = Vec::from_iter(known()).join(", ");
                format!("`{name}` needs `{need}`, which is none of {all}{}", suggestion(need, known()))
            })?;
            table.needs |= found.bits();
        }
        let params = params.into_iter().map(|[name, default, about]| Param { name, default, about }).collect();
        let origin = origin.clone();
        let class = Some(Class { process: process.clone(), index });
        let data_sources = Vec::new();
        Ok(Descriptor { kind, name, version, about, aliases, data_sources, params, surrogate, origin, table, class })
    };
    all.into_iter().enumerate().map(descriptor).collect()
}

/// Shows what the plugin printed. A `ValueError` that it raised itself is a refusal.
fn outcome(mut reply: Value) -> Result<Value> {
    reply["printed"].as_str().map(str::trim_end).filter(|text| !text.is_empty()).into_iter().for_each(console::note);
    match reply["error"].as_str() {
        Some(trace) if reply["is_refusal"] == true => Err(Refusal(trace.into()).into()),
        Some(trace) => bail!("{trace}"),
        None => Ok(reply["result"].take()),
    }
}

impl Object {
    /// `values` has one for each of the plugin's parameters.
    pub fn create(class: &Class, plugin: &Descriptor, values: &[String]) -> Result<Self> {
        let needs = Needs::from_bits(plugin.table.needs).unwrap_or(Needs::NOTHING);
        let limit = (PATIENCE, format!("`{}` timed out after {} s", plugin.name, PATIENCE.as_secs()));
        let mut object = Self { class: class.clone(), id: Value::Null, needs, limit, has_hung: false };
        object.id = object.ask(Request::new("create", json!({"index": class.index, "values": values})))?.0;
        Ok(object)
    }

    /// The result, and the bytes that came with it.
    fn ask(&mut self, request: Request) -> Result<(Value, Vec<u8>)> {
        let mut process = self.class.process.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.has_hung {
            let (request, arrays) = request.finish(&self.id);
            process.send_with(&request, arrays);
            if let Some((reply, bytes)) = process.reply_with(self.limit.0)? {
                return Ok((outcome(reply)?, bytes));
            }
        }
        self.has_hung = true;
        process.end();
        Err(anyhow!(Hung(self.limit.1.clone())))
    }

    /// The same for a call that fills arrays. Also gives its named numbers.
    fn fill(&mut self, request: Request, outputs: &mut [&mut [f32]]) -> Result<(f64, Report)> {
        let (result, bytes) = self.ask(request)?;
        let mut values = bytes.as_chunks().0.iter();
        let wanted = outputs.iter().map(|it| it.len()).sum::<usize>();
        ensure!(values.len() == wanted, "its reply has {} numbers, not {wanted}", values.len());
        outputs
            .iter_mut()
            .flat_map(|it| it.iter_mut())
            .zip(&mut values)
            .for_each(|(out, it)| *out = f32::from_ne_bytes(*it));
        // JSON has no number that is not finite, so those come as text.
        let number = |value: &Value| value.as_f64().or_else(|| value.as_str()?.parse().ok()).unwrap_or(f64::NAN);
        let mut report = Report::default();
        result["metrics"].as_object().into_iter().flatten().for_each(|(name, value)| report.add(name, number(value)));
        Ok((number(&result["value"]), report))
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if !self.id.is_null() {
            // Nothing is lost if its process is gone.
            let _ = self.ask(Request::new("destroy", json!({})));
        }
    }
}
