//! Tests of each training guard and warning, on a tiny model.

use serde_json::{Value, json};

use crate::common::{Sandbox, column, norm, number};
use crate::{OFFLINE, ONLINE, VAL};

const ACCURACY: &str = "val-core/arithmetic/acc/mean@1";

fn row(reward: f64) -> Value {
    json!({"prompt_ids": [5, 6], "response_ids": [7, 8, 2], "reward": reward, "uid": reward})
}

#[test]
fn past_the_target_kl_the_steps_remaining_updates_are_skipped() {
    let sandbox = Sandbox::new();
    let settings = format!("{ONLINE} trainer.steps=1");
    let stopped = &sandbox.train("stopped", &format!("{settings} actor.epochs=4 guard.target_kl=1e-4"))[0];
    assert_eq!(stopped["guard/skipped_updates"], 3.0);
    assert!(number(stopped, "guard/policy_kl") > 1e-4);
    assert!(sandbox.events("stopped", "target_kl")[0].1.contains("guard.target_kl=0.0001"));
    sandbox.train("one", &settings);
    assert!(sandbox.has_same_weights("stopped/model", "one/model"));
    assert!(!sandbox.has_same_weights("stopped/critic", "one/critic"));

    let loose = &sandbox.train("loose", &format!("{settings} actor.epochs=4 guard.target_kl=100"))[0];
    sandbox.train("off", &format!("{settings} actor.epochs=4"));
    assert_eq!(loose["guard/skipped_updates"], 0.0);
    assert!(sandbox.has_same_weights("loose/model", "off/model"));
}

#[test]
fn a_non_finite_gradient_is_skipped_and_a_streak_of_them_stops_the_run() {
    let sandbox = Sandbox::new();
    let settings = format!("{OFFLINE} --plugin grpo data.shuffle=false data.batch_size=1 actor.weight_decay=0.5");
    sandbox.write_rows("one.jsonl", [1.0, 3e38, 2.0].map(row));
    sandbox.write_rows("none.jsonl", [1.0, 2.0].map(row));
    let steps = sandbox.train("one", &format!("{settings} data.train_files=one.jsonl trainer.steps=3"));
    assert_eq!(column(&steps, "actor/nonfinite_updates"), [0.0, 1.0, 0.0]);
    sandbox.train("none", &format!("{settings} data.train_files=none.jsonl trainer.steps=2"));
    assert!(sandbox.has_same_weights("one/model", "none/model"));

    sandbox.write_rows("all.jsonl", [row(3e38)]);
    sandbox.run_expecting_error(
        &format!("train --out all {settings} data.train_files=all.jsonl trainer.steps=9"),
        &["step 5", "not finite"],
    );
    sandbox.run_expecting_error(&format!("train --out short {settings} data.train_files=all.jsonl"), &["never finite"]);
    assert!(!sandbox.path("all/model").exists());
    assert!(!sandbox.path("short/model").exists());
}

#[test]
fn a_non_finite_streak_rolls_back_sets_a_kl_coefficient_and_ramps_to_a_lower_learning_rate() {
    let sandbox = Sandbox::new();
    sandbox.write_rows("rows.jsonl", [1.0, 3e38, 3.1e38, 2.0, 3.0, 4.0].map(row));
    let settings = format!(
        "{OFFLINE} --plugin grpo data.train_files=rows.jsonl data.shuffle=false data.batch_size=1 trainer.steps=6 \
         actor.lr=1e-3 guard.rollback=true guard.max_nonfinite=2 guard.rollback_ramp=2"
    );
    let steps = sandbox.train("run", &settings);
    assert_eq!(column(&steps, "guard/rollbacks"), [0.0, 0.0, 1.0, 1.0, 1.0, 1.0]);
    assert_eq!(column(&steps, "actor/kl_coef"), [0.0, 0.0, 0.0, 0.05, 0.05, 0.05]);
    assert_eq!(column(&steps, "actor/lr"), [1e-3, 1e-3, 1e-3, 1.25e-4, 2.5e-4, 2.5e-4]);
    assert!(matches!(&sandbox.events("run", "rollback")[..], [(3, reason)] if reason.contains("not finite 2 times")));
}

#[test]
fn a_rollback_never_lowers_a_kl_coefficient() {
    let sandbox = Sandbox::new();
    let unstable = format!("{ONLINE} guard.rollback=true guard.max_kl=1e-9 guard.max_rollbacks=9");
    // Without the rollback, the adaptive coefficient would fall after the first step, whose KL is 0.
    let terms = "algorithm.kl_in_loss=true plugins.kl_control=fixed_kl:kl_coef=0.3 algorithm.kl_in_reward=true \
        plugins.reward_kl_control=adaptive_kl:kl_coef=0.2,horizon=24";
    sandbox.train("run", &format!("{unstable} {terms} trainer.steps=1"));
    let steps = sandbox.train("run", &format!("{unstable} {terms} trainer.steps=3"));
    assert_eq!(column(&steps, "guard/rollbacks"), [1.0, 2.0, 3.0]);
    assert_eq!(column(&steps, "actor/kl_coef"), [0.3; 3]);
    assert_eq!(column(&steps, "actor/reward_kl_penalty_coeff"), [0.2; 3]);
}

