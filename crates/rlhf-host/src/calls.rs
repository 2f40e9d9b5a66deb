//! The host's side of each kind's calls, except for those of curricula and parallelism strategies.
//!
//! Input lengths are checked before each call, because the plugin trusts them. Outputs are checked after it, for
//! out-of-bounds writes and for values that are not finite.

use std::ffi::CString;

use anyhow::{Result, ensure};
use rlhf_core::{AdvantageBatch, LossBatch, Needs, Pair, Report, Response, abi};

use crate::canary::CanaryBuffer;
use crate::python::PairColumns;
use crate::{Descriptor, Instance};

/// A reward's result for one response.
#[derive(Debug)]
pub struct PluginScore {
    pub score: f64,
    pub details: Report,
}

/// An advantage estimator's result. Both arrays are `[tokens]`, and are 0 on masked tokens.
#[derive(Debug, PartialEq)]
pub struct AdvantageOutput {
    pub advantages: Vec<f32>,
    pub returns: Vec<f32>,
}

/// A KL estimator's result: each token's estimate, and its derivative with respect to the policy's log-probability.
/// Both arrays are `[tokens]`.
#[derive(Debug, PartialEq)]
pub struct KlOutput {
    pub values: Vec<f32>,
    pub derivatives: Vec<f32>,
}

/// A policy loss's result for one micro-batch.
#[derive(Debug)]
pub struct LossOutput {
    pub loss: f64,
    /// `[tokens]`: the derivative of the loss with respect to each log-probability.
    pub gradient: Vec<f32>,
    pub metrics: Report,
}

/// A preference loss's result for one pair. Each array is `[chosen, rejected]`.
#[derive(Clone, Copy, Debug)]
pub struct PreferenceOutput {
    pub loss: f32,
    pub derivatives: [f32; 2],
    pub rewards: [f32; 2],
}

impl Instance {
    /// Fails if the reward cannot use a row's ground truth.
    pub fn check_truth(&mut self, ground_truth: Option<&str>) -> Result<()> {
        let Some(function) = self.descriptor().table.check_truth else { return Ok(()) };
        let owned = CText::new(ground_truth);
        // SAFETY: `owned` outlives the call.
        self.call(|this, host| unsafe { function(this, host, owned.raw()) }).map(drop)
    }

    pub fn score(&mut self, response: &Response) -> Result<PluginScore> {
        let (score, details) = match self.call_python(|python| python.score(response)) {
            Some(result) => result?,
            None => {
                let function = self.function(self.descriptor().table.score, "score")?;
                let mut score = 0.0;
                let output = with_c_response(response, |raw| {
                    // SAFETY: `raw` is valid throughout the closure.
                    self.call(|this, host| unsafe { function(this, host, raw, &mut score) })
                })?;
                (score, output.report)
            }
        };
        // Rewards are stored as float32, so they must be finite in that precision.
        self.require_finite("score", &[score as f32], &[])?;
        for (name, value) in details.iter() {
            self.require_finite(&format!("detail `{name}`"), &[value as f32], &[])?;
        }
        Ok(PluginScore { score, details })
    }

    /// Lets a shaper edit `rewards`, which has one element for each token of the response.
    pub fn shape(&mut self, response: &Response, rewards: &mut [f32]) -> Result<()> {
        ensure!(rewards.len() == response.tokens.len(), "rewards and tokens differ in length");
        let mut shaped = CanaryBuffer::new(rewards);
        match self.call_python(|python| python.shape(response, shaped.values())) {
            Some(result) => result?,
            None => {
                let function = self.function(self.descriptor().table.shape, "shape")?;
                with_c_response(response, |raw| {
                    // SAFETY: `raw` is valid throughout the closure, and `shaped` has room for every token.
                    self.call(|this, host| unsafe { function(this, host, raw, shaped.as_mut_ptr()) })
                })?;
            }
        }
        let shaped = self.check_bounds("rewards", shaped)?;
        self.require_finite("reward", &shaped, &[rewards])?;
        rewards.copy_from_slice(&shaped);
        Ok(())
    }

