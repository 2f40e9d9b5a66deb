//! `rlhf sft`, `reward`, `dpo` and `distill` support resuming, evaluation, planning and ablations, as PPO does.
//! `tests/reference` compares their numbers with TRL's.

use std::process::Command;

use serde_json::{Value, json};

use crate::common::{Sandbox, column, number, path_with_rlhf, read_json, repository, succeed, tensors, torch_python};
use crate::{OFFLINE, ONLINE, PAIRS, without_timing};

const SMALL: &str = "model.path=models/llama data.batch_size=4 actor.lr=1e-2 actor.eps=1e-2";

/// A small job for one objective.
#[derive(Clone, Copy)]
struct ObjectiveJob {
    command: &'static str,
    /// The file that is used for both training and validation.
    data: &'static str,
    settings: &'static str,
}

impl ObjectiveJob {
    fn arguments(self) -> String {
        let Self { command, data, settings } = self;
        format!("{command} {SMALL} data.train_files={data} data.val_files={data} {settings}")
    }
}

const SFT: ObjectiveJob = ObjectiveJob { command: "sft", data: "objectives/sft_messages/data.jsonl", settings: "" };
const REWARD: ObjectiveJob =
    ObjectiveJob { command: "reward", data: "objectives/reward_model/data.jsonl", settings: "" };
const DPO: ObjectiveJob = ObjectiveJob {
    command: "dpo",
    data: "objectives/dpo/data.jsonl",
    settings: "actor.mini_batch_size=2 actor.shuffle=true",
};
const DISTILL: ObjectiveJob =
    ObjectiveJob { command: "distill", data: "objectives/distill/data.jsonl", settings: "teacher.path=models/qwen3" };
const ON_POLICY_DISTILL: ObjectiveJob = ObjectiveJob {
    settings: "teacher.path=models/qwen3 data.ignore_responses=true data.max_response_length=6",
    ..DISTILL
};
const OBJECTIVES: [ObjectiveJob; 5] = [SFT, REWARD, DPO, DISTILL, ON_POLICY_DISTILL];

/// Returns the first `val-core/` metric of a step.
fn core_metric(metrics: &Value) -> f64 {
    let mut all = metrics.as_object().unwrap().iter().filter(|(name, _)| name.starts_with("val-core/"));
    all.next().unwrap().1.as_f64().unwrap()
}

#[test]
fn each_objective_learns_resumes_exactly_and_is_evaluated_as_it_was_validated() {
    for (objective, lora) in OBJECTIVES.into_iter().flat_map(|objective| [(objective, 0), (objective, 4)]) {
        let sandbox = Sandbox::new();
        let job = format!("{} model.lora_rank={lora} val.every=3", objective.arguments());
        sandbox.run(&format!("{job} --out whole trainer.steps=9"));
        sandbox.run(&format!("{job} --out parts trainer.steps=3"));
        sandbox.run("train parts/config.yaml --out parts trainer.steps=9");
        let steps = sandbox.metrics("whole");
        assert!(sandbox.has_same_weights("whole/model", "parts/model"), "{job}");
        assert_eq!(without_timing(&steps), without_timing(&sandbox.metrics("parts")), "{job}");
        assert!(core_metric(&steps[9]) > core_metric(&steps[0]), "{job}");
        assert!(steps[1].get("critic/score/mean").is_none());

        let evaluated: Value = serde_json::from_str(&sandbox.run("eval whole --json").stdout).unwrap();
        assert!((core_metric(&evaluated) - core_metric(&steps[9])).abs() < 1e-3, "{job}: {evaluated}");
        assert!(sandbox.read("whole/report.html").contains("Loss"));
    }
}

#[test]
fn each_objective_can_be_planned_and_ablated() {
    let sandbox = Sandbox::new();
    for objective in OBJECTIVES {
        let plan = sandbox.run(&format!("plan objective={} --ranks 2 --plugin fsdp", objective.arguments()));
        assert!(plan.stdout.contains("It fits"));
    }
    sandbox.run(&format!("ablate objective=dpo {PAIRS} --vary preference-loss=dpo,simpo --out sweep"));
    assert_eq!(sandbox.read("sweep/summary.csv").matches("actor/loss").count(), 2);
}

