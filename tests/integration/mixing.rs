//! Data sets that are mixed by weight.

use std::collections::BTreeSet;

use serde_json::json;

use crate::ONLINE;
use crate::common::{Sandbox, json_lines};

fn mixed(sandbox: &Sandbox) -> String {
    for (set, count) in [("small", 4), ("large", 14), ("rare", 3)] {
        let row = |at| json!({"prompt": format!("Row {at}"), "answer": format!("{set} {at}")});
        sandbox.write_rows(&format!("{set}.jsonl"), (0..count).map(row));
    }
    format!(
        "{ONLINE} data.train_files=[small.jsonl,large.jsonl,rare.jsonl] data.train_weights=[6,3,1] data.batch_size=5 \
         rollout.n=1 trainer.steps=10"
    )
}

#[test]
fn each_set_has_its_share_and_is_gone_through_whole() {
    let sandbox = Sandbox::new();
    let settings = mixed(&sandbox);
    for shuffle in [true, false] {
        sandbox.run(&format!("train {settings} data.shuffle={shuffle} rollout.dump_dir=dump"));
        let mut drawn: Vec<String> = Vec::new();
        for step in 1..=10 {
            let lines = json_lines(&sandbox.read(&format!("dump/{step}.jsonl")));
            let rows = BTreeSet::from_iter(lines.iter().map(|line| line["gts"].as_str().unwrap().to_owned()));
            assert_eq!(rows.len(), 5, "a row comes twice in step {step}");
            drawn.extend(rows);
            for (set, share) in [("small", 0.6), ("large", 0.3), ("rare", 0.1)] {
                let count = drawn.iter().filter(|row| row.starts_with(set)).count();
                assert!((count as f64 - share * drawn.len() as f64).abs() < 1.0, "{drawn:?}");
            }
        }
        // Its pass spans epochs, and drops less than a batch's share.
        let large = BTreeSet::from_iter(drawn.iter().filter(|row| row.starts_with("large")).take(13));
        assert_eq!(large.len(), 13, "{drawn:?}");
    }
    for (change, words) in [("[1,2]", "2 weights"), ("[1,1,0]", "above 0"), ("[1,1,9]", "rare.jsonl has 3 usable rows")]
    {
        sandbox.refuse(&format!("train {settings} data.train_weights={change}"), &[words]);
    }
}

#[test]
fn a_mixed_run_resumes_to_the_same_bytes() {
    let sandbox = Sandbox::new();
    let settings = mixed(&sandbox);
    sandbox.train("whole", &settings);
    [4, 9, 10].iter().for_each(|steps| drop(sandbox.train("resumed", &format!("{settings} trainer.steps={steps}"))));
    assert!(sandbox.same_bits("whole/model", "resumed/model"));
    sandbox.refuse(&format!("train --out resumed {settings} data.train_weights=[1,1,1]"), &["data.train_weights"]);
}