    pub fn estimate(&mut self, batch: &AdvantageBatch) -> Result<AdvantageOutput> {
        let (sequences, tokens) = batch_dimensions(batch.offsets)?;
        let if_needed = |need: Needs, name: &str, data: &[f32], count: usize| {
            if self.descriptor().needs(need) { checked_ptr(name, data, count) } else { Ok(std::ptr::null()) }
        };
        let components = if self.descriptor().needs(Needs::COMPONENTS) { batch.components } else { &[] };
        let names = components.iter().map(|(name, _)| CString::new(*name)).collect::<Result<Vec<_>, _>>()?;
        let name_pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        let component_values: Vec<f32> = components.iter().flat_map(|(_, values)| *values).copied().collect();
        let mut advantages = CanaryBuffer::zeros(tokens);
        let mut returns = CanaryBuffer::zeros(tokens);
        ensure!(batch.group_ids.iter().all(|&group| (group as usize) < sequences), "group numbers are not dense");

        let mut raw = abi::AdvantageBatch::default();
        raw.sequences = sequences;
        raw.offsets = batch.offsets.as_ptr();
        raw.rewards = checked_ptr("rewards", batch.rewards, tokens)?;
        raw.mask = checked_ptr("mask", batch.mask, tokens)?.cast();
        raw.groups = checked_ptr("groups", batch.group_ids, sequences)?;
        raw.values = if_needed(Needs::VALUES, "values", batch.values, tokens)?;
        raw.baselines = if_needed(Needs::BASELINES, "baselines", batch.baselines, sequences)?;
        raw.old_log_probs = if_needed(Needs::OLD_LOG_PROBS, "old_log_probs", batch.old_log_probs, tokens)?;
        raw.sum_pi_squared = if_needed(Needs::SUM_PI_SQUARED, "sum_pi_squared", batch.sum_pi_squared, tokens)?;
        raw.components = if_needed(Needs::COMPONENTS, "components", &component_values, names.len() * sequences)?;
        raw.component_count = names.len();
        raw.component_names = name_pointers.as_ptr();
        let roles = batch.roles.iter().map(|role| CString::new(*role)).collect::<Result<Vec<_>, _>>()?;
        let role_pointers: Vec<_> = roles.iter().map(|role| role.as_ptr()).collect();
        if self.descriptor().needs(Needs::TURNS) {
            raw.turn_ids = checked_ptr("turn_ids", batch.turn_ids, tokens)?;
            raw.roles = checked_ptr("roles", &role_pointers, sequences)?;
        }
        raw.advantages = advantages.as_mut_ptr();
        raw.returns = returns.as_mut_ptr();
        match self.call_python(|python| python.estimate(batch, advantages.values(), returns.values())) {
            Some(result) => result?,
            None => {
                let function = self.function(self.descriptor().table.estimate, "estimate")?;
                // SAFETY: every array was checked above to have the length that `rlhf.h` states.
                self.call(|this, host| unsafe { function(this, host, &raw) })?;
            }
        }

        let inputs = [
            batch.rewards,
            batch.values,
            batch.baselines,
            batch.old_log_probs,
            batch.sum_pi_squared,
            &component_values,
        ];
        let finish = |name: &str, output: CanaryBuffer| {
            let mut output = self.check_bounds(name, output)?;
            for (value, &is_trained) in output.iter_mut().zip(batch.mask) {
                if !is_trained {
                    *value = 0.0;
                }
            }
            self.require_finite(name, &output, &inputs).map(|()| output)
        };
        Ok(AdvantageOutput { advantages: finish("advantages", advantages)?, returns: finish("returns", returns)? })
    }

