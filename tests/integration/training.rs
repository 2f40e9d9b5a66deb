//! Tests of what a run learns, and of the settings that must not change that.

use candle_core::DType;
use serde_json::{Value, json};

use crate::common::{Sandbox, column, distance, json_lines, number};
use crate::{OFFLINE, ONLINE, VAL, rows, without_timing};

#[test]
fn ppo_and_grpo_learn_with_full_fine_tuning_or_with_lora() {
    let sandbox = Sandbox::new();
    let task = format!(
        "{ONLINE} {VAL} plugins.reward=regex:pattern=^.?e val.temperature=1 val.every=100 trainer.steps=30 \
         data.batch_size=8 rollout.n=8 actor.eps=1e-8 actor.lr=3e-3"
    );
    for (out, extra) in [("ppo", "--plugin low_var_kl"), ("grpo", "--plugin grpo"), ("lora", "model.lora_rank=8")] {
        let steps = sandbox.train(out, &format!("{task} {extra}"));
        let [before, after] = [0, 30].map(|step| number(&steps[step], "val-core/arithmetic/acc/mean@1"));
        assert!(before < 0.25, "{out}: from {before} to {after}");
        assert!(after > 0.8, "{out}: from {before} to {after}");
    }
}

#[test]
fn a_seeded_run_is_deterministic_on_any_number_of_threads() {
    let mut sandbox = Sandbox::new();
    let settings = format!("{ONLINE} {VAL} --plugin low_var_kl actor.shuffle=true actor.mini_batch_size=2 val.every=1");
    let first = sandbox.train("first", &settings);
    sandbox.train("other_seed", &format!("{settings} data.seed=1"));
    sandbox.env.push(("RAYON_NUM_THREADS", "3".into()));
    assert_eq!(without_timing(&sandbox.train("again", "first/config.yaml")), without_timing(&first));
    assert!(sandbox.has_same_weights("first/model", "again/model"));
    assert!(sandbox.has_same_weights("first/critic", "again/critic"));
    assert!(!sandbox.has_same_weights("first/model", "other_seed/model"));
}

/// Gradient norms are compared too, since clipping and Adam would hide a wrong scale in the weights.
#[test]
fn every_loss_aggregation_mode_gives_the_same_gradient_for_any_micro_batch_size() {
    let sandbox = Sandbox::new();
    let row = |index: usize| {
        let length = 1 + index * 5 % 11;
        let mask: Vec<bool> = (0..length).map(|token| index != 3 && (token + index) % 4 != 1).collect();
        json!({
            "prompt_ids": vec![9; 1 + index % 3],
            "response_ids": (10 + index..).take(length).collect::<Vec<_>>(),
            "response_mask": mask,
            "reward": index % 3,
        })
    };
    sandbox.write_rows("ragged.jsonl", (0..8).map(row));
    let settings = format!(
        "{OFFLINE} data.train_files=ragged.jsonl data.batch_size=8 trainer.steps=1 actor.epochs=2 \
         actor.entropy_coeff=0.1 critic.path=models/llama_critic --plugin low_var_kl --plugin fixed_kl:kl_coef=0.5 \
         reference.path=ppo_step/separate_ref/ref_model"
    );
    let mut norms = Vec::new();
    for mode in ["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"] {
        let [whole, split] = [8, 3].map(|size| {
            let job = format!("{settings} actor.loss_agg_mode={mode} actor.micro_batch_size={size}");
            sandbox.train(&format!("{mode}{size}"), &job).remove(0)
        });
        for name in [
            "actor/grad_norm",
            "critic/grad_norm",
            "actor/loss",
            "actor/kl_loss",
            "actor/entropy_loss",
            "critic/vf_loss",
        ] {
            assert!((number(&split, name) / number(&whole, name) - 1.0).abs() < 1e-3, "{name} under {mode}");
        }
        sandbox.assert_same_update(
            &format!("{mode}3/model"),
            &sandbox.weights(&format!("{mode}8/model")),
            "models/llama",
        );
        assert!(!norms.contains(&whole["actor/grad_norm"]), "{mode} is no different");
        norms.push(whole["actor/grad_norm"].clone());
    }
}

