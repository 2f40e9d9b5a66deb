//! Behaviour of the built-in plugins that verl's reference numbers do not cover, or that deliberately differs from
//! verl.

use std::collections::BTreeMap;

use proptest::prelude::*;
use rlhf_core::{AdvantageBatch, LossBatch, Response};
use serde_json::json;

use crate::common::{Sandbox, column, json_lines, number, plugin, repository, succeed, torch_python};
use crate::{OFFLINE, ONLINE, seeded_proptest_config};

proptest! {
    #![proptest_config(seeded_proptest_config(50))]

    #[test]
    fn equal_rewards_give_advantages_of_exactly_zero(
        reward in -9.0..9.0f32,
        lengths in prop::collection::vec(1..5usize, 2..12),
    ) {
        let offsets: Vec<usize> = (0..=lengths.len()).map(|end| lengths[..end].iter().sum()).collect();
        let tokens = offsets[lengths.len()];
        let rewards: Vec<f32> = (1..=tokens).map(|end| if offsets.contains(&end) { reward } else { 0.0 }).collect();
        let mask = vec![true; tokens];
        let groups = vec![0; lengths.len()];
        let mut batch = AdvantageBatch::default();
        batch.offsets = &offsets;
        batch.rewards = &rewards;
        batch.mask = &mask;
        batch.group_ids = &groups;
        for name in "grpo grpo_passk rloo rloo_vectorized opo advantage/gpg reinforce_plus_plus_baseline".split(' ') {
            assert_eq!(plugin(name).estimate(&batch).unwrap().advantages, vec![0.0; tokens], "{name}");
        }
    }
}

#[test]
fn rewards_compare_answers_as_people_would() {
    for (spec, truth, right, wrong) in [
        (
            "gsm8k",
            "1800",
            &["#### 1800", "#### 1,800.", "#### 1800.0", "#### 01800"][..],
            &["1800", "#### 1800.5", "#### -1800"][..],
        ),
        ("gsm8k:method=flexible", "18.0", &["It is 18 eggs, yes.", "18."], &["18 or 19", "None."]),
        (
            "last_number",
            "4",
            &["10-4", "It is 4.", "4.00", "1, 2,4"],
            &["-4", "4.5", "0.4", ".4", "4 or 5", "1,004", ""],
        ),
        ("last_number", "-1200", &["= -1,200.", "(-1200)"], &["1200"]),
        ("last_number", "9007199254740993", &["9007199254740993"], &["9007199254740992"]),
        ("exact_match", "Paris", &[" Paris.\n"], &["paris", "In Paris"]),
        ("exact_match:ignore_case=True", "Paris", &["PARIS"], &["Rome"]),
        ("exact_match", "12", &["12.0", "12."], &["1,2", "12 eggs"]),
        ("regex", "12", &["Answer: 3. No, the answer is 12."], &["12", "Answer: 13"]),
        ("regex:pattern=^<a>.{1,3}</a>$", "", &["<a>12</a>"], &["<a>1234</a>"]),
        (
            "math",
            r"\frac{1}{2}",
            &[
                r"\boxed{3} or \boxed{0.5}",
                r"\boxed{\dfrac{2}{4}}",
                r"\boxed{ 1/2 }",
                r"\boxed{\frac12}",
                r"\boxed{x = .50}",
            ],
            &["0.5", r"\boxed{0.5", r"\boxed{-\frac{1}{2}}", r"\boxed{0/0}"],
        ),
        ("math", "1/3", &[r"\boxed{\frac{-1}{-3}}"], &[r"\boxed{0.333333333}"]),
        ("math", r"So $\boxed{\left(1, \sqrt{2}\right)}$.", &[r"\boxed{(1,\sqrt{2})}"], &[r"\boxed{(\sqrt{2},1)}"]),
        ("math", "1200", &[r"\boxed{\$1{,}200}", r"\boxed{\text{1200}}"], &[r"\boxed{12,00}"]),
        ("math", "1200", &[r"\boxed{1,\!200}", r"\boxed{1\,200}"], &[r"\boxed{1, 200}", r"\boxed{12 00}"]),
        (
            "math",
            "5.5",
            &[r"\boxed{5 1/2}", r"\boxed{5\frac12}", r"\boxed{11/2}"],
            &[r"\boxed{1 1/2}", r"\boxed{5.5...}"],
        ),
        (
            "math",
            "8",
            &[r"\boxed{8\text{ square feet}}", r"\boxed{8\,\mathrm{cm}^2}", r"$\boxed 8$ then", r"\[\boxed 8\]"],
            &[r"\boxed{8\text{ or }9}", r"\boxed{8\text{ million}}", r"\boxed{2x=8}", r"\boxed{x<=8}", r"\boxed 88"],
        ),
        ("math", r"x=8\text{ cm}", &[r"\boxed{8 \text{ centimeters}}"], &[r"\boxed{8\text{ m}}", r"\boxed{y=8}"]),
        ("math", r"\frac{3\sqrt2}7", &[r"\boxed{\dfrac{3 \sqrt{2}}{7}}"], &[r"\boxed{\frac{3\sqrt{27}}{1}}"]),
        (
            "math",
            r"\begin{bmatrix}1\\2\end{bmatrix}",
            &[r"\boxed{\begin{bmatrix} 1 \\ 2 \end{bmatrix}}"],
            &[r"\boxed{\begin{bmatrix}12\end{bmatrix}}"],
        ),
        ("gsm8k", "6 * 300 = <<6*300=1800>>1,800\n#### 1,800", &["#### 1800"], &["#### 6"]),
        ("gsm8k:compare=string", "6 * 300\n#### 1,800\n", &["#### 1800"], &["#### 1800.0"]),
    ] {
        for (texts, want) in [(right, 1.0), (wrong, 0.0)] {
            for text in texts {
                let mut response = Response::default();
                response.text = text;
                response.ground_truth = Some(truth);
                assert_eq!(plugin(spec).score(&response).unwrap().score, want, "{spec} on {text}");
            }
        }
    }
}

