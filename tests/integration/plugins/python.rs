//! Tests of plugins in Python: rlhf's own interface, with NumPy or torch, and functions that were written for verl.

use super::train_with;
use crate::common::{LAUNCHERS, Sandbox, number, read_json, repository};
use crate::{ONLINE, PAIRS};

/// These settings give several updates of several micro-batches each, so that ratios move from 1 and gradients
/// accumulate.
const UPDATES: &str = "actor.epochs=2 actor.micro_batch_size=5 plugins.shapers=length_penalty:per_token=0.1";

fn with_numpy() -> Sandbox {
    let sandbox = Sandbox::new().with_numpy();
    std::os::unix::fs::symlink(repository("examples"), sandbox.path("examples")).unwrap();
    sandbox
}

fn with_torch() -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.env.push(("RLHF_PYTHON", repository("benches/peers/run").display().to_string()));
    std::os::unix::fs::symlink(repository("tests/python"), sandbox.path("python")).unwrap();
    sandbox
}

#[track_caller]
fn assert_same_update(sandbox: &Sandbox, got: &str, want: &str) {
    sandbox.assert_same_update(&format!("{got}/model"), &sandbox.weights(&format!("{want}/model")), "models/llama");
}

#[test]
#[ignore = "needs Python with NumPy"]
fn each_plugin_kinds_template_passes_the_check_and_trains() {
    let sandbox = with_numpy();
    for kind in ["reward", "shaper", "advantage", "kl", "kl-control", "policy-loss", "preference-loss", "curriculum"] {
        sandbox.run(&format!("plugin new my-{kind} --kind {kind} --lang python"));
        sandbox.run(&format!("plugin check my-{kind}/my-{kind}.py"));
        train_with(&sandbox, &format!("my-{kind}/my-{kind}.py"), &format!("my-{kind}"));
    }
    sandbox.run_expecting_error("plugin new mine --kind parallel --lang python", &["--lang rust"]);
    assert!(sandbox.run("plugin show my-kl/my-kl.py").stdout.contains("scale=1.0  multiplies the estimate"));

    // The KL controller has state, which a resumed run must restore.
    let settings = format!("{ONLINE} --plugin my-kl/my-kl.py --plugin my-kl-control/my-kl-control.py:kl_coef=0.5");
    let whole = sandbox.train("whole", &format!("{settings} trainer.steps=3"));
    for steps in [1, 3] {
        sandbox.train("resumed", &format!("{settings} trainer.steps={steps}"));
    }
    assert!(sandbox.has_same_weights("whole/model", "resumed/model"));
    assert_eq!(number(&whole[1], "actor/kl_coef"), 0.5 * (1.0 / 1.1));
}

#[test]
#[ignore = "needs MPI, and Python with NumPy"]
fn grpo_in_python_gives_the_built_in_ones_weights() {
    let sandbox = with_numpy().with_launcher(LAUNCHERS[0]);
    sandbox.run(&format!("ablate {ONLINE} {UPDATES} --vary advantage=grpo,examples/grpo.py --out sweep"));
    let mut runs = sandbox.path("sweep").read_dir().unwrap().map(|entry| entry.unwrap().path().join("seed-0"));
    let ours = runs.find(|run| run.to_str().unwrap().contains("grpo.py")).unwrap().display().to_string();
    assert!(sandbox.has_same_weights("sweep/advantage=grpo/seed-0/model", &format!("{ours}/model")));
    let record = read_json(&sandbox.path(&format!("{ours}/plugins.json"))).to_string();
    assert!(record.contains("python_grpo"), "{record}");
    assert!(record.contains("\"epsilon\":\"1e-06\""), "{record}");
    sandbox.train("ranks", &format!("{ours}/config.yaml --ranks 2"));
    assert_same_update(&sandbox, "ranks", &ours);
}

const NOISY: &str = r#"
import numpy as np

class NoisyShaper:
    kind = "shaper"

    def shape(self, response, rewards):
        return rewards + np.random.rand(len(rewards))

class NoisyEstimator:
    kind = "advantage"

    def estimate(self, batch):
        return batch.rewards + np.random.rand(len(batch.mask))
"#;

#[test]
#[ignore = "needs Python with NumPy"]
fn a_plugins_random_numbers_do_not_depend_on_the_rounding_of_its_inputs() {
    let sandbox = with_numpy();
    sandbox.write("noisy.py", NOISY);
    let plugins = "--plugin noisy.py#noisy_shaper --plugin noisy.py#noisy_estimator";
    // The two penalties differ by a few units in float32's last place.
    let [first, second] = ["0.1", "0.10000005"].map(|penalty| {
        sandbox.train(penalty, &format!("{ONLINE} actor.lr=0 --plugin length_penalty:per_token={penalty} {plugins}"))
    });
    for (first, second) in first.iter().zip(&second) {
        for metric in ["critic/rewards/mean", "critic/advantages/mean"] {
            assert!((number(first, metric) - number(second, metric)).abs() < 1e-5, "{metric}");
        }
    }
}

const MISBEHAVING: &str = r#"
import os, time
import numpy as np

def inner():
    return {}["absent"]

class Misbehaving:
    kind = "advantage"

    def __init__(self, fault="", count=1):
        self.fault, self.calls = fault, 0

    def estimate(self, batch):
        self.calls += 1
        print("call", self.calls)
        if self.calls < 2:
            return batch.scores()
        return {
            "throws": inner,
            "hangs": lambda: time.sleep(600),
            "dies": lambda: os._exit(3),
            "nan": lambda: batch.scores() * np.nan,
            "short": lambda: [1.0, 2.0],
            "none": lambda: None,
            "unasked": lambda: batch.values,
            "draws": lambda: np.random.rand(len(batch.mask)),
            "counts": lambda: batch.scores() * self.calls,
        }[self.fault]()