#[test]
fn with_a_temperature_the_first_ratio_is_1_and_the_sampler_has_the_latest_weights() {
    let sandbox = Sandbox::new();
    let settings = format!(
        "{ONLINE} rollout.temperature=0.6 rollout.top_k=50 --plugin low_var_kl algorithm.kl_in_reward=true \
         trainer.steps=3"
    );
    let reused = sandbox.train("reused", &settings);
    assert!(number(&reused[0], "actor/kl_loss") < 1e-8);
    assert!(number(&reused[0], "actor/reward_kl_penalty").abs() < 1e-5);
    assert!(number(&reused[2], "actor/kl_loss") > 1e-3);
    for step in reused.iter() {
        assert!(number(step, "actor/ppo_kl").abs() < 1e-5);
        assert_eq!(number(step, "actor/pg_clipfrac"), 0.0);
    }

    for step in sandbox.train("recomputed", &format!("{settings} rollout.recompute_log_probs=true")) {
        assert!(number(&step, "training/rollout_log_probs_diff_max") < 1e-4);
    }
    sandbox.assert_same_update("reused/model", &sandbox.weights("recomputed/model"), "models/llama");
}

#[test]
fn no_forward_pass_is_repeated() {
    let sandbox = Sandbox::new();
    let flops = |out: &str, settings: &str| -> Vec<f64> {
        sandbox
            .train(out, settings)
            .iter()
            .map(|step| number(step, "perf/flops_per_second") * number(step, "timing_s/step"))
            .collect()
    };
    // The actor's forward and backward pass cost three forward passes. The reference adds a fourth, in the first epoch
    // only.
    let offline = flops("offline", &format!("{OFFLINE} data.batch_size=48 --plugin grpo --plugin low_var_kl"));
    assert!((offline[0] / offline[1] - 4.0 / 3.0).abs() < 1e-6, "{offline:?}");
    let online = format!("{ONLINE} --plugin grpo rollout.n=8");
    let reused = flops("reused", &online)[0];
    let recomputed = flops("recomputed", &format!("{online} rollout.recompute_log_probs=true"))[0];
    assert!(reused < 0.85 * recomputed);
    let shared = flops("shared", &online)[0];
    let unshared = flops("unshared", &format!("{online} model.share_prefixes=false"))[0];
    assert!(shared < 0.6 * unshared);
}

#[test]
fn half_precision_weights_keep_a_tiny_update() {
    let sandbox = Sandbox::new();
    for (name, dtype) in [("bf16", DType::BF16), ("f16", DType::F16)] {
        sandbox.copy_model("llama", name);
        sandbox.edit_weights(name, |weights| {
            for w in weights.values_mut() {
                *w = w.to_dtype(dtype).unwrap();
            }
        });
        let settings = format!(
            "{OFFLINE} model.path={name} trainer.steps=1 actor.lr=1e-6 actor.eps=1e-12 actor.weight_decay=0 --plugin \
             low_var_kl"
        );
        assert_eq!(number(&sandbox.train(&format!("{name}_run"), &settings)[0], "actor/kl_loss"), 0.0);

        let key = "model.layers.0.mlp.up_proj.weight";
        let start = &sandbox.weights(name)[key];
        let end = &sandbox.weights(&format!("{name}_run/model"))[key];
        // Adam's first step moves every weight by the learning rate.
        let moved = distance(start, end) / (start.elem_count() as f64).sqrt();
        assert_eq!(end.dtype(), DType::F32, "{name} moved by {moved}");
        assert!((moved / 1e-6 - 1.0).abs() < 0.02, "{name} moved by {moved}");
    }
}

