//! The built-in plugins, called through the C ABI, and the trainer's own arithmetic, compared with verl.

use candle_core::{Device, Tensor};
use rlhf_core::{AdvantageBatch, LossBatch, Needs, Response};
use rlhf_host::{Instance, Registry};
use rlhf_model::{AdamW, AdamWConfig, Cpu, Gradients, Kernels, Parameter};
use rlhf_settings::{DraftSettings, Inputs, Learning, Section};
use rlhf_train::correction::{LogProbs, RolloutCorrection};
use rlhf_train::learner::learning_rate;
use rlhf_train::loss::{Aggregator, apply_kl_penalty, count_unmasked, value_loss, weighted};
use serde_json::Value;

use crate::common::plugin;
use crate::{Case, Tolerance, cases, doubles, floats, ids};

const CLOSE: Tolerance = Tolerance { absolute: 1e-5, relative: 1e-4 };

/// Formats a JSON value as it would be written on the command line.
fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string().replace('"', ""), Into::into)
}

/// Creates the plugin that `params[key]` names, with those of `params` that it accepts.
fn plugin_for(kind: &str, params: &Value, key: &str) -> Instance {
    let descriptor = plugin(&format!("{kind}/{}", text(&params[key]))).descriptor().clone();
    let given = params.as_object().unwrap().iter().filter(|(name, _)| descriptor.has_param(name));
    let given: Vec<_> = given.map(|(name, value)| (name.clone(), text(value))).collect();
    Instance::create(&descriptor, &given).unwrap()
}

/// A case's response mask, with its rows concatenated.
struct PackedMask {
    /// Sequence `i` has the tokens from `offsets[i]` to `offsets[i + 1]`.
    offsets: Vec<usize>,
    mask: Vec<bool>,
}

impl Case {
    fn packed_mask(&self) -> PackedMask {
        let mut offsets = vec![0];
        let mut mask = Vec::new();
        for row in self.inputs["response_mask"].as_array().unwrap() {
            mask.extend(ids(row).into_iter().map(|flag| flag == 1));
            offsets.push(mask.len());
        }
        PackedMask { offsets, mask }
    }

    fn input(&self, name: &str) -> Vec<f32> {
        floats(&self.inputs[name])
    }

    /// Returns an aggregator with the case's totals, or with verl's defaults for those that it lacks.
    fn aggregator(&self, PackedMask { offsets, mask }: &PackedMask) -> Aggregator {
        let mut learning = Learning::default();
        learning.set("loss_agg_mode", &self.params["loss_agg_mode"]).unwrap();
        let total = |name: &str, default: usize| self.params[name].as_f64().unwrap_or(default as f64);
        let spans = || offsets.windows(2).map(|span| &mask[span[0]..span[1]]);
        Aggregator {
            mode: learning.loss_agg_mode,
            tokens: total("batch_num_tokens", count_unmasked(mask)) as usize,
            sequences: total("global_batch_size", spans().filter(|mask| mask.contains(&true)).count()) as usize,
            scale_factor: total("loss_scale_factor", spans().map(<[bool]>::len).max().unwrap()),
        }
    }

    /// Returns each token's weight in the loss, which verl multiplies by the data-parallel size.
    fn weights(&self, packed: &PackedMask) -> Vec<f32> {
        let ranks = self.params["dp_size"].as_f64().unwrap_or(1.0) as f32;
        self.aggregator(packed)
            .weights(&packed.offsets, &packed.mask)
            .into_iter()
            .map(|weight| weight * ranks)
            .collect()
    }
}