    pub fn divergence(&mut self, log_probs: &[f32], ref_log_probs: &[f32]) -> Result<KlOutput> {
        let tokens = log_probs.len();
        let mut values = CanaryBuffer::zeros(tokens);
        let mut derivatives = CanaryBuffer::zeros(tokens);
        let mut raw = abi::KlBatch::default();
        raw.tokens = tokens;
        raw.log_probs = log_probs.as_ptr();
        raw.ref_log_probs = checked_ptr("ref_log_probs", ref_log_probs, tokens)?;
        raw.values = values.as_mut_ptr();
        raw.derivatives = derivatives.as_mut_ptr();
        match self
            .call_python(|python| python.divergence(log_probs, ref_log_probs, values.values(), derivatives.values()))
        {
            Some(result) => result?,
            None => {
                let function = self.function(self.descriptor().table.divergence, "divergence")?;
                // SAFETY: all four arrays have room for `tokens` elements.
                self.call(|this, host| unsafe { function(this, host, &raw) })?;
            }
        }

        let finish = |name: &str, output: CanaryBuffer| {
            let output = self.check_bounds(name, output)?;
            self.require_finite(name, &output, &[log_probs, ref_log_probs]).map(|()| output)
        };
        Ok(KlOutput { values: finish("values", values)?, derivatives: finish("derivatives", derivatives)? })
    }

    /// Returns the KL coefficient for `step`, which counts from 1.
    pub fn coefficient(&mut self, step: usize, total_steps: usize) -> Result<f64> {
        let mut raw = abi::Progress::default();
        raw.step = step as u64;
        raw.total_steps = total_steps as u64;
        let coefficient = match self.call_python(|python| python.coefficient(&raw)) {
            Some(result) => result?,
            None => {
                let function = self.function(self.descriptor().table.coefficient, "coefficient")?;
                let mut value = 0.0;
                // SAFETY: both pointers are to locals.
                self.call(|this, host| unsafe { function(this, host, &raw, &mut value) })?;
                value
            }
        };
        self.require_finite("coefficient", &[coefficient as f32], &[])?;
        Ok(coefficient)
    }

    /// Tells a KL controller the KL that a step measured over `samples` sequences.
    pub fn observe(&mut self, kl: f64, samples: usize) -> Result<()> {
        if let Some(observed) = self.call_python(|python| python.observe(kl, samples)) {
            return observed;
        }
        let Some(function) = self.descriptor().table.observe else { return Ok(()) };
        // SAFETY: the call takes only numbers.
        self.call(|this, host| unsafe { function(this, host, kl, samples as u64) }).map(drop)
    }

    /// Passes a whole mini-batch to a policy loss that declares [`Needs::MINI_BATCH`].
    pub fn prepare(&mut self, mini_batch: &LossBatch) -> Result<()> {
        let raw = raw_loss_batch(mini_batch, self.descriptor())?;
        if let Some(result) = self.call_python(|python| python.prepare(mini_batch)) {
            return result;
        }
        let function = self.function(self.descriptor().table.prepare, "prepare")?;
        // SAFETY: `raw_loss_batch` checked the lengths.
        self.call(|this, host| unsafe { function(this, host, &raw) }).map(drop)
    }

    pub fn loss(&mut self, batch: &LossBatch) -> Result<LossOutput> {
        let raw = raw_loss_batch(batch, self.descriptor())?;
        let mut gradient = CanaryBuffer::zeros(batch.mask.len());
        let (loss, metrics) = match self.call_python(|python| python.loss(batch, gradient.values())) {
            Some(result) => result?,
            None => {
                let function = self.function(self.descriptor().table.loss, "loss")?;
                let mut loss = 0.0;
                let gradient = gradient.as_mut_ptr();
                // SAFETY: `raw_loss_batch` checked the lengths, and `gradient` has room for every token.
                let output = self.call(|this, host| unsafe { function(this, host, &raw, &mut loss, gradient) })?;
                (loss, output.report)
            }
        };

        let gradient = self.check_bounds("gradient", gradient)?;
        let inputs = [
            batch.log_probs,
            batch.old_log_probs,
            batch.advantages,
            batch.importance,
            batch.ref_log_probs,
            batch.entropy,
        ];
        self.require_finite("loss", &[loss as f32], &inputs)?;
        self.require_finite("gradient", &gradient, &inputs)?;
        if gradient.iter().zip(batch.mask).any(|(derivative, trained)| !trained && derivative.abs() > 0.0) {
            return Err(self.failure("its gradient is not 0 on a masked token"));
        }
        Ok(LossOutput { loss, gradient, metrics })
    }