#[test]
fn tied_embeddings_stay_one_tensor_and_export_in_the_precision_asked_for() {
    let sandbox = Sandbox::new();
    sandbox.train("run", &format!("{OFFLINE} model.export_dtype=bf16"));
    let weights = sandbox.weights("run/model");
    assert!(!weights.contains_key("lm_head.weight"));
    assert!(weights.values().all(|tensor| tensor.dtype() == DType::BF16));
    sandbox.train("onward", &format!("{OFFLINE} model.path=run/model critic.path=run/critic"));
}

#[test]
fn a_new_value_head_starts_at_zero_and_warms_up_before_the_actor() {
    let sandbox = Sandbox::new();
    let steps =
        sandbox.train("run", &format!("{ONLINE} trainer.steps=4 trainer.critic_warmup=3 actor.lr_warmup_steps=2"));
    assert_eq!(steps[0]["critic/values/min"], 0.0);
    assert_eq!(steps[0]["critic/values/max"], 0.0);
    assert!(number(&steps[1], "critic/values/max") > 0.0);
    assert_eq!(
        steps.iter().map(|step| step["actor/lr"].as_f64()).collect::<Vec<_>>(),
        [None, None, Some(0.0), Some(0.005)]
    );
}

#[test]
fn a_critic_and_a_reference_are_loaded_only_when_needed() {
    let sandbox = Sandbox::new();
    let settings = format!("train {ONLINE} critic.model.path=./nowhere reference.path=./absent");
    let stderr = sandbox.run(&format!("{settings} --plugin grpo --out run")).stderr;
    assert!(stderr.contains("not applying, since `grpo` uses no critic"), "{stderr}");
    assert!(stderr.contains("no KL term is on: reference.path"), "{stderr}");
    assert!(!sandbox.path("run/critic").exists());
    sandbox.run_expecting_error(&settings, &["./nowhere"]);
    sandbox.run_expecting_error(&format!("{settings} --plugin grpo --plugin low_var_kl"), &["./absent"]);
}

#[test]
fn validation_runs_at_step_0_every_n_steps_and_at_the_end_and_equals_eval() {
    let sandbox = Sandbox::new();
    let steps =
        sandbox.train("run", &format!("{ONLINE} {VAL} trainer.steps=5 trainer.test_freq=2 val.temperature=1 val.n=2"));
    let name = "val-core/arithmetic/acc/mean@2";
    assert_eq!(
        steps.iter().filter(|step| step[name].is_number()).map(|step| &step["step"]).collect::<Vec<_>>(),
        [0, 2, 4, 5]
    );
    let scored: Value =
        serde_json::from_str(&sandbox.run("eval run/config.yaml model.path=run/model --json").stdout).unwrap();
    assert_eq!(scored[name], steps[5][name]);
    assert!(scored[name] != steps[0][name]);
}

#[test]
fn eval_names_its_model_and_scores_the_trained_one_of_a_runs_folder() {
    let sandbox = Sandbox::new();
    let settings = format!("{ONLINE} {VAL} val.every=2 reward.model.path=models/llama_reward");
    let name = "val-core/arithmetic/reward/mean@1";
    let steps = sandbox.train("it's,a=run", &settings);
    let eval = |arguments: &str| {
        let output = sandbox.run(&format!("eval --json {arguments}"));
        (number(&serde_json::from_str(&output.stdout).unwrap(), name), output.stderr)
    };
    let before = number(&steps[0], name);
    let after = number(&steps[2], name);
    let (score, stderr) = eval("it's,a=run");
    assert_eq!(score, after, "{stderr}");
    assert!(after != before, "{stderr}");
    assert!(stderr.contains("a=run/model"), "{stderr}");
    assert!(!stderr.contains("not applying"), "{stderr}");
    let (score, stderr) = eval("it's,a=run/config.yaml actor.lr=1");
    assert_eq!(score, before, "{stderr}");
    assert!(stderr.contains("models/llama"), "{stderr}");
    assert!(stderr.contains("untrained"), "{stderr}");
    assert!(stderr.contains("only samples: actor.lr\n"), "{stderr}");
    assert_eq!(stderr.matches("not applying").count(), 1, "{stderr}");
    std::fs::remove_dir_all(sandbox.path("it's,a=run/model")).unwrap();
    let (score, stderr) = eval("it's,a=run");
    assert_eq!(score, after, "{stderr}");
    assert!(stderr.contains("step-000002/actor"), "{stderr}");
    sandbox.run_expecting_error("eval models/llama", &["model.path=models/llama"]);
}