#[test]
fn dpo_computes_a_prompt_once_and_the_reference_once_for_all_epochs() {
    let sandbox = Sandbox::new();
    let flops = |out: &str, extra: &str| -> Vec<f64> {
        sandbox.run(&format!("dpo {PAIRS} data.batch_size=8 --out {out} {extra}"));
        sandbox
            .metrics(out)
            .iter()
            .map(|step| number(step, "perf/flops_per_second") * number(step, "timing_s/step"))
            .collect()
    };
    let shared = flops("shared", "");
    let unshared = flops("apart", "model.share_prefixes=false");
    // A forward and backward pass costs three forward passes. The second epoch saves the reference's, which is a
    // fourth.
    assert!((shared[1] / shared[0] - 0.75).abs() < 0.01, "{shared:?}");
    assert!(shared[1] < 0.75 * unshared[1], "{shared:?} {unshared:?}");
}

#[test]
fn a_reward_model_scores_in_ppo_as_it_did_in_training_and_starts_a_critic() {
    let sandbox = Sandbox::new();
    let reply = |text: &str| json!([{"role": "assistant", "content": text}]);
    let chat = json!({"prompt": [{"role": "user", "content": "Sum?"}], "chosen": reply("12"), "rejected": reply("no")});
    sandbox.copy_model("llama", "raw");
    sandbox.edit_json("raw/tokenizer_config.json", |config| config["chat_template"] = Value::Null);
    let text = json!({"prompt": "Sum?", "chosen": "12", "rejected": "no"});
    for (out, model, pair) in [("chat", "models/llama", &chat), ("text", "raw", &text), ("lines", "raw", &chat)] {
        sandbox.write_rows("pair.jsonl", [pair.clone()]);
        let job = format!("reward {SMALL} model.path={model} data.train_files=pair.jsonl data.batch_size=1");
        sandbox.run(&format!("{job} --out {out} trainer.steps=3"));
        sandbox.run(&format!("{job} --out {out}_again trainer.steps=1 model.path={out}/model"));
        let trained = &sandbox.metrics(&format!("{out}_again"))[0];
        assert!(number(trained, "rewards/margins") > 0.01);
        let config = read_json(&sandbox.path(&format!("{out}/model/config.json")));
        assert_eq!(config["architectures"], json!(["LlamaForSequenceClassification"]));

        sandbox.write_rows("stored.jsonl", ["12", "no"].map(|text| json!({"prompt": "Sum?", "response": text})));
        let models = format!("model.path={model} reward.model.path={out}/model critic.path={out}/model");
        let steps = sandbox.train(
            &format!("{out}_ppo"),
            &format!("{models} data.train_files=stored.jsonl data.batch_size=2 trainer.steps=1"),
        );
        for (ours, theirs) in [("rewards/chosen", "critic/score/max"), ("rewards/rejected", "critic/score/min")] {
            assert!((number(trained, ours) - number(&steps[0], theirs)).abs() < 1e-5, "{out}: {ours}");
        }
    }
}

#[test]
fn a_margin_reaches_the_loss_and_validation_detects_length_bias() {
    let sandbox = Sandbox::new();
    let pair =
        |index: usize| json!({"prompt": "Say", "chosen": " more".repeat(index + 2), "rejected": " no", "margin": 1.5});
    sandbox.write_rows("pairs.jsonl", (0..4).map(pair));
    sandbox.run(&format!(
        "reward {SMALL} data.train_files=pairs.jsonl data.val_files=pairs.jsonl trainer.steps=4 --out run"
    ));
    let steps = sandbox.metrics("run");
    assert!((number(&steps[1], "actor/loss") - 1.5_f64.exp().ln_1p()).abs() < 1e-6);
    assert_eq!(core_metric(&steps[0]), 0.5);
    assert_eq!(core_metric(&steps[4]), 1.0);
    assert_eq!(number(&steps[4], "val-aux/reward/longer_acc/mean@1"), 1.0);
    assert!(number(&steps[4], "val-aux/reward/length_correlation/mean@1") > 0.5);
}