#[test]
fn advantages() {
    for case in cases("advantage.json", |_| true) {
        let PackedMask { offsets, mask } = case.packed_mask();
        let uids = case.inputs["uid"].as_array().cloned().unwrap_or(vec![Value::Null; offsets.len() - 1]);
        let groups: Vec<u32> =
            uids.iter().map(|uid| uids.iter().position(|first| first == uid).unwrap() as u32).collect();
        let named = case.inputs["reward_components"].as_object().into_iter().flatten();
        let components: Vec<(&str, Vec<f32>)> = named.map(|(name, values)| (name.as_str(), floats(values))).collect();
        let components: Vec<(&str, &[f32])> = components.iter().map(|(name, values)| (*name, &values[..])).collect();
        let rewards = case.input("token_level_rewards");
        let values = case.input("values");
        let baselines = case.input("reward_baselines");
        let old = case.input("old_log_probs");
        let squares = case.input("sum_pi_squared");

        let mut batch = AdvantageBatch::default();
        batch.offsets = &offsets;
        batch.mask = &mask;
        batch.group_ids = &groups;
        batch.components = &components;
        batch.rewards = &rewards;
        batch.values = &values;
        batch.baselines = &baselines;
        batch.old_log_probs = &old;
        batch.sum_pi_squared = &squares;
        let estimate = plugin_for("advantage", &case.params, "adv_estimator").estimate(&batch);
        match (estimate, case.expected["error"].as_str()) {
            (Ok(got), None) => {
                CLOSE.check_where(&case.name, got.advantages, &case.expected["advantages"], |token| mask[token]);
                CLOSE.check_where(&case.name, got.returns, &case.expected["returns"], |token| mask[token]);
            }
            (Err(error), Some(cause)) => {
                let fragments =
                    if cause == "group_too_small" { "group is too small" } else { "too few tokens to whiten" };
                assert!(format!("{error:#}").contains(fragments), "{}: {error:#}", case.name);
            }
            (got, want) => panic!("{}: got {got:?}, where the error should be {want:?}", case.name),
        }
    }
}

#[test]
fn kl_estimators() {
    for case in cases("kl.json", |params| params["op"] == "estimator") {
        let packed = case.packed_mask();
        let want = &case.expected;
        let mut estimator = plugin_for("kl", &case.params, "kl_loss_type");
        let got = estimator.divergence(&case.input("log_prob"), &case.input("ref_log_prob")).unwrap();
        let weights = case.weights(&packed);
        CLOSE.check(&case.name, [weighted(&weights, &got.values).sum::<f64>()], &want["loss"]);
        CLOSE.check(&case.name, weighted(&weights, &got.derivatives), &want["grad_log_prob"]);
        CLOSE.check_where(&case.name, got.values, &want["kl"], |token| packed.mask[token]);
        CLOSE.check_where(&case.name, got.derivatives, &want["dkl_dlog_prob"], |token| packed.mask[token]);
    }
}

#[test]
fn kl_controllers() {
    for case in cases("kl.json", |params| params["op"] == "controller") {
        let mut control = plugin_for("kl-control", &case.params["kl_ctrl"], "type");
        let updates =
            doubles(&case.inputs["current_kl"]).into_iter().zip(ids(&case.inputs["n_steps"]).into_iter().cycle());
        let after = updates.map(|(kl, samples)| {
            control.observe(kl, samples as usize).and_then(|()| control.coefficient(1, 1)).unwrap()
        });
        CLOSE.check(&case.name, after, &case.expected["kl_coef_after"]);
    }
}

#[test]
fn kl_in_the_reward() {
    for case in cases("kl.json", |params| params["op"] == "kl_in_reward") {
        let PackedMask { offsets, mask } = case.packed_mask();
        let want = &case.expected;
        let mut estimator = plugin_for("kl", &case.params, "kl_penalty");
        let mut control = plugin_for("kl-control", &case.params["kl_ctrl"], "type");
        let mut rewards = case.input("token_level_scores");
        let old = case.input("old_log_probs");
        let reference = case.input("ref_log_prob");
        let coefficient = control.coefficient(1, 1).unwrap();
        let sequences = offsets.len() - 1;
        let mut kl = 0.0;
        for span in offsets.windows(2).map(|span| span[0]..span[1]) {
            let sequence_kl = apply_kl_penalty(
                &mut rewards[span.clone()],
                &mask[span.clone()],
                &old[span.clone()],
                &reference[span],
                &mut estimator,
                coefficient,
            );
            kl += sequence_kl.unwrap() / sequences as f64;
        }
        control.observe(kl, sequences).unwrap();
        CLOSE.check(&case.name, rewards, &want["token_level_rewards"]);
        CLOSE.check(&case.name, [kl], &want["metrics"]["actor/reward_kl_penalty"]);
        CLOSE.check(&case.name, [coefficient], &want["metrics"]["actor/reward_kl_penalty_coeff"]);
        CLOSE.check(&case.name, [control.coefficient(1, 1).unwrap()], &want["kl_coef_after"]);
    }
}

