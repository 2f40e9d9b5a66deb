//! The calls of each kind. Lengths are checked on the way in, since the plugin trusts them, and numbers on the way out.

use std::ffi::CString;

use anyhow::{Result, ensure};
use rlhf_core::{AdvantageBatch, LossBatch, Needs, Pair, Report, Response, abi};

use crate::fence::Fenced;
use crate::{Descriptor, Instance};

#[derive(Debug)]
pub struct Score {
    pub score: f64,
    pub details: Report,
}

/// Each `[tokens]`, and 0 where masked.
#[derive(Debug, PartialEq)]
pub struct Estimate {
    pub advantages: Vec<f32>,
    pub returns: Vec<f32>,
}

/// Each `[tokens]`.
#[derive(Debug, PartialEq)]
pub struct Divergence {
    pub values: Vec<f32>,
    pub derivatives: Vec<f32>,
}

#[derive(Debug)]
pub struct Loss {
    pub loss: f64,
    /// `[tokens]`
    pub gradient: Vec<f32>,
    pub metrics: Report,
}

/// Of one pair, the chosen side first.
#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    pub loss: f32,
    pub derivatives: [f32; 2],
    pub rewards: [f32; 2],
}

impl Instance {
    /// Asks a reward whether it can use a row's ground truth.
    pub fn check_truth(&mut self, ground_truth: Option<&str>) -> Result<()> {
        let Some(function) = self.descriptor().table.check_truth else { return Ok(()) };
        let owned = Text::new(ground_truth);
        // SAFETY: `owned` outlives the call.
        self.call(|this, host| unsafe { function(this, host, owned.raw()) }).map(drop)
    }

    pub fn score(&mut self, response: &Response) -> Result<Score> {
        let (score, details) = self.in_python(|object| object.score(response)).unwrap_or_else(|| {
            let function = self.function(self.descriptor().table.score, "score")?;
            let mut score = 0.0;
            // SAFETY: `raw` is valid throughout the closure.
            with_response(response, |raw| self.call(|this, host| unsafe { function(this, host, raw, &mut score) }))
                .map(|replies| (score, replies.report))
        })?;
        // Rewards are kept as float32.
        self.require_finite("score", &[score as f32], &[])?;
        for (name, value) in details.iter() {
            self.require_finite(&format!("detail `{name}`"), &[value as f32], &[])?;
        }
        Ok(Score { score, details })
    }

    /// Changes `rewards`, which has one entry for each token of the response.
    pub fn shape(&mut self, response: &Response, rewards: &mut [f32]) -> Result<()> {
        ensure!(rewards.len() == response.tokens.len(), "rewards and tokens differ in length");
        let mut shaped = Fenced::new(rewards);
        self.in_python(|object| object.shape(response, shaped.values())).unwrap_or_else(|| {
            let function = self.function(self.descriptor().table.shape, "shape")?;
            // SAFETY: `raw` is valid throughout the closure, and `shaped` has room for every token.
            with_response(response, |raw| self.call(|this, host| unsafe { function(this, host, raw, shaped.start()) }))
                .map(drop)
        })?;
        let shaped = self.unfence("rewards", shaped)?;
        self.require_finite("reward", &shaped, &[rewards])?;
        rewards.copy_from_slice(&shaped);
        Ok(())
    }

