//! Tests of mixing datasets by weight.

use std::collections::BTreeSet;

use serde_json::json;

use crate::ONLINE;
use crate::common::{Sandbox, json_lines};

/// Writes three datasets, and returns the settings that mix them in the ratio 6:3:1.
fn write_three_datasets(sandbox: &Sandbox) -> String {
    for (dataset, count) in [("small", 4), ("large", 14), ("rare", 3)] {
        let row = |index| json!({"prompt": format!("Row {index}"), "answer": format!("{dataset} {index}")});
        sandbox.write_rows(&format!("{dataset}.jsonl"), (0..count).map(row));
    }
    format!(
        "{ONLINE} data.train_files=[small.jsonl,large.jsonl,rare.jsonl] data.train_weights=[6,3,1] data.batch_size=5 \
         rollout.n=1 trainer.steps=10"
    )
}

#[test]
fn each_dataset_gets_its_share_and_is_read_through_before_it_repeats() {
    let sandbox = Sandbox::new();
    let settings = write_three_datasets(&sandbox);
    for shuffle in [true, false] {
        sandbox.run(&format!("train {settings} data.shuffle={shuffle} rollout.dump_dir=dump"));
        let mut sampled: Vec<String> = Vec::new();
        for step in 1..=10 {
            let lines = json_lines(&sandbox.read(&format!("dump/{step}.jsonl")));
            let rows = BTreeSet::from_iter(lines.iter().map(|line| line["gts"].as_str().unwrap().to_owned()));
            assert_eq!(rows.len(), 5, "a row comes twice in step {step}");
            sampled.extend(rows);
            for (dataset, share) in [("small", 0.6), ("large", 0.3), ("rare", 0.1)] {
                let count = sampled.iter().filter(|row| row.starts_with(dataset)).count();
                assert!((count as f64 - share * sampled.len() as f64).abs() < 1.0, "{sampled:?}");
            }
        }
        // The large dataset's order carries on across epochs, and it drops fewer rows than its share of one batch.
        let large = BTreeSet::from_iter(sampled.iter().filter(|row| row.starts_with("large")).take(13));
        assert_eq!(large.len(), 13, "{sampled:?}");
    }
    for (change, fragment) in
        [("[1,2]", "2 weights"), ("[1,1,0]", "above 0"), ("[1,1,9]", "rare.jsonl has 3 usable rows")]
    {
        sandbox.run_expecting_error(&format!("train {settings} data.train_weights={change}"), &[fragment]);
    }
}

#[test]
fn a_mixed_run_resumes_to_the_same_bytes() {
    let sandbox = Sandbox::new();
    let settings = write_three_datasets(&sandbox);
    sandbox.train("whole", &settings);
    for steps in [4, 9, 10] {
        sandbox.train("resumed", &format!("{settings} trainer.steps={steps}"));
    }
    assert!(sandbox.has_same_weights("whole/model", "resumed/model"));
    sandbox.run_expecting_error(
        &format!("train --out resumed {settings} data.train_weights=[1,1,1]"),
        &["data.train_weights"],
    );
}