#[test]
fn policy_losses() {
    for case in cases("policy_loss.json", |_| true) {
        let packed = case.packed_mask();
        let weights = case.weights(&packed);
        let keys = (1..packed.offsets.len() as u64).collect::<Vec<_>>();
        let new = case.input("log_prob");
        let old = case.input("old_log_prob");
        let advantages = case.input("advantages");
        let mut importance = case.input("rollout_is_weights");
        importance.resize(new.len(), 1.0);

        let mut batch = LossBatch::default();
        batch.offsets = &packed.offsets;
        batch.mask = &packed.mask;
        batch.keys = &keys;
        batch.weights = &weights;
        batch.log_probs = &new;
        batch.old_log_probs = &old;
        batch.advantages = &advantages;
        batch.importance = &importance;
        // verl's metrics are means over this micro-batch alone, and its geo_mean counts fully masked sequences too.
        batch.total_tokens = count_unmasked(&packed.mask);
        batch.total_sequences =
            if case.params["loss_mode"] == "geo_mean" { keys.len() } else { case.aggregator(&packed).sequences };
        let mut loss = plugin_for("policy-loss", &case.params, "loss_mode");
        if loss.descriptor().needs(Needs::MINI_BATCH) {
            loss.prepare(&batch).unwrap();
        }
        let got = loss.loss(&batch).unwrap();

        CLOSE.check(&case.name, [got.loss], &case.expected["loss"]);
        CLOSE.check(&case.name, got.gradient, &case.expected["grad_log_prob"]);
        assert_eq!(got.metrics.iter().count(), case.expected["metrics"].as_object().unwrap().len(), "{}", case.name);
        for (name, value) in got.metrics.iter() {
            CLOSE.check(&format!("{} {name}", case.name), [value], &case.expected["metrics"][name]);
        }
    }
}

#[test]
fn value_losses() {
    for case in cases("value_loss.json", |_| true) {
        let packed = case.packed_mask();
        let range = floats(&case.params["cliprange_value"])[0];
        let got = value_loss(&case.input("vpreds"), &case.input("values"), &case.input("returns"), range);
        let weights = case.weights(&packed);
        let clipped = Aggregator { tokens: count_unmasked(&packed.mask), ..case.aggregator(&packed) }
            .token_mean(got.clipped, &packed.mask);
        CLOSE.check(&case.name, [weighted(&weights, &got.losses).sum::<f64>()], &case.expected["loss"]);
        CLOSE.check(&case.name, weighted(&weights, &got.derivatives), &case.expected["grad_vpreds"]);
        CLOSE.check(&case.name, [clipped], &case.expected["metrics"]["critic/vf_clipfrac"]);
    }
}

#[test]
fn rollout_correction() {
    let registry = Registry::search(&[]).unwrap();
    for case in cases("rollout_correction.json", |_| true) {
        let given = case.params.as_object().unwrap().iter();
        let overrides =
            given.map(|(name, value)| format!("algorithm.rollout_correction.{name}='{}'", text(value))).collect();
        let settings = DraftSettings::read(&Inputs { overrides, ..Inputs::default() }, &registry).unwrap().settings;
        let PackedMask { offsets, mask } = case.packed_mask();
        let old = case.input("old_log_prob");
        let rollout = case.input("rollout_log_prob");
        let sequence = |span: &[usize]| {
            let span = span[0]..span[1];
            LogProbs { old: &old[span.clone()], rollout: &rollout[span.clone()], mask: &mask[span] }
        };
        let batch = Vec::from_iter(offsets.windows(2).map(sequence));
        let got = RolloutCorrection::new(&settings.algorithm).unwrap().apply(&batch);

        let weights = &case.expected["rollout_is_weights"];
        let metrics = case.expected["metrics"].as_object().unwrap();
        assert_eq!(got.weights.is_none(), weights.is_null(), "{}", case.name);
        if let Some(got) = got.weights {
            CLOSE.check(&case.name, batch.iter().flat_map(|sequence| got.of(sequence)), weights);
        }
        Tolerance { absolute: 0.0, relative: 0.0 }.check(
            &case.name,
            got.masks.concat(),
            &case.expected["response_mask"],
        );
        assert_eq!(got.metrics.iter().count(), metrics.len(), "{}", case.name);
        for (name, want) in metrics {
            let tolerance = if name.ends_with("_std") { Tolerance { absolute: 1e-3, relative: 1e-4 } } else { CLOSE };
            tolerance.check(&format!("{}: {name}", case.name), got.metrics.get(name), want);
        }
    }
}

#[test]
fn gsm8k_scores() {
    for case in cases("reward.json", |params| params["op"] == "gsm8k") {
        let mut params = case.params.clone();
        params["compare"] = "string".into();
        let mut response = Response::default();
        response.text = case.inputs["solution_str"].as_str().unwrap();
        response.ground_truth = case.inputs["ground_truth"].as_str();
        CLOSE.check(
            &case.name,
            [plugin_for("reward", &params, "op").score(&response).unwrap().score],
            &case.expected["score"],
        );
    }
}