#[test]
fn dapo_and_aime_rows_score_1_or_minus_1_by_default() {
    let sandbox = Sandbox::new();
    let rows = [("aime2025", "Answer: $1,024$"), ("math_dapo", r"\boxed{1024}"), ("math", "Answer: 1024\nAnswer: 7")];
    let row = |(source, text)| json!({"prompt": "2^10?", "data_source": source, "response": text, "answer": 1024});
    sandbox.write_rows("rows.jsonl", rows.map(row));
    let settings =
        format!("{OFFLINE} data.train_files=rows.jsonl data.batch_size=1 data.shuffle=false trainer.steps=3");
    let steps = sandbox.train("run", &settings);
    assert_eq!(column(&steps, "critic/score/mean"), [1.0, 1.0, -1.0]);
    assert_eq!(column(&steps, "reward/math_dapo/acc"), [1.0, 1.0, 0.0]);
}

#[test]
#[ignore = "needs Python with verl"]
fn slow_math_accepts_every_right_answer_that_verl_does_and_math_dapo_equals_verls() {
    let script = succeed(torch_python().arg(repository("tests/python/math_pairs.py")));
    let pairs = json_lines(&script.stdout);
    let mut differences = BTreeMap::<_, usize>::new();
    let mut math = plugin("math");
    let mut dapo = plugin("math_dapo");
    for pair in &pairs {
        let mut response = Response::default();
        response.text = pair["response"].as_str().unwrap();
        response.ground_truth = pair["truth"].as_str();
        assert_eq!(dapo.score(&response).unwrap().score, pair["math_dapo"], "{pair}");
        let Some(is_right) = pair["right"].as_bool() else { continue };
        let ours = math.score(&response).unwrap().score == 1.0;
        let verls = pair["math"] == 1.0;
        if is_right {
            assert!(ours || !verls, "only verl accepts {pair}");
        } else {
            assert!(!ours, "a wrong answer is accepted: {pair}");
        }
        *differences.entry((pair["kind"].as_str().unwrap(), ours, verls)).or_default() += 1;
    }
    println!("of {} pairs, by kind and whether rlhf and verl paid: {differences:#?}", pairs.len());
    assert!(pairs.len() > 7000);
    assert!(differences[&("spelling", true, true)] > 1000);
}

#[test]
fn clip_cov_drops_a_seeded_few_of_the_tokens_within_its_bounds() {
    // The covariances are 2 for the first eight tokens, and 8 for the last two.
    let advantages = [1.0, 1.0, 1.0, 1.0, -1.0, -1.0, -1.0, -1.0, 4.0, -4.0];
    let log_probs = advantages.map(|advantage: f32| -3.0 + 2.0 * advantage.signum());
    let dropped = |key: u64| -> Vec<usize> {
        let keys = [key];
        let mut batch = LossBatch::default();
        let mut loss = plugin("clip_cov:clip_cov_ratio=0.35");
        batch.offsets = &[0, 10];
        batch.keys = &keys;
        batch.mask = &[true; 10];
        batch.total_tokens = 10;
        batch.log_probs = &log_probs;
        batch.old_log_probs = &log_probs;
        batch.advantages = &advantages;
        batch.importance = &[1.0; 10];
        batch.weights = &[1.0; 10];
        loss.prepare(&batch).unwrap();
        let gradient = loss.loss(&batch).unwrap().gradient;
        assert!((0..10).all(|token| [0.0, -advantages[token]].contains(&gradient[token])));
        (0..10).filter(|&token| gradient[token] == 0.0).collect()
    };
    let mut ever_dropped = std::collections::BTreeSet::new();
    for key in 0..20 {
        assert_eq!(dropped(key).len(), 3);
        assert_eq!(dropped(key), dropped(key), "the choice depends on more than the key");
        ever_dropped.extend(dropped(key));
    }
    assert_eq!(Vec::from_iter(ever_dropped), Vec::from_iter(0..8));
}