    pub fn compare(&mut self, pairs: &[Pair]) -> Result<Vec<PreferenceOutput>> {
        let sides = || pairs.iter().flat_map(|pair| [pair.chosen, pair.rejected]);
        let needs_reference = self.descriptor().needs(Needs::REFERENCE);
        let (scores, references): (Vec<f64>, Vec<f64>) =
            sides().map(|side| (side.score, if needs_reference { side.reference } else { 0.0 })).unzip();
        let lengths: Vec<usize> = sides().map(|side| side.length).collect();
        let margins: Vec<f64> = pairs.iter().map(|pair| pair.margin).collect();
        let mut losses = CanaryBuffer::zeros(pairs.len());
        let mut derivatives = CanaryBuffer::zeros(2 * pairs.len());
        let mut rewards = CanaryBuffer::zeros(2 * pairs.len());
        let mut raw = abi::PairBatch::default();
        raw.pairs = pairs.len();
        raw.scores = scores.as_ptr();
        raw.references = references.as_ptr();
        raw.lengths = lengths.as_ptr();
        raw.margins = margins.as_ptr();
        raw.losses = losses.as_mut_ptr();
        raw.derivatives = derivatives.as_mut_ptr();
        raw.rewards = rewards.as_mut_ptr();
        let columns = PairColumns { scores: &scores, references: &references, margins: &margins, lengths: &lengths };
        match self
            .call_python(|python| python.compare(&columns, losses.values(), derivatives.values(), rewards.values()))
        {
            Some(result) => result?,
            None => {
                let function = self.function(self.descriptor().table.compare, "compare")?;
                // SAFETY: every array was made above, with the length that `rlhf.h` states.
                self.call(|this, host| unsafe { function(this, host, &raw) })?;
            }
        }

        let inputs: Vec<f32> = scores.iter().chain(&references).map(|&score| score as f32).collect();
        let finish = |name: &str, output: CanaryBuffer| {
            let output = self.check_bounds(name, output)?;
            self.require_finite(name, &output, &[&inputs]).map(|()| output)
        };
        let losses = finish("losses", losses)?;
        let derivatives = finish("derivatives", derivatives)?;
        let rewards = finish("rewards", rewards)?;
        let derivatives = derivatives.as_chunks().0;
        let rewards = rewards.as_chunks().0;
        Ok((0..pairs.len())
            .map(|pair| PreferenceOutput { loss: losses[pair], derivatives: derivatives[pair], rewards: rewards[pair] })
            .collect())
    }

    fn function<F>(&self, function: Option<F>, name: &str) -> Result<F> {
        function.ok_or_else(|| self.failure(format!("it has no `{name}` function")))
    }

    fn check_bounds(&self, name: &str, output: CanaryBuffer) -> Result<Vec<f32>> {
        output.finish().ok_or_else(|| self.failure(format!("it wrote out of the bounds of its {name}")))
    }

    /// Fails if `output` has a NaN or an infinity although all `inputs` are finite. If an input is not finite, the
    /// plugin is not at fault, and the trainer deals with the result.
    fn require_finite(&self, name: &str, output: &[f32], inputs: &[&[f32]]) -> Result<()> {
        match output.iter().find(|value| !value.is_finite()) {
            Some(value) if inputs.iter().copied().flatten().all(|input| input.is_finite()) => {
                Err(self.failure(format!("it gave {value} for its {name}, from finite inputs")))
            }
            _ => Ok(()),
        }
    }
}

