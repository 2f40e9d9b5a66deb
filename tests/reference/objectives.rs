//! `rlhf sft`, `reward`, `dpo` and `distill`, run by the real binary and compared with TRL's tokens, metrics and
//! weights.

use rlhf_data::{ColumnOptions, Tokenizer, read_rows};
use serde_json::{Map, Value};

use crate::common::{LAUNCHERS, Sandbox, number, read_json, tensors};
use crate::{Tolerance, cases, doubles, ids, reference};

const CASES: [&str; 7] =
    ["sft_prompt_completion", "sft_messages", "reward_model", "dpo", "dpo_implicit_prompt", "ipo", "distill"];
/// Each pair is a metric's name in TRL and in rlhf.
const METRICS: [(&str, &str); 10] = [
    ("loss", "actor/loss"),
    ("grad_norm", "actor/grad_norm"),
    ("accuracy", "rewards/accuracies"),
    ("margin", "rewards/margins"),
    ("rewards/chosen", "rewards/chosen"),
    ("rewards/rejected", "rewards/rejected"),
    ("rewards/margins", "rewards/margins"),
    ("logps/chosen", "logps/chosen"),
    ("logps/rejected", "logps/rejected"),
    ("entropy", "actor/entropy"),
];

fn sandbox() -> Sandbox {
    Sandbox::with_reference(&reference(""))
}

/// Trains the case `name` with some extra settings, and compares both steps' metrics and the final weights.
fn check(sandbox: &Sandbox, name: &str, extra: &str) {
    let given = read_json(&reference(&format!("objectives/{name}/settings.json")));
    let text = |key: &str| given[key].as_str().map_or(given[key].to_string(), Into::into);
    let keys = "model=model.path batch_size=data.batch_size steps=trainer.steps shuffle=data.shuffle lr=actor.lr \
        betas=actor.betas eps=actor.eps weight_decay=actor.weight_decay clip_grad=actor.clip_grad \
        reference=reference.path teacher=teacher.path divergence=teacher.divergence";
    let keys =
        keys.split_whitespace().filter_map(|pair| pair.split_once('=')).filter(|(theirs, _)| !given[theirs].is_null());
    let mut settings: Vec<String> = keys.map(|(theirs, ours)| format!("{ours}={}", text(theirs))).collect();
    if let Some(beta) = given.get("beta") {
        settings.push(format!("--plugin {}:beta={beta}", text("loss_type")));
    }
    let command = text("objective");
    let data = format!("data.train_files=objectives/{name}/data.jsonl");
    let _ = std::fs::remove_dir_all(sandbox.path("run"));
    sandbox.run(&format!("{command} --out run {data} {} {extra}", settings.join(" ")));

    let steps = sandbox.metrics("run");
    let case = cases(&format!("objectives/{name}/expected.json"), |_| true).remove(0);
    assert_eq!(steps.len(), 2);
    for (got, want) in steps.iter().zip(case.expected["steps"].as_array().unwrap()) {
        for (theirs, ours) in METRICS.into_iter().filter(|(theirs, _)| want.get(theirs).is_some()) {
            if theirs != "entropy" || command != "dpo" {
                Tolerance { absolute: 1e-4, relative: 1e-3 }.check(
                    &format!("{name}: {theirs} with `{extra}`"),
                    [number(got, ours)],
                    &want[theirs],
                );
            }
        }
    }
    let after = tensors(&reference(&format!("objectives/{name}/after.safetensors")));
    sandbox.assert_same_update("run/model", &after, &text("model"));
}

#[test]
fn each_objective_ends_on_trls_weights_at_any_micro_batch_size() {
    for extra in
        ["", "actor.micro_batch_size=1", "actor.max_tokens=150 actor.recompute=true", "model.share_prefixes=false"]
    {
        for name in CASES {
            check(&sandbox(), name, extra);
        }
    }
}

#[test]
#[ignore = "needs MPICH"]
fn each_objective_on_several_ranks() {
    // With five ranks, one of them gets no row.
    for ranks in [
        "2 --plugin fsdp",
        "3",
        "5 --plugin fsdp actor.micro_batch_size=1",
        "2 --plugin ulysses",
        "4 --plugin tensor_parallel --plugin fsdp",
    ] {
        for name in CASES {
            check(&sandbox().with_launcher(LAUNCHERS[0]), name, &format!("--ranks {ranks}"));
        }
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn cuda_trains_each_objective() {
    for name in ["sft_messages", "reward_model", "dpo", "distill"] {
        check(&sandbox().on_emulated_gpu(), name, "device=cuda precision=float32 gpu.self_check=off");
    }
}

#[test]
fn rows_give_trls_tokens_and_masks() {
    let sandbox = sandbox();
    let tokenizer = Tokenizer::load(&reference("models/llama"), &Map::new()).unwrap();
    let compare = |file: &str, expected: &[Value]| {
        let columns = ColumnOptions { shape: None, ..ColumnOptions::default() };
        let rows = read_rows(sandbox.path(file).to_str().unwrap(), &columns).unwrap();
        assert_eq!(rows.len(), expected.len());
        for (row, want) in rows.iter().zip(expected) {
            let sides =
                if want.get("chosen").is_some() { vec![&want["chosen"], &want["rejected"]] } else { vec![want] };
            assert_eq!(row.transcripts.len(), sides.len());
            for (transcript, want) in row.transcripts.iter().zip(sides) {
                let got = tokenizer.encode_transcript(transcript, Default::default(), 2048).unwrap();
                assert_eq!(got.ids, ids(&want["input_ids"]), "{file}");
                // TRL's mask can include the first token, although nothing predicts it.
                let mask: Vec<bool> = doubles(&want["loss_mask"]).iter().map(|&flag| flag == 1.0).collect();
                assert!(mask.is_empty() || got.mask[1..] == mask[1..], "{file}: {transcript:?}");
            }
        }
    };
    for name in &CASES[..6] {
        let case = cases(&format!("objectives/{name}/expected.json"), |_| true).remove(0);
        compare(&format!("objectives/{name}/data.jsonl"), case.expected["rows"].as_array().unwrap());
    }
    for case in cases("objectives/plain_text.json", |_| true) {
        sandbox.write_rows("row.jsonl", [case.inputs]);
        compare("row.jsonl", &[case.expected]);
    }
}
