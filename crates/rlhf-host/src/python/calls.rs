//! The calls of each kind, as `rlhf_kinds.py` takes them. Their inputs and outputs are checked like any plugin's.

use anyhow::Result;
use rlhf_core::{AdvantageBatch, LossBatch, Needs, Report, Response, abi};
use serde_json::{Value, json};

use super::Object;
use super::request::Request;

impl Object {
    pub fn save(&mut self) -> Result<Vec<u8>> {
        Ok(self.ask(Request::new("save", json!({})))?.1)
    }

    pub fn load(&mut self, state: &[u8]) -> Result<()> {
        self.ask(Request::new("load", json!({})).with("state", state)).map(drop)
    }

    pub fn score(&mut self, response: &Response) -> Result<(f64, Report)> {
        self.fill(about("score", response), &mut [])
    }

    pub fn shape(&mut self, response: &Response, rewards: &mut [f32]) -> Result<()> {
        self.fill(about("shape", response).with("rewards", rewards), &mut [rewards]).map(drop)
    }

    /// The outputs are the advantages and the returns.
    pub fn estimate(&mut self, batch: &AdvantageBatch, mut outputs: [&mut [f32]; 2]) -> Result<()> {
        let (names, components): (Vec<&str>, Vec<&[f32]>) = batch.components.iter().copied().unzip();
        let needs = |need| self.needs.contains(need);
        let request = Request::new("estimate", json!({"component_names": names}))
            .with("offsets", batch.offsets)
            .with("rewards", batch.rewards)
            .with("mask", batch.mask)
            .with("group_ids", batch.group_ids)
            .with_if(needs(Needs::VALUES), "values", batch.values)
            .with_if(needs(Needs::BASELINES), "baselines", batch.baselines)
            .with_if(needs(Needs::OLD_LOG_PROBS), "old_log_probs", batch.old_log_probs)
            .with_if(needs(Needs::SUM_PI_SQUARED), "sum_pi_squared", batch.sum_pi_squared)
            .with_if(needs(Needs::COMPONENTS), "components", &components.concat());
        self.fill(request, &mut outputs).map(drop)
    }

    /// The outputs are the values and their derivatives.
    pub fn divergence(&mut self, [policy, reference]: [&[f32]; 2], mut outputs: [&mut [f32]; 2]) -> Result<()> {
        let request = Request::new("divergence", json!({})).with("log_probs", policy).with("ref_log_probs", reference);
        self.fill(request, &mut outputs).map(drop)
    }

    pub fn coefficient(&mut self, progress: &abi::Progress) -> Result<f64> {
        let fields = json!({"step": progress.step, "total_steps": progress.total_steps});
        Ok(self.fill(Request::new("coefficient", fields), &mut [])?.0)
    }

    pub fn observe(&mut self, kl: f64, samples: usize) -> Result<()> {
        self.ask(Request::new("observe", json!({"samples": samples})).with("kl", &[kl])).map(drop)
    }

    pub fn prepare(&mut self, mini_batch: &LossBatch) -> Result<()> {
        self.ask(self.of_loss("prepare", mini_batch)).map(drop)
    }

    pub fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32]) -> Result<(f64, Report)> {
        self.fill(self.of_loss("loss", batch), &mut [gradient])
    }

    /// As in `rlhf_pair_batch`, the inputs are the scores, references and margins, and the outputs the losses,
    /// derivatives and rewards.
    pub fn compare(&mut self, inputs: [&[f64]; 3], lengths: &[usize], mut outputs: [&mut [f32]; 3]) -> Result<()> {
        let request = Request::new("compare", json!({}))
            .with("scores", inputs[0])
            .with_if(self.needs.contains(Needs::REFERENCE), "references", inputs[1])
            .with("margins", inputs[2])
            .with("lengths", lengths);
        self.fill(request, &mut outputs).map(drop)
    }

    fn of_loss(&self, method: &'static str, batch: &LossBatch) -> Request {
        Request::new(method, json!({"total_tokens": batch.total_tokens, "total_sequences": batch.total_sequences}))
            .with("offsets", batch.offsets)
            .with("log_probs", batch.log_probs)
            .with("old_log_probs", batch.old_log_probs)
            .with("advantages", batch.advantages)
            .with("mask", batch.mask)
            .with("importance", batch.importance)
            .with("weights", batch.weights)
            .with("keys", batch.keys)
            .with_if(self.needs.contains(Needs::REFERENCE), "ref_log_probs", batch.ref_log_probs)
            .with_if(self.needs.contains(Needs::ENTROPY), "entropy", batch.entropy)
            .with_if(self.needs.contains(Needs::TOKENS), "tokens", batch.tokens)
    }
}

fn about(method: &'static str, response: &Response) -> Request {
    let fields = json!({
        "prompt": response.prompt,
        "text": response.text,
        "ground_truth": response.ground_truth,
        "data_source": response.data_source,
        "extra_info": serde_json::from_str::<Value>(response.extra_json).unwrap_or_default(),
        "max_tokens": response.max_tokens,
        "truncated": response.truncated,
        "last_token": response.last_token(),
    });
    Request::new(method, fields).with("tokens", response.tokens).with("mask", response.mask)
}
