//! Every setting takes effect, or is reported as not applying, or is refused.

use std::sync::LazyLock;

use proptest::prelude::*;
use rlhf_host::Registry;
use rlhf_settings::{DraftSettings, Inputs, ResolvedSettings, RunFacts, syntax};
use serde_json::json;

use crate::common::{Sandbox, repository};
use crate::{OFFLINE, ONLINE, VAL, seeded_proptest_config};

#[test]
fn later_layers_win() {
    let sandbox = Sandbox::new();
    let yaml = "actor_rollout_ref: {actor: {optim: {lr: 1e-4}, ppo_epochs: 3}}\nseed: 5\nplugins: {advantage: \
        'gae:lam=0.5,gamma=0.5'}";
    sandbox.write("mine.yaml", yaml);
    let clips = "actor_rollout_ref.actor.clip_ratio_high=0.28 actor_rollout_ref.actor.clip_ratio=0.1";
    let resolved = sandbox
        .run(&format!(
            "train --dry-run mine.yaml {OFFLINE} ++seed=6 algorithm.adv_estimator=gae algorithm.lam=0.9 {clips}"
        ))
        .stdout;
    for line in
        ["seed: 6", "  lr: 0.01", "  epochs: 3", "gae:gamma=0.5,lam=0.9", "clip_ratio_low=0.1,clip_ratio_high=0.28"]
    {
        assert!(resolved.contains(line), "no `{line}` in {resolved}");
    }
    assert_eq!(resolved.matches("  epochs: 3\n").count(), 2, "the critic follows the actor");
    let named =
        sandbox.run(&format!("train --dry-run --plugin grpo {OFFLINE} algorithm.adv_estimator=gae algorithm.lam=0.9"));
    assert!(named.stdout.contains("advantage: grpo"), "{}", named.stdout);
    assert!(
        ["algorithm.lam", "algorithm.adv_estimator"].iter().all(|key| named.stderr.contains(key)),
        "{}",
        named.stderr
    );
    assert!(!sandbox.path("runs").exists());
}

#[test]
fn a_config_reads_the_same_however_it_was_saved() {
    let sandbox = Sandbox::new();
    let resolve = |bytes: &[u8]| {
        sandbox.write("mine.yaml", bytes);
        sandbox.run(&format!("train --dry-run mine.yaml {OFFLINE}")).stdout
    };
    let plain = resolve(b"seed: 7\nactor:\n  mini_batch_size: 4\n");
    assert!(plain.contains("seed: 7"));
    assert!(plain.contains("mini_batch_size: 4"));
    let fancy = "\u{feff}---\r\nSeed: 7\r\n\r\nguard:\r\nActor:\r\n  Mini-Batch Size: '4' # four\r\n";
    assert_eq!(resolve(fancy.as_bytes()), plain);
    assert_eq!(resolve(&fancy.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), plain);

    let aliases: String = (1..40).map(|at| format!("k{at}: &k{at} [*k{0}, *k{0}]\n", at - 1)).collect();
    for (yaml, cause) in [
        ("actor:\n\tlr: 1".to_owned(), "tab"),
        (String::new(), "is empty"),
        ("seed: 1\nSEED: 2".into(), "twice"),
        (format!("seed: {}", "[".repeat(5000)), "nesting"),
        (format!("k0: &k0 x\n{aliases}"), "aliases"),
        ("#".repeat(2 << 20), "limit"),
    ] {
        sandbox.write("mine.yaml", yaml);
        sandbox.run_expecting_error("train mine.yaml", &["mine.yaml", cause]);
    }
}

