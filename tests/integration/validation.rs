//! `pass@k`, and the names of validation metrics.

use serde_json::{Value, json};

use crate::ONLINE;
use crate::common::{Sandbox, column, json_lines, number};

const EVAL: &str = "eval --json model.path=models/llama data.max_response_length=4 --plugin regex:pattern=e";

#[test]
fn pass_at_k_is_the_share_of_all_subsets_that_hold_a_right_answer() {
    let sandbox = Sandbox::new();
    let settings = format!("{EVAL} data.val_files=builtin:arithmetic/test data.val_max_samples=9 val.n=6");
    let output = sandbox.run(&format!("{settings} val.temperature=1 val.dump_dir=dump"));
    let metrics: Value = serde_json::from_str(&output.stdout).unwrap();
    let scores = column(&json_lines(&sandbox.read("dump/0.jsonl")), "score");
    for (k, section) in [(1, "aux"), (2, "aux"), (4, "aux"), (6, "core")] {
        let subsets = || (0..64_u32).filter(|subset| subset.count_ones() == k);
        let passes =
            |group: &[f64]| subsets().filter(|it| (0..6).any(|at| it >> at & 1 == 1 && group[at] == 1.0)).count();
        let want = scores.chunks(6).map(passes).sum::<usize>() as f64 / (9 * subsets().count()) as f64;
        let got = number(&metrics, &format!("val-{section}/arithmetic/acc/pass@{k}"));
        assert!((got - want).abs() < 1e-12, "{k}: {got}, not {want}");
        assert!(want > 0.0, "{k}: {got}, not {want}");
        assert!((k > 2 || want < 1.0), "{k}: {got}, not {want}");
    }
    assert!(!output.stderr.contains("val.temperature=0"));
    assert!(sandbox.run(&settings).stderr.contains("6 copies"));
}

#[test]
fn rows_with_no_source_are_named_by_their_files() {
    let sandbox = Sandbox::new();
    let files =
        ["a/test.jsonl", "b/test.jsonl", "c/dev-00000-of-00002.json", "c/dev-00001-of-00002.json", "d.v2.jsonl"];
    for (at, file) in files.iter().enumerate() {
        sandbox.write_rows(file, (0..=at).map(|row| json!({"prompt": format!("Row {row} of {file}")})));
    }
    sandbox.write_rows("named.jsonl", [json!({"prompt": "Go.", "data_source": "own"})]);
    let settings = format!("{ONLINE} data.val_files=[a,b,c,d.v2.jsonl,named.jsonl] val.every=2 val.temperature=1");
    let printed = sandbox.run(&format!("train --out run {settings} checkpoint.best=core")).stdout;
    let last = &sandbox.metrics("run")[2];
    let scores =
        ["a/test", "b/test", "dev", "d.v2", "own"].map(|it| number(last, &format!("val-core/{it}/acc/mean@1")));
    assert!(printed.contains(&format!("which scored {:.3}", scores.iter().sum::<f64>() / 5.0)), "{printed}");
    assert!(!sandbox.read("run/metrics.jsonl").contains("unknown"));
}