    pub fn estimate(&mut self, batch: &AdvantageBatch) -> Result<Estimate> {
        let (sequences, tokens) = shape_of(batch.offsets)?;
        let on_request = |need: Needs, name: &str, data: &[f32], count: usize| {
            if self.descriptor().needs(need) { array(name, data, count) } else { Ok(std::ptr::null()) }
        };
        let components = if self.descriptor().needs(Needs::COMPONENTS) { batch.components } else { &[] };
        let names = components.iter().map(|(name, _)| CString::new(*name)).collect::<Result<Vec<_>, _>>()?;
        let name_pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        let component_values: Vec<f32> = components.iter().flat_map(|(_, values)| *values).copied().collect();
        let mut advantages = Fenced::zeros(tokens);
        let mut returns = Fenced::zeros(tokens);
        ensure!(batch.group_ids.iter().all(|&group| (group as usize) < sequences), "group numbers are not dense");

        let mut raw = abi::AdvantageBatch::default();
        (raw.sequences, raw.offsets) = (sequences, batch.offsets.as_ptr());
        raw.rewards = array("rewards", batch.rewards, tokens)?;
        raw.mask = array("mask", batch.mask, tokens)?.cast();
        raw.groups = array("groups", batch.group_ids, sequences)?;
        raw.values = on_request(Needs::VALUES, "values", batch.values, tokens)?;
        raw.baselines = on_request(Needs::BASELINES, "baselines", batch.baselines, sequences)?;
        raw.old_log_probs = on_request(Needs::OLD_LOG_PROBS, "old_log_probs", batch.old_log_probs, tokens)?;
        raw.sum_pi_squared = on_request(Needs::SUM_PI_SQUARED, "sum_pi_squared", batch.sum_pi_squared, tokens)?;
        raw.components = on_request(Needs::COMPONENTS, "components", &component_values, names.len() * sequences)?;
        (raw.component_count, raw.component_names) = (names.len(), name_pointers.as_ptr());
        (raw.advantages, raw.returns) = (advantages.start(), returns.start());
        self.in_python(|object| object.estimate(batch, [advantages.values(), returns.values()])).unwrap_or_else(
            || {
                let function = self.function(self.descriptor().table.estimate, "estimate")?;
                // SAFETY: every array was checked above to have the length that `rlhf.h` states.
                self.call(|this, host| unsafe { function(this, host, &raw) }).map(drop)
            },
        )?;

        let inputs = [
            batch.rewards,
            batch.values,
            batch.baselines,
            batch.old_log_probs,
            batch.sum_pi_squared,
            &component_values,
        ];
        let finish = |name: &str, output: Fenced| {
            let mut output = self.unfence(name, output)?;
            output.iter_mut().zip(batch.mask).filter(|(_, trained)| !**trained).for_each(|(value, _)| *value = 0.0);
            self.require_finite(name, &output, &inputs).map(|()| output)
        };
        Ok(Estimate { advantages: finish("advantages", advantages)?, returns: finish("returns", returns)? })
    }

    pub fn divergence(&mut self, log_probs: &[f32], ref_log_probs: &[f32]) -> Result<Divergence> {
        let tokens = log_probs.len();
        let mut values = Fenced::zeros(tokens);
        let mut derivatives = Fenced::zeros(tokens);
        let mut raw = abi::KlBatch::default();
        (raw.tokens, raw.log_probs) = (tokens, log_probs.as_ptr());
        raw.ref_log_probs = array("ref_log_probs", ref_log_probs, tokens)?;
        (raw.values, raw.derivatives) = (values.start(), derivatives.start());
        self.in_python(|object| object.divergence([log_probs, ref_log_probs], [values.values(), derivatives.values()]))
            .unwrap_or_else(|| {
                let function = self.function(self.descriptor().table.divergence, "divergence")?;
                // SAFETY: all four arrays have room for `tokens` elements.
                self.call(|this, host| unsafe { function(this, host, &raw) }).map(drop)
            })?;

        let finish = |name: &str, output: Fenced| {
            let output = self.unfence(name, output)?;
            self.require_finite(name, &output, &[log_probs, ref_log_probs]).map(|()| output)
        };
        Ok(Divergence { values: finish("values", values)?, derivatives: finish("derivatives", derivatives)? })
    }

    /// The KL coefficient for `step`, which counts from 1.
    pub fn coefficient(&mut self, step: usize, total_steps: usize) -> Result<f64> {
        let mut raw = abi::Progress::default();
        (raw.step, raw.total_steps) = (step as u64, total_steps as u64);
        let coefficient = self.in_python(|object| object.coefficient(&raw)).unwrap_or_else(|| {
            let function = self.function(self.descriptor().table.coefficient, "coefficient")?;
            let mut value = 0.0;
            // SAFETY: both pointers are to locals.
            self.call(|this, host| unsafe { function(this, host, &raw, &mut value) }).map(|_| value)
        })?;
        self.require_finite("coefficient", &[coefficient as f32], &[])?;
        Ok(coefficient)
    }