#[test]
fn sft_takes_the_trajectories_above_a_reward() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("rollout {ONLINE} data.train_max_samples=12 --out all.parquet"));
    let good: Vec<Value> =
        sandbox.data_show_json("all.parquet").into_iter().filter(|row| row["reward"] == 1.0).collect();
    let dropped = format!("{} of 36 rows were left out", 36 - good.len());
    sandbox.write_rows("good.jsonl", good);
    let job = format!("sft {SMALL} trainer.steps=2");
    assert!(
        sandbox.run(&format!("{job} data.train_files=all.parquet data.min_reward=1 --out a")).stderr.contains(&dropped)
    );
    assert!(sandbox.run(&format!("{job} data.train_files=good.jsonl --out b")).stderr.contains("data.min_reward"));
    assert!(sandbox.has_same_weights("a/model", "b/model"));
}

#[test]
fn each_divergence_is_zero_from_the_student_itself_and_the_two_kls_mirror_each_other() {
    let sandbox = Sandbox::new();
    let loss = |student: &str, teacher: &str, divergence: &str| {
        let out = format!("{student}-{teacher}-{divergence}");
        let models =
            format!("model.path=models/{student} teacher.path=models/{teacher} teacher.divergence={divergence}");
        sandbox.run(&format!("{} {models} trainer.steps=1 data.val_files=[] --out {out}", DISTILL.arguments()));
        number(&sandbox.metrics(&out)[0], "actor/loss")
    };
    for divergence in ["reverse_kl", "forward_kl", "jensen_shannon"] {
        assert!(loss("llama", "llama", divergence).abs() < 1e-5);
    }
    assert!((loss("llama", "qwen3", "forward_kl") - loss("qwen3", "llama", "reverse_kl")).abs() < 1e-4);
    let shannon = loss("llama", "qwen3", "jensen_shannon");
    assert!((shannon - loss("qwen3", "llama", "jensen_shannon")).abs() < 1e-5);
    assert!(shannon < 2_f64.ln());
}

/// The KL loss is checked against verl elsewhere. With the teacher as the reference policy, it is the same term as
/// distillation.
#[test]
fn verls_distillation_keys_add_the_teachers_term_to_ppo() {
    let sandbox = Sandbox::new();
    let key = "distillation.distillation_loss";
    let job = format!("{OFFLINE} --plugin grpo trainer.steps=1");
    let teacher = format!("{job} distillation.teacher_models.teacher_model.model_path=models/qwen3");
    let on = format!("{teacher} distillation.enabled=True {key}.distillation_loss_coef=0.5");
    let as_reference = format!("{job} reference.path=models/qwen3 --plugin fixed_kl:kl_coef=0.5");
    let same = |name: &str, ours: &str, theirs: &str| {
        let steps = sandbox.train(name, ours);
        sandbox.train(&format!("{name}_want"), theirs);
        let want = tensors(&sandbox.path(&format!("{name}_want/model/model.safetensors")));
        sandbox.assert_same_update(&format!("{name}/model"), &want, "models/llama");
        steps
    };
    assert!(column(&same("k3", &on, &format!("{as_reference} --plugin k3")), "distillation/loss")[0] > 0.0);
    // On the policy's own samples, k1 as an advantage has the gradient of k2.
    same(
        "k1",
        &format!("{on} {key}.loss_mode=k1 {key}.use_policy_gradient=True"),
        &format!("{as_reference} --plugin k2"),
    );
    same("off", &teacher, &job);
    let alone = sandbox.train("alone", &format!("{on} {key}.use_task_rewards=False {key}.loss_max_clamp=1e-9"));
    assert!(number(&alone[0], "actor/loss") <= 1.1e-9);
    assert!(number(&alone[0], "actor/grad_norm") < 1e-3);

    sandbox.run_expecting_error(&format!("train {on} {key}.loss_mode=k1"), &["use_policy_gradient"]);
    sandbox.run_expecting_error(&format!("train {on} {key}.loss_mode=forward_kl_topk"), &["rlhf distill"]);
    sandbox.run_expecting_error(
        &format!("train {on} +distillation.teacher_models.math.model_path=models/llama"),
        &["one teacher"],
    );
}