#[test]
fn a_run_continues_from_an_adapter() {
    let sandbox = Sandbox::new();
    let first = sandbox.run(&format!(
        "train --out first {ONLINE} model.lora_rank=2 model.lora_alpha=5 \
        model.lora_targets=[v_proj,up_proj] actor.eps=1e-8"
    ));
    assert!(first.stderr.contains("covers the critic too"), "{}", first.stderr);
    let next = format!("{ONLINE} --plugin grpo --plugin low_var_kl actor.lr=0");
    let kl = |out: &str, start: &str| number(&sandbox.train(out, &format!("{next} {start}"))[0], "actor/kl_loss");
    // With verl's key, the base model stays the reference policy, as it does in verl.
    let verls = "actor_rollout_ref.model.lora_adapter_path=first/adapter actor_rollout_ref.model.lora_rank=64";
    assert!(kl("verls", verls) > 1e-4);
    assert_eq!(kl("ours", "model.path=first/adapter"), 0.0);
    kl("merged", "model.path=first/model");
    for run in ["verls", "ours"] {
        assert!(sandbox.has_same_weights(&format!("{run}/model"), "first/model"));
        assert_eq!(sandbox.read(&format!("{run}/samples.jsonl")), sandbox.read("merged/samples.jsonl"));
    }
    assert!(sandbox.run("train ours/config.yaml --out ours trainer.steps=3").stderr.contains("Resuming after step 2"));
    let eval = |model: &str| {
        let small = "data.val_max_samples=4 val.show=4 data.max_response_length=8";
        sandbox.run(&format!("eval {model} {VAL} {small} --plugin regex:pattern=e")).stdout
    };
    let adapted = eval("model.path=first/adapter");
    assert_eq!(adapted, eval("model.path=first/model"));
    assert_eq!(adapted, eval("verls"));
    assert!(adapted != eval("model.path=models/llama"));

    sandbox.run_expecting_error(&format!("train {next} {verls} model.path=models/gpt2"), &["not in this model"]);
    sandbox.run_expecting_error(&format!("train {next} model.path=first/critic_adapter"), &["TOKEN_CLS"]);
    sandbox.run_expecting_error(
        &format!("train {next} model.lora_adapter=absent"),
        &["the adapter absent does not exist"],
    );
    let dry_run = sandbox.run(&format!("train --dry-run {next} model.lora_adapter=absent"));
    assert!(dry_run.stderr.contains("warning: the adapter"));
    sandbox.edit_json("first/adapter/adapter_config.json", |config| config["lora_alpha"] = 6.into());
    sandbox
        .run_expecting_error("train verls/config.yaml --out verls trainer.steps=3", &["model.lora_adapter", "changed"]);
    sandbox.edit_json("first/adapter/adapter_config.json", |config| config["use_dora"] = true.into());
    sandbox.run_expecting_error(&format!("train {next} {verls}"), &["first/adapter", "use_dora"]);
}