#[test]
fn bad_settings_are_refused_by_name() {
    let sandbox = Sandbox::new();
    for (setting, words) in [
        ("actor.lrr=1", "did you mean `actor.lr`"),
        ("actor_rollout_ref.actor.ppo_epoch=1", "did you mean `actor_rollout_ref.actor.ppo_epochs`"),
        ("temperature=1", "did you mean `rollout.temperature`"),
        ("actor_rollout_ref.rollout.agent.agent_loop_config_path=a.yaml", "does not support interactions"),
        ("critic.enable=false", "disagrees with the estimator `gae`"),
        ("checkpoint.best=core", "needs validation"),
        ("algorithm.rejection=token_k4 algorithm.rejection_threshold=2", "_k1, _k2 or _k3"),
        ("actor.lr=fast", "actor.lr=fast is not valid: it must be a finite number"),
        ("actor.lr=nan", "finite number"),
        ("critic.optim.lr=-1", "critic.optim.lr=-1 is not valid: it must be 0 or more"),
        ("rollout.n=0", "at least 1"),
        ("rollout.n=1.5", "whole number"),
        ("rollout.temperature=0", "cannot be trained on"),
        ("actor.betas=[0.9]", "two numbers"),
        ("actor.betas=[0.9,0.99", "`]` is missing"),
        ("actor.loss_agg_mode=mean", "one of token-mean"),
        ("actor.mini_batch_size=5", "more than the batch of 4"),
        ("rollout.cache_gb=1e-6", "rollout.cache_gb="),
        ("model.path=null", "no model"),
        ("data.train_files=[]", "no training data"),
        ("trainer.out=${trainer.out}", "refers to itself"),
        ("absent.yaml", "absent.yaml"),
        ("algorithm.adv_estimator=grpa", "did you mean `grpo`"),
        ("algorithm.adv_estimator=vanilla", "of kind policy-loss"),
        ("algorithm.gamma=2", "`gamma` must be from 0 to 1"),
        ("plugins.advantage.gama=1", "did you mean `gamma`"),
        ("--plugin gae --plugin grpo", "both advantage plugins"),
        ("--plugin gpg", "advantage/gpg, policy-loss/gpg"),
    ] {
        sandbox.run_expecting_error(&format!("train {ONLINE} {setting}"), &[words]);
    }
}

#[test]
fn each_setting_that_shapes_learning_changes_the_weights() {
    let sandbox = Sandbox::new();
    let base = format!(
        "{ONLINE} trainer.steps=3 actor.mini_batch_size=2 actor.lr_schedule=cosine algorithm.kl_in_loss=true \
         algorithm.kl_in_reward=true"
    );
    sandbox.train("base", &base);
    let learning = "lr=0.02 betas=[0.5,0.9] eps=1 weight_decay=1 clip_grad=0.01 lr_warmup_steps=2 lr_warmup_ratio=0.7 \
        mini_batch_size=1 epochs=2 shuffle=true loss_agg_mode=token-sum";
    let others = "seed=1 data.shuffle=false data.batch_size=3 data.train_max_samples=9 data.max_response_length=7 \
        rollout.n=2 rollout.temperature=0.9 rollout.top_k=5 rollout.top_p=0.5 model.lora_rank=2 \
        actor.entropy_coeff=0.1 actor.lr_schedule=constant actor.min_lr_ratio=0.5 actor.lr_cycles=1 \
        actor.lr_from_step_zero=false critic.warmup=2 critic.cliprange_value=0.001 critic.path=models/llama_critic \
        reference.path=ppo_step/separate_ref/ref_model algorithm.kl_in_loss=false algorithm.kl_in_reward=false \
        algorithm.gamma=0.5 algorithm.lam=0.5 algorithm.kl_penalty=abs algorithm.kl_ctrl.kl_coef=0.5 \
        algorithm.kl_ctrl.type=adaptive actor_rollout_ref.actor.kl_loss_coef=0.5 \
        actor_rollout_ref.actor.kl_loss_type=mse actor_rollout_ref.actor.clip_ratio=0.01 \
        actor_rollout_ref.actor.clip_ratio_c=1.01 actor_rollout_ref.actor.policy_loss.loss_mode=cispo";
    let both = learning.split(' ').flat_map(|setting| ["actor", "critic"].map(|role| format!("{role}.{setting}")));
    for (number, setting) in both.chain(others.split(' ').map(Into::into)).enumerate() {
        sandbox.train(&number.to_string(), &format!("{base} {setting}"));
        assert!(!sandbox.has_same_weights("base/model", &format!("{number}/model")), "{setting} changed nothing");
    }
}