#[test]
fn data_and_plugins_of_another_command_are_rejected_with_that_commands_name() {
    let sandbox = Sandbox::new();
    let chats = format!("{SMALL} data.train_files={}", SFT.data);
    let pairs = PAIRS;
    let prompts = format!("{SMALL} data.train_files=inputs/clean.parquet");
    sandbox.run(&format!("sft {chats} trainer.steps=1 --out run"));
    sandbox.copy_model("qwen3", "other");
    sandbox.write("other/tokenizer.json", sandbox.read("other/tokenizer.json").replace("<|im_start|>", "<|begin|>"));
    for (command, fragment) in [
        (format!("train {chats}"), "`rlhf sft`"),
        (format!("dpo {chats}"), "`rlhf sft`"),
        (format!("sft {pairs}"), "`rlhf dpo`"),
        (format!("sft {prompts}"), "`rlhf train`"),
        (format!("reward {prompts}"), "`rlhf train`"),
        (format!("train {ONLINE} --plugin ipo"), "`rlhf dpo`"),
        (format!("dpo {pairs} --plugin bradley_terry"), "`rlhf reward`"),
        (format!("reward {pairs} --plugin simpo"), "`rlhf dpo`"),
        ("dpo run/config.yaml".into(), "`rlhf sft`"),
        (format!("dpo {pairs} --out run"), "another run"),
        (format!("distill {prompts}"), "teacher.path"),
        (format!("distill {prompts} teacher.path=other"), "tokenizer"),
        ("sft".into(), "model.path"),
    ] {
        sandbox.run_expecting_error(&command, &[fragment]);
    }
    let listed = sandbox.run(&format!("sft {chats} --plugin grpo critic.lr=1 rollout.n=2 --dry-run")).stderr;
    assert!(listed.contains("no use for them: rollout.n, --plugin grpo, critic.lr"), "{listed}");
}

#[test]
#[ignore = "needs Python with transformers and peft"]
fn slow_transformers_and_peft_score_with_a_reward_model_as_it_was_trained() {
    const SCRIPT: &str = "import json, sys, torch
from peft import AutoPeftModelForSequenceClassification as Adapted
from transformers import AutoModelForSequenceClassification as Whole, AutoTokenizer
run, rows = sys.argv[1], [json.loads(line) for line in open(sys.argv[2])]
tokenizer = AutoTokenizer.from_pretrained(run + '/model')
def score(model, chat):
    return model(**tokenizer.apply_chat_template(chat, return_tensors='pt', return_dict=True)).logits.item()
for model in [Whole.from_pretrained(run + '/model'), Adapted.from_pretrained(run + '/adapter', num_labels=1)]:
    print(sum(score(model, r['prompt'] + r['chosen']) - score(model, r['prompt'] + r['rejected']) for r in rows) / len(rows))";
    let sandbox = Sandbox::new();
    sandbox.run(&format!("{} model.lora_rank=4 trainer.steps=6 --out run", REWARD.arguments()));
    let printed = succeed(torch_python().current_dir(sandbox.path("")).args(["-c", SCRIPT, "run", REWARD.data])).stdout;
    let want = number(&sandbox.metrics("run")[6], "val-aux/reward/margin/mean@1");
    let got: Vec<f64> = printed.lines().map(|line| line.parse().unwrap()).collect();
    assert!(want > 0.1, "{got:?} and {want}");
    assert_eq!(got.len(), 2, "{got:?} and {want}");
    assert!(got.iter().all(|got| (got - want).abs() < 1e-4), "{got:?} and {want}");
}

#[test]
#[ignore = "needs Python"]
fn the_pipelines_script_runs_at_a_tiny_size() {
    let sandbox = Sandbox::new();
    let mut script = Command::new(repository("examples/pipeline/run"));
    script.env("PATH", path_with_rlhf());
    script.env("BASE_MODEL", sandbox.path("models/llama")).arg(sandbox.path("out"));
    succeed(script.args(["trainer.steps=2", "data.val_max_samples=4"]));
    assert_eq!(sandbox.metrics("out/ppo").len(), 2);
}