#[test]
fn validation_gives_mean_best_and_majority_for_each_source() {
    let sandbox = Sandbox::new();
    sandbox.write_rows("val.jsonl", ["a", "a", "b"].map(|source| json!({"prompt": "?", "data_source": source})));
    let eval = format!("eval {ONLINE} data.val_files=val.jsonl val.n=4 val.temperature=1 val.dump_dir=dump --json");
    let scored: Value = serde_json::from_str(&sandbox.run(&eval).stdout).unwrap();
    let dumped = column(&json_lines(&sandbox.read("dump/0.jsonl")), "score");
    let shares: Vec<f64> = dumped.chunks(4).map(|scores| scores.iter().sum::<f64>() / 4.0).collect();
    assert!(shares.iter().any(|share| share.fract() != 0.0), "{shares:?}");
    for (source, shares) in [("a", &shares[..2]), ("b", &shares[2..])] {
        let check = |name: &str, exact: fn(f64) -> f64, within: f64| {
            let want = shares.iter().copied().map(exact).sum::<f64>() / shares.len() as f64;
            let got = number(&scored, &name.replace('*', &format!("{source}/acc")));
            assert!((got - want).abs() < within, "{name} of {source} is {got}, not {want}");
        };
        // The tolerance of 0.05 is three standard errors of the bootstrap's 1,000 samples.
        check("val-core/*/mean@4", |p| p, 1e-12);
        check("val-core/*/best@4/mean", |p| 1.0 - (1.0 - p).powi(4), 0.05);
        check("val-aux/*/worst@2/mean", |p| p * p, 0.05);
        // Every answer differs, so the majority vote picks one at random.
        check("val-core/*/maj@4/mean", |p| p, 0.05);
    }
}

#[test]
fn dynamic_sampling_replaces_groups_with_no_signal() {
    let sandbox = Sandbox::new();
    let settings = format!("{ONLINE} --plugin grpo rollout.n=2 data.batch_size=6");
    assert!(number(&sandbox.train("plain", &settings)[0], "training/signal_ratio") < 1.0);
    let filter = format!("{settings} algorithm.filter_groups.enable=true algorithm.filter_groups.metric=acc");
    for step in sandbox.train("filtered", &format!("{filter} rollout.dump_dir=dump")) {
        assert!(number(&step, "train/num_gen_batches") > 1.0);
        assert_eq!(step["training/signal_ratio"], 1.0);
        let scores = column(&json_lines(&sandbox.read(&format!("dump/{}.jsonl", step["step"]))), "score");
        assert_eq!(scores.len(), 12, "{scores:?}");
        assert!(scores.chunks(2).all(|pair| pair[0] != pair[1]), "{scores:?}");
    }
    let hopeless =
        format!("{filter} plugins.reward=regex:pattern=impossible algorithm.filter_groups.max_num_gen_batches=3");
    assert_eq!(column(&sandbox.train("hopeless", &hopeless), "train/num_gen_batches"), [3.0, 3.0]);
    assert_eq!(sandbox.events("hopeless", "refill").len(), 2);
    sandbox.run_expecting_error(&format!("train {filter} algorithm.filter_groups.metric=style"), &["gave no `style`"]);
}

#[test]
fn rejection_and_bypass_change_what_is_learned_from_stale_rows() {
    let sandbox = Sandbox::new();
    let settings = format!("{OFFLINE} data.train_files=inputs/offline/small_ids.jsonl trainer.steps=1");
    let weighted = &sandbox.train("weighted", &settings)[0];
    assert_eq!(weighted["actor/ppo_kl"], 0.0);
    assert!(number(weighted, "rollout_corr/rollout_is_mean") < 0.5);
    // In bypass mode the ratio is against the stored log-probabilities, whose KL the rollout correction also reports.
    let bypassed = &sandbox.train("bypassed", &format!("{settings} algorithm.bypass=true"))[0];
    assert!((number(bypassed, "actor/ppo_kl") - number(weighted, "rollout_corr/kl")).abs() < 1e-4);

    let rejecting = format!("{settings} algorithm.rejection=token_k2 algorithm.rejection_threshold");
    let share =
        number(&sandbox.train("some", &format!("{rejecting}=12"))[0], "rollout_corr/rollout_rs_masked_fraction");
    assert!(0.0 < share, "{share}");
    assert!(share < 1.0, "{share}");
    assert!(!sandbox.has_same_weights("some/model", "weighted/model"), "{share}");
    sandbox.train("none", &format!("{rejecting}=1000"));
    assert!(sandbox.has_same_weights("none/model", "weighted/model"));
    assert!(sandbox.train("all", &format!("{rejecting}=1e-9"))[0]["actor/loss"].is_null());
    assert_eq!(sandbox.events("all", "all_rejected").len(), 1);
    sandbox.run_expecting_error(&format!("train {OFFLINE} algorithm.bypass=true"), &["rollout_log_probs"]);
}