/// Returns the total reward of a response with this score, after a shaper has changed it.
fn shaped_reward(spec: &str, tokens: &[u32], score: f32) -> f32 {
    // The reference data has cases with no tokens, but in rlhf a response always has at least its end token.
    let tokens = if tokens.is_empty() { &[0] } else { tokens };
    let mask = vec![true; tokens.len()];
    let mut rewards = vec![0.0; tokens.len()];
    let mut response = Response::default();
    response.tokens = tokens;
    response.mask = &mask;
    rewards[tokens.len() - 1] = score;
    plugin(spec).shape(&response, &mut rewards).unwrap();
    rewards.iter().sum()
}

#[test]
fn overlong_and_repetition_penalties() {
    for Case { name, params, inputs, expected } in cases("reward.json", |params| params["op"] == "overlong") {
        let spec = format!(
            "length_penalty:max_resp_len={},overlong_len={},penalty_factor={}",
            params["max_resp_len"], params["len"], params["penalty_factor"]
        );
        let responses = ids(&inputs["response_length"]).into_iter().zip(floats(&inputs["score"]).into_iter().cycle());
        CLOSE.check(
            &name,
            responses.map(|(length, score)| shaped_reward(&spec, &vec![0; length as usize], score)),
            &expected["reward"],
        );
    }
    for Case { name, params, inputs, expected } in cases("reward.json", |params| params["op"] == "repetition") {
        let spec =
            format!("repetition_penalty:ngram_size={},max_penalty={}", params["ngram_size"], params["max_penalty"]);
        let responses = inputs["response_ids"].as_array().unwrap().iter();
        CLOSE.check(&name, responses.map(|tokens| shaped_reward(&spec, &ids(tokens), 0.0)), &expected["penalty"]);
    }
}

#[test]
fn learning_rates() {
    let registry = rlhf_host::Registry::search(&[]).unwrap();
    for case in cases("optim.json", |params| params["op"] == "lr_schedule") {
        let params = case.params.as_object().unwrap();
        let keys = params.iter().filter(|(key, _)| !["op", "total_training_steps"].contains(&key.as_str()));
        let overrides =
            keys.map(|(key, value)| format!("actor_rollout_ref.actor.optim.{key}={}", text(value))).collect();
        let learning =
            DraftSettings::read(&Inputs { overrides, ..Inputs::default() }, &registry).unwrap().settings.actor.learning;
        let total = case.params["total_training_steps"].as_u64().unwrap() as usize;
        let steps = case.inputs["steps"].as_u64().unwrap() as usize;
        let rates = (0..steps).map(|step| learning_rate(&learning, step, total));
        Tolerance { absolute: 1e-12, relative: 1e-5 }.check(&case.name, rates, &case.expected["lr"]);
    }
}

#[test]
fn adamw() {
    let tolerance = Tolerance { absolute: 1e-6, relative: 1e-6 };
    let tensor = |values: &Value| Tensor::from_iter(floats(values), &Device::Cpu).unwrap().unsqueeze(0).unwrap();
    for case in cases("optim.json", |params| params["op"] == "adamw") {
        let [rate, epsilon, weight_decay, clip_grad] =
            ["lr", "eps", "weight_decay", "clip_grad"].map(|name| doubles(&case.params[name])[0]);
        let betas = doubles(&case.params["betas"]).try_into().unwrap();
        let mut optimizer = AdamW::new(AdamWConfig { betas, epsilon, weight_decay, clip_grad, offload: false });
        let parameter = |(name, values): (&String, &Value)| Parameter {
            name: name.clone(),
            value: tensor(values),
            trainable: true,
        };
        let parameters: Vec<Parameter> = case.inputs["weights"].as_object().unwrap().iter().map(parameter).collect();

        for (step, given) in case.inputs["grads"].as_array().unwrap().iter().enumerate() {
            let gradients = Gradients::zeros(&parameters).unwrap();
            for (parameter, sum) in gradients.of(&parameters) {
                Cpu.add(sum, &tensor(&given[&parameter.name])).unwrap();
            }
            let norm = optimizer.step(&Cpu, &parameters, &gradients, rate).unwrap();
            match &case.expected["grad_norm"][step] {
                Value::Null => assert!(!norm.is_finite(), "{}", case.name),
                want => tolerance.check(&case.name, [norm], want),
            }
            for Parameter { name, value, .. } in &parameters {
                tolerance.check(
                    &case.name,
                    value.to_vec2::<f32>().unwrap().concat(),
                    &case.expected["weights"][step][name],
                );
            }
        }
    }
}