#[test]
fn verls_own_command_lines_train_once_scaled_down() {
    let sandbox = Sandbox::new();
    let small = "actor_rollout_ref.model.path=models/qwen2 critic.model.path=models/qwen2 \
        data.train_files=inputs/clean.parquet data.val_files=inputs/clean.parquet data.train_batch_size=4 \
        actor_rollout_ref.actor.ppo_mini_batch_size=2 data.max_response_length=4 trainer.total_training_steps=1 \
        +reward.reward_kwargs.max_resp_len=4 +reward.reward_kwargs.overlong_buffer_cfg.len=2";
    for (file, folder) in [
        ("ppo_gsm8k", "checkpoints/gsm8k/ppo_0.5b"),
        ("grpo_gsm8k", "checkpoints/grpo_1.5b"),
        ("dapo", "checkpoints/gsm8k/dapo_1.7b"),
    ] {
        let line = std::fs::read_to_string(repository(&format!("tests/data/reference/overrides/{file}.txt"))).unwrap();
        assert!(
            sandbox
                .run(&format!("train {line} {small}"))
                .stderr
                .contains("vLLM, SGLang, Ray or torch: actor_rollout_ref.rollout.name")
        );
        assert_eq!(sandbox.metrics(folder).len(), 2);
    }
}

#[test]
fn verls_lengths_mean_what_they_do_there() {
    let sandbox = Sandbox::new();
    sandbox.write_rows("rows.jsonl", [3, 9].map(|length| json!({"prompt_ids": Vec::from_iter(10..10 + length)})));
    let base = "model.path=models/llama data.train_files=rows.jsonl rollout.ignore_eos=true --plugin regex:pattern=e";
    let rollout = |out: &str, lengths: &str| {
        format!("rollout {base} {} --out {out}.parquet", lengths.replace("R.", "actor_rollout_ref.rollout."))
    };
    let sampled = |out: &str, lengths: &str| {
        sandbox.run(&rollout(out, lengths));
        let rows = crate::rows(&sandbox, &format!("{out}.parquet"));
        rows.into_iter().map(|row| (row.prompt_ids.unwrap(), row.response_ids.unwrap())).collect::<Vec<_>>()
    };
    let whole = sampled("whole", "R.response_length=6 data.max_response_length=20");
    assert!(whole.iter().all(|(_, response)| response.len() == 6));
    let capped = sampled("capped", "R.max_model_len=11 data.max_response_length=6");
    assert!(capped[0] == whole[0]);
    assert!(capped[1].1 == whole[1].1[..2]);
    let cut = sampled("cut", "R.prompt_length=4 data.max_prompt_length=64 data.max_response_length=1");
    assert_eq!(cut[1].0, [15, 16, 17, 18]);
    sandbox.run_expecting_error(
        &rollout("none", "R.max_model_len=9 data.max_response_length=6"),
        &["line 2", "leaves no room"],
    );
    let filtered =
        sampled("filtered", "R.prompt_length=4 data.filter_overlong_prompts=true data.max_response_length=1");
    assert!(filtered.len() == 1);
    assert!(filtered[0].0 == [10, 11, 12]);

    let train =
        format!("{ONLINE} data.train_files=rows.jsonl data.batch_size=2 rollout.ignore_eos=true model.max_length=11");
    assert_eq!(sandbox.train("run", &train)[0]["response_length/mean"], 5.0);
}