#[test]
fn each_kind_of_divergence_is_rolled_back_and_finally_stops_the_run_with_the_last_healthy_model() {
    let sandbox = Sandbox::new();
    let start = sandbox.weights("models/llama");
    for (out, unstable_settings, reason) in [
        ("kl", "actor.lr=100", "KL to the reference ran away"),
        ("entropy", "actor.lr=100 guard.max_kl=11", "entropy collapsed"),
        ("weights", "actor.lr=1e39", "not finite"),
    ] {
        let train = format!(
            "train {ONLINE} --out {out} trainer.steps=9 guard.rollback=true guard.max_rollbacks=2 {unstable_settings}"
        );
        sandbox.run_expecting_error(
            &train,
            &["step 2", reason, "rolled back 2 times", "Lower actor.lr", "last healthy model"],
        );
        sandbox.assert_same_update(&format!("{out}/model"), &start, "models/llama");
        sandbox.run_expecting_error(&train, &["Resuming after step 2", "rolled back 2 times"]);
    }
    let unguarded = format!("train {ONLINE} --out unguarded checkpoint.every=1 actor.lr=1e39");
    sandbox.run_expecting_error(&unguarded, &["step 1", "not finite"]);
    assert!(!sandbox.path("unguarded/model").exists());
    assert!(!sandbox.path("unguarded/checkpoints").exists());
}

#[test]
fn a_learning_rate_that_wrecks_a_run_leaves_a_usable_model_under_the_guards() {
    let sandbox = Sandbox::new();
    let task = format!(
        "{ONLINE} {VAL} plugins.reward=regex:pattern=e.*t.*a val.temperature=1 val.every=100 data.batch_size=8 \
         rollout.n=8 actor.eps=1e-8"
    );
    let trained = number(&sandbox.train("good", &format!("{task} actor.lr=3e-3 trainer.steps=20"))[20], ACCURACY);
    let reckless = format!("{task} model.path=good/model actor.lr=0.3 actor.epochs=2 trainer.steps=8");
    let wrecked = number(&sandbox.train("wrecked", &reckless)[8], ACCURACY);
    let guards = "guard.rollback=true guard.target_kl=0.1 guard.max_rollbacks=8";
    let guarded = &sandbox.train("guarded", &format!("{reckless} {guards}"))[8];
    assert!(trained > 0.7, "{trained} {wrecked} {guarded}");
    assert!(wrecked < 0.2, "{trained} {wrecked} {guarded}");
    assert!(number(guarded, ACCURACY) > 0.7, "{trained} {wrecked} {guarded}");
    assert!(number(guarded, "guard/rollbacks") > 0.0);
    assert!(sandbox.weights("guarded/model").values().all(|w| norm(w).is_finite()));
}

#[test]
fn the_guards_do_not_change_a_healthy_run() {
    let sandbox = Sandbox::new();
    let settings = format!("{ONLINE} actor.lr=1e-3 trainer.steps=4");
    sandbox.train("plain", &settings);
    let guarded = sandbox.train("guarded", &format!("{settings} guard.rollback=true"));
    assert_eq!(column(&guarded, "guard/rollbacks"), [0.0; 4]);
    assert!(sandbox.has_same_weights("plain/model", "guarded/model"));
}

#[test]
fn each_warning_says_what_to_change_and_appears_only_when_it_applies() {
    let sandbox = Sandbox::new();
    let growing = |tokens: fn(usize) -> Vec<usize>| {
        (1..=6).map(move |index| json!({"prompt_ids": [5], "response_ids": tokens(index), "reward": index}))
    };
    sandbox.write_rows("longer.jsonl", growing(|index| (10..10 + 4 * index).collect()));
    sandbox
        .write_rows("repeating.jsonl", growing(|index| (0..24).map(|token| 10 + token % (27 - 4 * index)).collect()));
    let frozen = format!(
        "{OFFLINE} {VAL} actor.lr=0 data.val_max_samples=2 val.every=1 data.shuffle=false data.batch_size=1 \
         trainer.steps=6 data.max_response_length=32 data.train_files"
    );
    let stale = format!("{OFFLINE} data.train_files=inputs/offline/small_ids.jsonl");
    for (kind, advice, settings, silenced) in [
        (
            "no_signal",
            "rollout.n",
            format!("{ONLINE} --plugin grpo plugins.reward=regex:pattern=impossible"),
            "plugins.reward=regex:pattern=e",
        ),
        ("truncated", "data.max_response_length", ONLINE.into(), "guard.max_truncated=1"),
        ("critic", "critic.lr", format!("{ONLINE} critic.lr=0 guard.critic_patience=2"), "guard.critic_patience=3"),
        ("stale", "rlhf rollout", stale, "guard.min_sample_size=0"),
        ("length", "length_penalty", format!("{frozen}=longer.jsonl"), "guard.max_growth=7"),
        ("repetition", "repetition_penalty", format!("{frozen}=repeating.jsonl"), "guard.max_growth=9"),
    ] {
        let printed = sandbox.run(&format!("train --out {kind} {settings}")).stderr;
        let (_, message) = sandbox.events(kind, kind).into_iter().next().expect(kind);
        assert!(message.contains(advice), "{kind}: {printed}");
        assert!(printed.contains(&message), "{kind}: {printed}");
        sandbox.train(&format!("no_{kind}"), &format!("{settings} {silenced}"));
        assert_eq!(sandbox.events(&format!("no_{kind}"), kind), []);
    }

    sandbox.copy_model("llama_critic", "large");
    sandbox.edit_json("large/config.json", |config| config["num_hidden_layers"] = 60.into());
    let dry_run = |extra: &str| sandbox.run(&format!("train --dry-run {ONLINE} {extra}")).stderr;
    assert!(dry_run("critic.path=large").contains("times larger than the actor"));
    assert!(!dry_run("").contains("than the actor"));
    assert!(
        dry_run("reward.model.path=classifiers/distilbert guard.max_size_ratio=2")
            .contains("times smaller than the actor")
    );
}