    pub fn observe(&mut self, kl: f64, samples: usize) -> Result<()> {
        if let Some(observed) = self.in_python(|object| object.observe(kl, samples)) {
            return observed;
        }
        let Some(function) = self.descriptor().table.observe else { return Ok(()) };
        // SAFETY: the call takes only numbers.
        self.call(|this, host| unsafe { function(this, host, kl, samples as u64) }).map(drop)
    }

    /// Shows a loss that has [`Needs::MINI_BATCH`] the whole mini-batch.
    pub fn prepare(&mut self, mini_batch: &LossBatch) -> Result<()> {
        let raw = raw_loss_batch(mini_batch, self.descriptor())?;
        self.in_python(|object| object.prepare(mini_batch)).unwrap_or_else(|| {
            let function = self.function(self.descriptor().table.prepare, "prepare")?;
            // SAFETY: `raw_loss_batch` checked the lengths.
            self.call(|this, host| unsafe { function(this, host, &raw) }).map(drop)
        })
    }

    pub fn loss(&mut self, batch: &LossBatch) -> Result<Loss> {
        let raw = raw_loss_batch(batch, self.descriptor())?;
        let mut gradient = Fenced::zeros(batch.mask.len());
        let (loss, metrics) = self.in_python(|object| object.loss(batch, gradient.values())).unwrap_or_else(|| {
            let function = self.function(self.descriptor().table.loss, "loss")?;
            let mut loss = 0.0;
            // SAFETY: `raw_loss_batch` checked the lengths, and `gradient` has room for every token.
            self.call(|this, host| unsafe { function(this, host, &raw, &mut loss, gradient.start()) })
                .map(|replies| (loss, replies.report))
        })?;

        let gradient = self.unfence("gradient", gradient)?;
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
        if gradient.iter().zip(batch.mask).any(|(slope, trained)| !trained && slope.abs() > 0.0) {
            return Err(self.failure("its gradient is not 0 on a masked token"));
        }
        Ok(Loss { loss, gradient, metrics })
    }

    pub fn compare(&mut self, pairs: &[Pair]) -> Result<Vec<Comparison>> {
        let sides = || pairs.iter().flat_map(|pair| [pair.chosen, pair.rejected]);
        let is_asked = self.descriptor().needs(Needs::REFERENCE);
        let (scores, references): (Vec<f64>, Vec<f64>) =
            sides().map(|side| (side.score, if is_asked { side.reference } else { 0.0 })).unzip();
        let lengths: Vec<usize> = sides().map(|side| side.length).collect();
        let margins: Vec<f64> = pairs.iter().map(|pair| pair.margin).collect();
        let [mut losses, mut derivatives, mut rewards] = [1, 2, 2].map(|each| Fenced::zeros(each * pairs.len()));
        let mut raw = abi::PairBatch::default();
        (raw.pairs, raw.scores, raw.references) = (pairs.len(), scores.as_ptr(), references.as_ptr());
        (raw.lengths, raw.margins) = (lengths.as_ptr(), margins.as_ptr());
        (raw.losses, raw.derivatives, raw.rewards) = (losses.start(), derivatives.start(), rewards.start());
        self.in_python(|object| {
            object.compare(
                [&scores, &references, &margins],
                &lengths,
                [&mut losses, &mut derivatives, &mut rewards].map(Fenced::values),
            )
        })
        .unwrap_or_else(|| {
            let function = self.function(self.descriptor().table.compare, "compare")?;
            // SAFETY: every array was made above, with the length that `rlhf.h` states.
            self.call(|this, host| unsafe { function(this, host, &raw) }).map(drop)
        })?;

        let inputs: Vec<f32> = scores.iter().chain(&references).map(|&score| score as f32).collect();
        let finish = |name: &str, output: Fenced| {
            let output = self.unfence(name, output)?;
            self.require_finite(name, &output, &[&inputs]).map(|()| output)
        };
        let [losses, derivatives, rewards] =
            [finish("losses", losses)?, finish("derivatives", derivatives)?, finish("rewards", rewards)?];
        let derivatives = derivatives.as_chunks().0;
        let rewards = rewards.as_chunks().0;
        Ok((0..pairs.len())
            .map(|at| Comparison { loss: losses[at], derivatives: derivatives[at], rewards: rewards[at] })
            .collect())
    }