class WrongSlope:
    kind = "kl"

    def divergence(self, log_probs, ref_log_probs):
        return (log_probs - ref_log_probs) ** 2, log_probs - ref_log_probs
"#;

#[test]
#[ignore = "needs Python with NumPy"]
fn serial_a_fault_is_shown_with_the_plugins_name_and_the_run_is_saved() {
    let sandbox = with_numpy();
    sandbox.write("bad.py", MISBEHAVING);
    let train = format!("train {ONLINE} reward.timeout=0.2 --plugin bad.py#misbehaving");
    let traceback = ["Traceback", "bad.py\", line 6, in inner", "KeyError: 'absent'", "call 2"];
    for (fault, fragments) in [
        ("throws", &traceback[..]),
        ("hangs", &["timed out after 2 s"]),
        ("dies", &["died"]),
        ("nan", &["NaN for its advantages"]),
        ("short", &["the shape (2,)"]),
        ("none", &["not None"]),
        ("unasked", &["add \"values\" to `needs`"]),
    ] {
        sandbox.run_expecting_error(
            &format!("{train}:fault={fault}"),
            &[fragments, &["plugin `misbehaving`", "step-000001"]].concat(),
        );
    }
    sandbox.run_expecting_error(&format!("{train}:count=1.5"), &["`count=1.5` is not valid"]);
    sandbox.run_expecting_error(&format!("{train}:falt=x"), &["did you mean `fault`"]);
    for out in ["a", "b"] {
        sandbox.run(&format!("{train}:fault=draws --out {out}"));
    }
    assert!(sandbox.has_same_weights("a/model", "b/model"));
    sandbox.run_expecting_error("plugin check bad.py#misbehaving:fault=counts", &["FAILED  state"]);
    sandbox.run_expecting_error("plugin check bad.py#wrong_slope", &["FAILED  derivatives"]);

    for (source, fragment) in [
        ("def f(:", "SyntaxError"),
        ("def compute_score(): ...", "no class with a `kind`"),
        ("class A:\n    kind = 'kl'", "no method `divergence`"),
        ("class A:\n    kind, needs, estimate = 'advantage', ['grups'], print", "did you mean `groups`"),
    ] {
        sandbox.write("other.py", source);
        sandbox.run_expecting_error("train --dry-run --plugin other.py", &["other.py", fragment]);
    }
}

#[test]
#[ignore = "needs Python with torch"]
fn slow_autograd_gives_the_same_updates_as_the_built_in_losses() {
    let sandbox = with_torch();
    let file = "python/torch_plugins.py";
    assert_eq!(sandbox.run(&format!("plugin check {file}")).stdout.matches("ok      derivatives").count(), 3);
    let online = format!("{ONLINE} {UPDATES} actor.lr=0.1 --plugin fixed_kl:kl_coef=1");
    let steps = sandbox.train("ours", &format!("{online} --plugin vanilla:clip_ratio_c=1e9 --plugin mse"));
    let theirs = sandbox.train("torch", &format!("{online} --plugin {file}#ppo --plugin {file}#square"));
    assert!(number(&steps[0], "actor/pg_clipfrac") > 0.0);
    assert!(number(&theirs[0], "actor/ratio") > 0.5);
    assert_same_update(&sandbox, "torch", "ours");
    sandbox.train("dpo", &format!("{PAIRS} objective=dpo"));
    sandbox.train("torch-dpo", &format!("{PAIRS} objective=dpo --plugin {file}#dpo"));
    assert_same_update(&sandbox, "torch-dpo", "dpo");
}

#[test]
#[ignore = "needs Python with verl"]
fn slow_verls_own_functions_give_the_same_updates_as_the_built_in_plugins() {
    let sandbox = with_torch();
    let file = "python/verls_own.py";
    for (advantage, loss, extra) in [
        ("gae", "vanilla", "algorithm.lam=0.9 actor_rollout_ref.actor.clip_ratio=0.01 actor.loss_agg_mode=token-sum"),
        ("grpo", "gspo", "algorithm.norm_adv_by_std_in_grpo=false actor.loss_agg_mode=seq-mean-token-mean"),
        ("remax", "geo_mean", ""),
        ("optimal_token_baseline", "kl_cov", "actor.loss_agg_mode=seq-mean-token-sum-norm"),
    ] {
        let settings = format!("{ONLINE} {UPDATES} {extra}");
        sandbox.train(loss, &format!("{settings} --plugin {advantage} --plugin {loss}"));
        let theirs = format!("{settings} --plugin {file}#their_{advantage} --plugin {file}#their_{loss}");
        sandbox.train(advantage, &theirs);
        assert_same_update(&sandbox, advantage, loss);
    }
}

#[test]
#[ignore = "needs Python with verl"]
fn slow_a_file_written_for_verl_trains_alike_without_verl_installed() {
    let mut sandbox = with_torch();
    let file = "python/verl_algorithms.py";
    let settings = format!(
        "{ONLINE} {UPDATES} --plugin {file}#centred:scale=2,power=3 --plugin {file}#mixed \
         actor_rollout_ref.actor.clip_ratio=0.05 actor.loss_agg_mode=seq-mean-token-mean"
    );
    assert!((number(&sandbox.train("with", &settings)[0], "actor/clip") - 0.05).abs() < 1e-9);
    sandbox.write("hidden/sitecustomize.py", "import sys\nsys.modules['verl'] = None");
    sandbox.env.push(("PYTHONPATH", "hidden".into()));
    sandbox.train("without", &format!("{settings} actor.micro_batch_size=2"));
    assert_same_update(&sandbox, "without", "with");
    sandbox.run(&format!("plugin check {file}"));
}