#[test]
fn other_engines_keys_are_accepted_unless_they_change_what_is_learned() {
    let sandbox = Sandbox::new();
    let dry = format!("train --dry-run {ONLINE}");
    let harmless = "--config-path=config --config-name=ppo_megatron_trainer.yaml \
        critic.megatron.tensor_model_parallel_size=2 \
        +critic.optim.override_optimizer_config.optimizer_cpu_offload=True critic.optim.lr_decay_style=constant";
    let plain = sandbox.run(&dry);
    let megatron = sandbox.run(&format!("{dry} {harmless}"));
    assert!(plain.stdout == megatron.stdout, "{}", megatron.stderr);
    assert!(megatron.stderr.contains("model_engine"), "{}", megatron.stderr);
    let veomni = sandbox.run(&format!("{dry} model_engine=veomni critic.optim.lr_scheduler_type=constant")).stdout;
    assert_eq!(veomni.matches("lr_schedule: cosine").count(), 1);
    for key in [
        "model_engine=torchtitan",
        "critic.optim.lr_decay_style=linear",
        "critic.megatron.override_transformer_config.hidden_dropout=0.1",
        "critic.optim.override_optimizer_config.amsgrad=true",
    ] {
        sandbox.run_expecting_error(&format!("{dry} {key}"), &[key, "would change what is learned"]);
    }
    sandbox.run_expecting_error(&format!("{dry} --config-name=mine"), &["give your YAML file"]);
}

#[test]
fn too_many_responses_are_refused_before_any_is_sampled() {
    let sandbox = Sandbox::new();
    for (command, words) in [
        ("train --dry-run rollout.n=262145", "a step would hold 4 × 262145"),
        ("rollout --out x.parquet rollout.n=2000000000", "a rollout would hold"),
        ("train --dry-run val.n=16385", "limit of 16384"),
        ("eval val.n=2000000000", "limit of 16384"),
    ] {
        let (name, more) = command.split_once(' ').unwrap();
        sandbox.run_expecting_error(&format!("{name} {ONLINE} {VAL} {more}"), &[words]);
    }
}

#[test]
fn hydras_syntax_is_read() {
    let parsed = syntax::parse(r#"{a: [x, 'y,z', "it\"s"], b:null, c:{d:1e-6}, e:[]}"#).unwrap();
    assert_eq!(parsed, json!({"a": ["x", "y,z", "it\"s"], "b": null, "c": {"d": "1e-6"}, "e": []}));
    assert!(syntax::parse(&"[".repeat(100_000)).is_err());
}

proptest! {
    #![proptest_config(seeded_proptest_config(2000))]

    #[test]
    fn a_spec_that_parses_is_written_back_with_the_same_meaning(
        text in r"(kl/|\./)?[a-cé]{1,3}(\.so)?(#[a-c])?(:[a-c]=[a-c,:#\[\] ]{0,5}(,[a-c]=[a-c]?)?)?",
    ) {
        if let Ok(spec) = text.parse::<rlhf_host::PluginSpec>() {
            assert_eq!(spec.to_string().parse::<rlhf_host::PluginSpec>().unwrap(), spec);
        }
    }

    #[test]
    fn any_override_gives_settings_that_can_be_written_or_an_error(
        key in r"[+~]{0,2}(seed|actor|actor\.lr|plugins\.kl|reward\.weights\.?|data\.template_args\.a|trainer\.out|é)",
        value in r#"([\[\]{}:,'"\\ .=aé1-]|\$\{|seed|null|oc\.select:){0,8}"#,
    ) {
        static REGISTRY: LazyLock<Registry> = LazyLock::new(|| Registry::search(&[]).unwrap());
        let inputs = Inputs { overrides: vec![format!("{key}={value}")], ..Inputs::default() };
        if let Ok(draft) = DraftSettings::read(&inputs, &REGISTRY) {
            assert!(ResolvedSettings::new(draft, &RunFacts::default()).to_yaml().unwrap().starts_with("version: 1"));
        }
    }

    #[test]
    fn any_text_gives_a_value_or_an_error(text in r#"[\[\]{}:,'"\\ aé1]{0,12}"#) {
        if let Ok(value) = syntax::parse(&text) {
            assert_eq!(value.is_array(), text.trim().starts_with('['));
        }
    }
}