#[test]
fn a_score_reaches_the_kept_tokens_when_the_last_ones_are_rejected() {
    let sandbox = Sandbox::new();
    let row = |(reward, log_probs)| {
        json!({
            "prompt_ids": [9],
            "response_ids": [30, 31, 32],
            "reward": reward,
            "rollout_log_probs": log_probs,
        })
    };
    sandbox.write_rows("rows.jsonl", [(3, [-6, -40, -40]), (-2, [-40, -6, -40])].map(row));
    let settings = format!(
        "{OFFLINE} data.train_files=rows.jsonl data.batch_size=2 trainer.steps=1 algorithm.rejection=token_k2 \
         algorithm.rejection_threshold=100"
    );
    for estimator in ["gae", "reinforce_plus_plus"] {
        let step = &sandbox.train(estimator, &format!("{settings} --plugin {estimator}"))[0];
        let names = ["rollout_corr/rollout_rs_masked_fraction", "critic/returns/max", "critic/returns/min"];
        assert_eq!(names.map(|name| number(step, name)), [4.0 / 6.0, 3.0, -2.0], "{estimator}");
    }
}

#[test]
fn in_bypass_mode_each_update_rejects_and_weighs_by_the_current_policy() {
    let sandbox = Sandbox::new();
    let bypass = format!("{ONLINE} --plugin grpo trainer.steps=1 actor.epochs=2 algorithm.bypass=true");
    let rejecting = format!("{bypass} algorithm.rejection=token_k1 algorithm.rejection_threshold");
    let share = |out: &str, band: &str| {
        number(&sandbox.train(out, &format!("{rejecting}={band}"))[0], "rollout_corr/rollout_rs_masked_fraction")
    };
    // The first update is on-policy, so only the second update's tokens can be rejected.
    assert!((0.05..=0.5).contains(&share("narrow", "0.95_1.05")));
    assert_eq!(share("wide", "1e-9_1e9"), 0.0);
    sandbox.train("plain", &bypass);
    assert!(sandbox.has_same_weights("wide/model", "plain/model"));
    assert!(!sandbox.has_same_weights("narrow/model", "plain/model"));

    // With no cap on the importance weights and no clipping, the two losses have the same gradient.
    let weighted = format!("{bypass} algorithm.bypass_loss=reinforce algorithm.importance=token");
    sandbox.train("reinforce", &format!("{weighted} algorithm.importance_threshold=1e9"));
    sandbox.train(
        "unclipped",
        &format!("{bypass} --plugin vanilla:clip_ratio_low=1,clip_ratio_high=1e9,clip_ratio_c=1e9"),
    );
    sandbox.assert_same_update("reinforce/model", &sandbox.weights("unclipped/model"), "models/llama");

    let all = format!(
        "{weighted} algorithm.importance_normalize=true algorithm.rejection=seq_max_k2 \
        algorithm.rejection_threshold=0.1"
    );
    for size in [1, 12] {
        sandbox.train(&size.to_string(), &format!("{all} actor.micro_batch_size={size}"));
    }
    sandbox.assert_same_update("1/model", &sandbox.weights("12/model"), "models/llama");
}

