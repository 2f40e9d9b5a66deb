//! The families against transformers and peft: what they save, and what they make of our exports.

use std::process::Command;

use rlhf_model::{Config, DType, Head, Model, Options, Pack, Sequence, Training};
use serde_json::{Value, json};

use crate::common::{Sandbox, distance, norm, read_json, repository, succeed, tensors};
use crate::tiny::FAMILIES;
use crate::{OFFLINE, PAIRS};

fn python(sandbox: &Sandbox, script: &str, input: &Value) -> Value {
    sandbox.write("input.json", input.to_string());
    let mut command = Command::new(repository("benches/peers/run"));
    succeed(command.current_dir(sandbox.path("")).arg(repository("tests/python").join(script)));
    read_json(&sandbox.path("output.json"))
}

fn tokens() -> Vec<u32> {
    (0..50).map(|at| 5 + at * at % 290).collect()
}

fn pack(tokens: &[u32]) -> Pack {
    Pack::new(&[Sequence { prompt: &tokens[..1], response: &tokens[1..] }], true).unwrap()
}

fn log_probs(sandbox: &Sandbox, folder: &str) -> Vec<f32> {
    let model = Model::load(&sandbox.path(folder), Options::new(Head::Language, Training::Frozen)).unwrap();
    model.token_stats(&pack(&tokens()), 1.0).unwrap().iter().map(|stats| stats.log_prob).collect()
}

fn difference(got: &[f32], want: &Value) -> f32 {
    let want: Vec<f32> = serde_json::from_value(want.clone()).unwrap();
    assert_eq!(got.len(), want.len());
    got.iter().zip(want).map(|(got, want)| (got - want).abs()).max_by(f32::total_cmp).unwrap()
}

#[test]
#[ignore = "needs Python with transformers"]
fn transformers_loads_each_export_and_adapter_and_agrees() {
    let sandbox = Sandbox::new();
    let mut runs = Vec::new();
    for family in FAMILIES {
        let folder = sandbox.add_family(family);
        // transformers 5.10 rescales Olmo's sliding layers too, which its other versions do not.
        sandbox.edit_json(&format!("{folder}/config.json"), |config| {
            config.as_object_mut().unwrap().retain(|key, _| (family, &**key) != ("olmo3", "rope_scaling"));
        });
        for rank in [0, 2] {
            runs.push(format!("{family}-{rank}"));
            sandbox.train(
                &runs[runs.len() - 1],
                &format!("{OFFLINE} model.path={folder} --plugin grpo model.lora_rank={rank}"),
            );
        }
        sandbox.run(&format!("reward {PAIRS} model.path={folder} --out {family}-0/judge"));
    }
    let found = python(&sandbox, "load_families.py", &json!({"tokens": tokens(), "runs": runs}));
    for run in &runs {
        let got = log_probs(&sandbox, &format!("{run}/model"));
        assert!(difference(&got, &found[run]["model"]) < 1e-4, "{run}");
        assert!(run.ends_with('0') || difference(&got, &found[run]["adapter"]) < 1e-4, "{run}");
        if let Some(score) = found[run].get("judge") {
            let judge =
                Model::load(&sandbox.path(&format!("{run}/judge/model")), Options::new(Head::Score, Training::Frozen));
            let last = Pack::new(&[Sequence { prompt: &tokens(), response: &[0] }], true).unwrap();
            assert!(difference(&judge.unwrap().values(&last).unwrap(), score) < 1e-4, "{run}");
        }
    }
    assert_eq!(found.as_object().unwrap().values().filter(|run| run.get("judge").is_some()).count(), 12);
}

/// Other values of each family's fields, and the other ways in which its tensors are stored.
#[test]
#[ignore = "needs Python with transformers"]
fn each_variant_computes_what_transformers_does() {
    let sandbox = Sandbox::new();
    FAMILIES.iter().for_each(|family| drop(sandbox.add_family(family)));
    let found = python(&sandbox, "vary_families.py", &json!({"tokens": tokens()}));
    let variants = found["variants"].as_object().unwrap();
    let mut wrong = Vec::new();
    let mut exports = Vec::new();
    for (folder, case) in variants {
        let error = difference(&log_probs(&sandbox, folder), &case["log_probs"]);
        wrong.extend((error >= 1e-4 || error.is_nan()).then(|| format!("{folder} {}: {error}", case["changes"])));
        if case["changes"].is_string() {
            let model = Model::load(&sandbox.path(folder), Options::new(Head::Language, Training::Full)).unwrap();
            sandbox.write(&format!("{folder}-run/model/config.json"), "");
            model.save(&sandbox.path(&format!("{folder}-run/model")), DType::F32).unwrap();
            exports.push(format!("{folder}-run"));
        }
    }
    assert!(variants.len() > 40 && wrong.is_empty(), "{}", wrong.join("\n"));
    let loaded = python(&sandbox, "load_families.py", &json!({"tokens": tokens(), "runs": exports}));
    for run in &exports {
        assert!(difference(&log_probs(&sandbox, &format!("{run}/model")), &loaded[run]["model"]) < 1e-4, "{run}");
    }
    assert_eq!(Config::read(&sandbox.path("families/phi3")).unwrap().context, 128);

    // The balancing loss of one sequence is the mean over the layers of transformers'.
    let mut model =
        Model::load(&sandbox.path("families/mixtral"), Options::new(Head::Language, Training::Full)).unwrap();
    model.balancing = 1.0;
    let pass = |_, sums: &_| model.policy_pass(&pack(&tokens()), 1.0)?.backward(&[0.0; 49], &[0.0; 49], sums);
    let sums = model.accumulate(1, pass).unwrap();
    let want = tensors(&sandbox.path("balance.safetensors"));
    assert!(difference(&[model.expert_load(&sums).unwrap().unwrap().loss as f32], &found["balance"]) < 1e-5);
    let compared = sums
        .of(model.parameters())
        .filter_map(|(it, got)| Some((got, want.get(&it.name.replace("block_sparse_moe", "mlp"))?)));
    assert!(compared.inspect(|(got, want)| assert!(distance(got, want) <= 1e-4 * norm(want))).count() > 10);
}