    fn function<F>(&self, function: Option<F>, name: &str) -> Result<F> {
        function.ok_or_else(|| self.failure(format!("it has no `{name}` function")))
    }

    fn unfence(&self, name: &str, output: Fenced) -> Result<Vec<f32>> {
        output.finish().ok_or_else(|| self.failure(format!("it wrote out of the bounds of its {name}")))
    }

    /// A NaN that came in is not the plugin's fault, and is left to the trainer.
    fn require_finite(&self, name: &str, output: &[f32], inputs: &[&[f32]]) -> Result<()> {
        match output.iter().find(|value| !value.is_finite()) {
            Some(value) if inputs.iter().copied().flatten().all(|input| input.is_finite()) => {
                Err(self.failure(format!("it gave {value} for its {name}, from finite inputs")))
            }
            _ => Ok(()),
        }
    }
}

fn array<T>(name: &str, data: &[T], count: usize) -> Result<*const T> {
    ensure!(data.len() == count, "a plugin's input `{name}` has {} elements, not {count}", data.len());
    Ok(data.as_ptr())
}

/// The counts of sequences and of tokens.
fn shape_of(offsets: &[usize]) -> Result<(usize, usize)> {
    ensure!(offsets.first() == Some(&0) && offsets.is_sorted_by(|a, b| a < b), "a batch's offsets must rise from 0");
    Ok((offsets.len() - 1, offsets[offsets.len() - 1]))
}

fn raw_loss_batch(batch: &LossBatch, plugin: &Descriptor) -> Result<abi::LossBatch> {
    let (sequences, tokens) = shape_of(batch.offsets)?;
    let mut raw = abi::LossBatch::default();
    (raw.sequences, raw.offsets) = (sequences, batch.offsets.as_ptr());
    raw.log_probs = array("log_probs", batch.log_probs, tokens)?;
    raw.old_log_probs = array("old_log_probs", batch.old_log_probs, tokens)?;
    raw.advantages = array("advantages", batch.advantages, tokens)?;
    raw.mask = array("mask", batch.mask, tokens)?.cast();
    raw.importance = array("importance", batch.importance, tokens)?;
    raw.weights = array("weights", batch.weights, tokens)?;
    raw.keys = array("keys", batch.keys, sequences)?;
    (raw.total_tokens, raw.total_sequences) = (batch.total_tokens, batch.total_sequences);
    if plugin.needs(Needs::REFERENCE) {
        raw.ref_log_probs = array("ref_log_probs", batch.ref_log_probs, tokens)?;
    }
    if plugin.needs(Needs::ENTROPY) {
        raw.entropy = array("entropy", batch.entropy, tokens)?;
    }
    if plugin.needs(Needs::TOKENS) {
        raw.tokens = array("tokens", batch.tokens, tokens)?;
    }
    Ok(raw)
}

/// A copy of a text that ends in NUL, if there is a text.
struct Text(Option<String>);

impl Text {
    fn new(text: Option<&str>) -> Self {
        Self(text.map(|text| format!("{text}\0")))
    }

    fn raw(&self) -> abi::Text {
        let absent = abi::Text { data: std::ptr::null(), length: 0 };
        self.0.as_ref().map_or(absent, |text| abi::Text { data: text.as_ptr().cast(), length: text.len() - 1 })
    }
}

/// Lends `call` the C form of a response.
fn with_response<T>(response: &Response, call: impl FnOnce(&abi::Response) -> Result<T>) -> Result<T> {
    let texts = [response.prompt, response.text, response.data_source, response.extra_json].map(Some).map(Text::new);
    let ground_truth = Text::new(response.ground_truth);
    let mut raw = abi::Response::default();
    [raw.prompt, raw.text, raw.data_source, raw.extra_json] = texts.each_ref().map(Text::raw);
    raw.ground_truth = ground_truth.raw();
    (raw.token_count, raw.tokens) = (response.tokens.len(), response.tokens.as_ptr());
    raw.mask = array("mask", response.mask, raw.token_count)?.cast();
    (raw.max_tokens, raw.truncated) = (response.max_tokens, response.truncated.into());
    call(&raw)
}
