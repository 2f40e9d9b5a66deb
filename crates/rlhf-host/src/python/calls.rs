//! Encodes each kind's calls in the form that `rlhf_kinds.py` expects. The caller validates their inputs and outputs,
//! as it does for a native plugin.

use anyhow::Result;
use rlhf_core::{AdvantageBatch, Group, LossBatch, Needs, Report, Response, Selection, abi};
use serde_json::{Value, json};

use super::PythonPlugin;
use super::request::PythonCall;

/// The inputs of a preference loss, laid out as in `rlhf_pair_batch`. `margins` is `[pairs]`, and the other arrays are
/// `[pairs, 2]`, with the chosen response first.
pub struct PairColumns<'a> {
    pub scores: &'a [f64],
    pub references: &'a [f64],
    pub margins: &'a [f64],
    pub lengths: &'a [usize],
}

impl PythonPlugin {
    pub fn save(&mut self) -> Result<Vec<u8>> {
        let (_, state) = self.call(PythonCall::new("save", json!({})))?;
        Ok(state)
    }

    pub fn load(&mut self, state: &[u8]) -> Result<()> {
        self.call(PythonCall::new("load", json!({})).with("state", state)).map(drop)
    }

    pub fn score(&mut self, response: &Response) -> Result<(f64, Report)> {
        self.call_with_outputs(response_call("score", response), &mut [])
    }

    pub fn shape(&mut self, response: &Response, rewards: &mut [f32]) -> Result<()> {
        self.call_with_outputs(response_call("shape", response).with("rewards", rewards), &mut [rewards]).map(drop)
    }

    pub fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let (names, components): (Vec<&str>, Vec<&[f32]>) = batch.components.iter().copied().unzip();
        let needs = |need| self.needs.contains(need);
        let mut fields = json!({"component_names": names});
        if needs(Needs::TURNS) {
            fields["roles"] = batch.roles.into();
        }
        let request = PythonCall::new("estimate", fields)
            .with("offsets", batch.offsets)
            .with("rewards", batch.rewards)
            .with("mask", batch.mask)
            .with("group_ids", batch.group_ids)
            .with_if(needs(Needs::VALUES), "values", batch.values)
            .with_if(needs(Needs::BASELINES), "baselines", batch.baselines)
            .with_if(needs(Needs::OLD_LOG_PROBS), "old_log_probs", batch.old_log_probs)
            .with_if(needs(Needs::SUM_PI_SQUARED), "sum_pi_squared", batch.sum_pi_squared)
            .with_if(needs(Needs::TURNS), "turn_ids", batch.turn_ids)
            .with_if(needs(Needs::COMPONENTS), "components", &components.concat());
        self.call_with_outputs(request, &mut [advantages, returns]).map(drop)
    }

    pub fn divergence(
        &mut self,
        log_probs: &[f32],
        ref_log_probs: &[f32],
        values: &mut [f32],
        derivatives: &mut [f32],
    ) -> Result<()> {
        let request =
            PythonCall::new("divergence", json!({})).with("log_probs", log_probs).with("ref_log_probs", ref_log_probs);
        self.call_with_outputs(request, &mut [values, derivatives]).map(drop)
    }

    pub fn coefficient(&mut self, progress: &abi::Progress) -> Result<f64> {
        let fields = json!({"step": progress.step, "total_steps": progress.total_steps});
        let (coefficient, _) = self.call_with_outputs(PythonCall::new("coefficient", fields), &mut [])?;
        Ok(coefficient)
    }

    pub fn observe(&mut self, kl: f64, samples: usize) -> Result<()> {
        self.call(PythonCall::new("observe", json!({"samples": samples})).with("kl", &[kl])).map(drop)
    }

    pub fn prepare(&mut self, mini_batch: &LossBatch) -> Result<()> {
        self.call(self.loss_call("prepare", mini_batch)).map(drop)
    }

    pub fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32]) -> Result<(f64, Report)> {
        self.call_with_outputs(self.loss_call("loss", batch), &mut [gradient])
    }

    pub fn compare(
        &mut self,
        pairs: &PairColumns,
        losses: &mut [f32],
        derivatives: &mut [f32],
        rewards: &mut [f32],
    ) -> Result<()> {
        let request = PythonCall::new("compare", json!({}))
            .with("scores", pairs.scores)
            .with_if(self.needs.contains(Needs::REFERENCE), "references", pairs.references)
            .with("margins", pairs.margins)
            .with("lengths", pairs.lengths);
        self.call_with_outputs(request, &mut [losses, derivatives, rewards]).map(drop)
    }

    pub fn select(&mut self, selection: &Selection, proposed: &[u64]) -> Result<Vec<u64>> {
        let mut fields = selection_fields(selection);
        fields["rows"] = proposed.into();
        let (rows, _) = self.call(PythonCall::new("select", fields))?;
        Ok(serde_json::from_value(rows)?)
    }

    pub fn record(&mut self, group: &Group) -> Result<()> {
        let request = PythonCall::new("record", json!({"batch": group.batch, "row": group.row}))
            .with("scores", group.scores)
            .with_if(self.needs.contains(Needs::EPISODES), "episodes", group.episodes);
        self.call(request).map(drop)
    }

    pub fn replay(&mut self, selection: &Selection) -> Result<Vec<u8>> {
        let (_, episodes) = self.call(PythonCall::new("replay", selection_fields(selection)))?;
        Ok(episodes)
    }

    fn loss_call(&self, method: &'static str, batch: &LossBatch) -> PythonCall {
        PythonCall::new(method, json!({"total_tokens": batch.total_tokens, "total_sequences": batch.total_sequences}))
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

fn selection_fields(selection: &Selection) -> Value {
    let Selection { batch, seed, batch_size, row_count, .. } = selection;
    json!({"batch": batch, "seed": seed, "batch_size": batch_size, "row_count": row_count})
}

fn response_call(method: &'static str, response: &Response) -> PythonCall {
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
    PythonCall::new(method, fields).with("tokens", response.tokens).with("mask", response.mask)
}