#[test]
fn no_policy_loss_depends_on_the_micro_batch_size() {
    let sandbox = Sandbox::new();
    let registry = rlhf_host::Registry::search(&[]).unwrap();
    for loss in registry.plugins().iter().filter(|plugin| plugin.kind == rlhf_host::Kind::PolicyLoss) {
        let name = &loss.name;
        let prefix = "actor_rollout_ref.actor.policy_loss";
        let settings = format!(
            "{ONLINE} --plugin policy-loss/{name} trainer.steps=1 actor.epochs=2 {prefix}.kl_cov_ratio=0.1 \
             {prefix}.clip_cov_ratio=0.1"
        );
        for size in [1, 12] {
            sandbox.train(&format!("{name}{size}"), &format!("{settings} actor.micro_batch_size={size}"));
        }
        sandbox.assert_same_update(
            &format!("{name}1/model"),
            &sandbox.weights(&format!("{name}12/model")),
            "models/llama",
        );
    }
}

#[test]
fn a_kl_controller_plugin_controls_the_active_kl_term_and_verls_keys_only_the_reward_term() {
    let sandbox = Sandbox::new();
    let schedule = [0.08, 0.08, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05, 0.06, 0.06];
    let scheduled = format!("{ONLINE} trainer.steps=10 --plugin scheduled_kl");
    assert_eq!(column(&sandbox.train("loss", &format!("{scheduled} --plugin low_var_kl")), "actor/kl_coef"), schedule);
    let in_reward = sandbox.train("reward", &format!("{scheduled} algorithm.use_kl_in_reward=true"));
    assert_eq!(column(&in_reward, "actor/reward_kl_penalty_coeff"), schedule);
    assert!(sandbox.run(&format!("train --dry-run {scheduled}")).stderr.contains(": --plugin scheduled_kl"));

    // The first step's KL is 0, so the coefficient falls by 0.2 × 12 sequences / horizon.
    let adaptive =
        sandbox.train("adaptive", &format!("{ONLINE} --plugin low_var_kl --plugin adaptive_kl:kl_coef=1,horizon=24"));
    assert_eq!(column(&adaptive, "actor/kl_coef"), [1.0, 0.9]);
    let keys = "algorithm.use_kl_in_reward=true algorithm.kl_ctrl.type=adaptive algorithm.kl_ctrl.kl_coef=1 \
        algorithm.kl_ctrl.horizon=24";
    let both = sandbox.train("both", &format!("{ONLINE} --plugin low_var_kl {keys}"));
    assert_eq!(column(&both, "actor/reward_kl_penalty_coeff"), [1.0, 0.9]);
    assert_eq!(column(&both, "actor/kl_coef"), [0.001, 0.001]);
}

#[test]
fn shapers_chain_in_order_and_each_has_its_metric() {
    let sandbox = Sandbox::new();
    sandbox.write_rows("rows.jsonl", [json!({"prompt_ids": [5], "response_ids": [7, 7, 7, 2], "reward": 3})]);
    let length = "--plugin length_penalty:per_token=0.25";
    let clip = "--plugin clip_reward";
    for (out, shapers, want) in
        [("a", [length, clip], [3.0, -1.0, -1.0, 1.0]), ("b", [clip, length], [3.0, -1.0, -2.0, 0.0])]
    {
        let step = &sandbox
            .train(out, &format!("{OFFLINE} data.train_files=rows.jsonl data.batch_size=1 {}", shapers.join(" ")))[0];
        assert_eq!(
            ["critic/score/mean", "shaper/length_penalty", "shaper/clip_reward", "critic/rewards/mean"]
                .map(|name| number(step, name)),
            want
        );
    }
}

#[test]
fn remax_subtracts_the_greedy_responses_reward() {
    let sandbox = Sandbox::new();
    // With top-k of 1 every sample is the greedy response.
    let step = &sandbox.train("run", &format!("{ONLINE} --plugin remax rollout.top_k=1 data.batch_size=64"))[0];
    assert_eq!(
        ["critic/score/min", "critic/score/max", "critic/advantages/min", "critic/advantages/max"]
            .map(|name| number(step, name)),
        [0.0, 1.0, 0.0, 0.0]
    );
    sandbox.run_expecting_error(&format!("train {OFFLINE} --plugin remax"), &["remax", "stored trajectories"]);
}