#[test]
fn stored_rollouts_train_offline_only_at_their_own_temperature() {
    let sandbox = Sandbox::new();
    let rollout = format!("rollout {ONLINE} data.train_max_samples=5 rollout.temperature=0.6 --out stored.parquet");
    sandbox.run(&rollout);
    sandbox.run_expecting_error(&rollout, &["stored.parquet already exists"]);
    let stored = rows(&sandbox, "stored.parquet");
    assert_eq!(stored.len(), 15);
    for group in stored.chunks(3) {
        assert_eq!(group[0].uid, group[2].uid);
        assert!(group[0].response_ids != group[1].response_ids);
        assert_eq!(group[0].reward, Some(group[0].response.as_ref().unwrap().contains('e').into()));
    }

    let train = format!("{OFFLINE} data.train_files=stored.parquet data.batch_size=15");
    sandbox.run_expecting_error(&format!("train {train}"), &["stored.parquet", "rollout.temperature=0.6"]);
    let steps = sandbox.train("run", &format!("{train} rollout.temperature=0.6"));
    assert!((number(&steps[0], "rollout_corr/rollout_is_mean") - 1.0).abs() < 1e-4);
    assert!(number(&steps[1], "rollout_corr/rollout_is_eff_sample_size") < 0.999);
    sandbox
        .train("unweighted", &format!("{train} rollout.temperature=0.6 algorithm.rollout_correction.rollout_is=null"));
    assert!(!sandbox.has_same_weights("run/model", "unweighted/model"));
}

#[test]
fn files_of_format_version_1_still_open() {
    let sandbox = Sandbox::new();
    let stored = rows(&sandbox, "v1/trajectories.parquet");
    let provenance = stored[0].origin.source.provenance.as_ref().unwrap();
    assert_eq!(stored.len(), 8);
    assert_eq!(provenance.temperature, 0.7);
    assert_eq!(provenance.n, 2);
    let steps = sandbox.train("run", "v1/config.yaml");
    assert!((number(&steps[1], "rollout_corr/rollout_is_mean") - 1.0).abs() < 1e-4);
    assert_eq!(steps[1]["actor/kl_coef"], 0.02);
    sandbox.write("later.yaml", "version: 2");
    sandbox.run_expecting_error("train later.yaml", &["later.yaml", "version is 2"]);
}

#[test]
#[ignore = "downloads SmolLM2 from the hub, and takes minutes"]
fn slow_serial_the_demo_learns() {
    let mut sandbox = Sandbox::new();
    sandbox.env.clear();
    let steps = sandbox.train("run", "--plugin gae --plugin low_var_kl");
    let [before, after] = [0, 10].map(|step| number(&steps[step], "val-core/arithmetic/acc/mean@1"));
    assert!(before < 0.35, "from {before} to {after}");
    assert!(after >= 0.65, "from {before} to {after}");
}

#[test]
fn responses_with_zero_advantage_are_skipped_and_the_update_is_the_same() {
    let sandbox = Sandbox::new();
    let rare = "--plugin regex:pattern=the|an data.batch_size=8 actor.mini_batch_size=2";
    for (name, job) in
        [("online", format!("{ONLINE} {rare}")), ("offline", format!("{OFFLINE} actor.mini_batch_size=8"))]
    {
        // A target KL, even one that is never reached, needs every response, so none is skipped.
        let [skipped, whole] = [("skipped", ""), ("whole", "guard.target_kl=1e9")]
            .map(|(out, extra)| sandbox.train(&format!("{name}-{out}"), &format!("{job} --plugin grpo {extra}")));
        let share = |steps: &[serde_json::Value]| column(steps, "perf/skipped_ratio").iter().sum::<f64>() / 2.0;
        assert_eq!(share(&whole), 0.0, "{name}: {}", share(&skipped));
        assert!((0.1..0.95).contains(&share(&skipped)), "{name}: {}", share(&skipped));
        let want = sandbox.weights(&format!("{name}-whole/model"));
        sandbox.assert_same_update(&format!("{name}-skipped/model"), &want, "models/llama");
        for metric in ["actor/grad_norm", "actor/loss", "actor/entropy"] {
            assert!((number(&skipped[0], metric) - number(&whole[0], metric)).abs() < 1e-5, "{name}: {metric}");
        }
    }
    for other in ["--plugin dro", "--plugin low_var_kl", "actor.entropy_coeff=0.01"] {
        let steps = sandbox.train(&other.replace([' ', '-'], ""), &format!("{ONLINE} {rare} --plugin grpo {other}"));
        assert_eq!(column(&steps, "perf/skipped_ratio"), [0.0; 2], "{other}");
    }
}