/// Returns a pointer to `data`, after checking that it has the `count` elements that the plugin will read.
fn checked_ptr<T>(name: &str, data: &[T], count: usize) -> Result<*const T> {
    ensure!(data.len() == count, "a plugin's input `{name}` has {} elements, not {count}", data.len());
    Ok(data.as_ptr())
}

/// Validates a batch's offsets, and returns `(sequences, tokens)`.
fn batch_dimensions(offsets: &[usize]) -> Result<(usize, usize)> {
    ensure!(offsets.first() == Some(&0) && offsets.is_sorted_by(|a, b| a < b), "a batch's offsets must rise from 0");
    Ok((offsets.len() - 1, offsets[offsets.len() - 1]))
}

fn raw_loss_batch(batch: &LossBatch, plugin: &Descriptor) -> Result<abi::LossBatch> {
    let (sequences, tokens) = batch_dimensions(batch.offsets)?;
    let mut raw = abi::LossBatch::default();
    raw.sequences = sequences;
    raw.offsets = batch.offsets.as_ptr();
    raw.log_probs = checked_ptr("log_probs", batch.log_probs, tokens)?;
    raw.old_log_probs = checked_ptr("old_log_probs", batch.old_log_probs, tokens)?;
    raw.advantages = checked_ptr("advantages", batch.advantages, tokens)?;
    raw.mask = checked_ptr("mask", batch.mask, tokens)?.cast();
    raw.importance = checked_ptr("importance", batch.importance, tokens)?;
    raw.weights = checked_ptr("weights", batch.weights, tokens)?;
    raw.keys = checked_ptr("keys", batch.keys, sequences)?;
    raw.total_tokens = batch.total_tokens;
    raw.total_sequences = batch.total_sequences;
    if plugin.needs(Needs::REFERENCE) {
        raw.ref_log_probs = checked_ptr("ref_log_probs", batch.ref_log_probs, tokens)?;
    }
    if plugin.needs(Needs::ENTROPY) {
        raw.entropy = checked_ptr("entropy", batch.entropy, tokens)?;
    }
    if plugin.needs(Needs::TOKENS) {
        raw.tokens = checked_ptr("tokens", batch.tokens, tokens)?;
    }
    Ok(raw)
}

/// A NUL-terminated copy of an optional string.
struct CText(Option<String>);

impl CText {
    fn new(text: Option<&str>) -> Self {
        Self(text.map(|text| format!("{text}\0")))
    }

    fn raw(&self) -> abi::Text {
        let absent = abi::Text { data: std::ptr::null(), length: 0 };
        self.0.as_ref().map_or(absent, |text| abi::Text { data: text.as_ptr().cast(), length: text.len() - 1 })
    }
}

/// Converts a response to its C struct, which is valid for the duration of `call`.
fn with_c_response<T>(response: &Response, call: impl FnOnce(&abi::Response) -> Result<T>) -> Result<T> {
    let prompt = CText::new(Some(response.prompt));
    let text = CText::new(Some(response.text));
    let data_source = CText::new(Some(response.data_source));
    let extra_json = CText::new(Some(response.extra_json));
    let ground_truth = CText::new(response.ground_truth);
    let mut raw = abi::Response::default();
    raw.prompt = prompt.raw();
    raw.text = text.raw();
    raw.data_source = data_source.raw();
    raw.extra_json = extra_json.raw();
    raw.ground_truth = ground_truth.raw();
    raw.token_count = response.tokens.len();
    raw.tokens = response.tokens.as_ptr();
    raw.mask = checked_ptr("mask", response.mask, raw.token_count)?.cast();
    raw.max_tokens = response.max_tokens;
    raw.truncated = response.truncated.into();
    call(&raw)
}
