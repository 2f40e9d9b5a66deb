//! Tests of which files of a dataset are read for a subset and a split.

use serde_json::{Map, Value, json};

use super::folders::{files_read, publish, start_mock_hub};
use crate::common::{Sandbox, json_lines, repository, succeed, torch_python};

const SUBSETS: &str = "
- {config_name: easy, data_files: [{split: train, path: [b/*.jsonl, a/x.jsonl]}, {split: hard_test, path: 'a/y*'}]}
- {config_name: all, default: true, data_files: '**/*.jsonl'}
- {config_name: folder, data_dir: c}";
const NO_DEFAULT: &str = "[{config_name: a, data_files: a/*}, {config_name: b, data_dir: b, data_files: ['*.jsonl']}]";

/// Each dataset has three parts: its files, the `configs` of its card, and the files that are read by default. The last
/// is empty if reading it without a subset or split is an error.
const LAYOUTS: [(&str, &str, &str); 18] = [
    ("a.jsonl b/c.jsonl _d.jsonl .e.jsonl __f/g.jsonl dataset_info.json", "", "_d.jsonl a.jsonl b/c.jsonl"),
    ("training.jsonl testing.jsonl eval.jsonl dev.jsonl other.jsonl", "", "training.jsonl"),
    ("my-train2.jsonl pretrain.jsonl Train.jsonl latest.jsonl x.val.jsonl", "", "my-train2.jsonl"),
    ("train/test.jsonl test/train.jsonl train.jsonl", "", "train/test.jsonl"),
    ("v1/my_train/a.jsonl v1/evaluation-2/a.jsonl", "", "v1/my_train/a.jsonl"),
    ("main/train.jsonl other/train.jsonl main/test.jsonl", "", "main/train.jsonl other/train.jsonl"),
    (
        "data/train-00000-of-00001.jsonl data/train_x-00000-of-00001.jsonl train.jsonl",
        "",
        "data/train-00000-of-00001.jsonl",
    ),
    ("data/a-00000-of-00002-3f.jsonl data/a-00001-of-00002-9c.jsonl data/valid-00000-of-00001.jsonl", "", ""),
    (
        "x/train-00000-of-00001.jsonl x/train_b-00000-of-00001.jsonl",
        "",
        "x/train-00000-of-00001.jsonl x/train_b-00000-of-00001.jsonl",
    ),
    ("test.jsonl problems.jsonl", "", ""),
    ("train.jsonl train.csv", "", "train.jsonl"),
    ("a.csv b.csv c.json", "", "a.csv b.csv"),
    ("a.json b.jsonl", "", "a.json b.jsonl"),
    ("train.jsonl test.jsonl", "[{config_name: one, data_files: test.jsonl}]", "test.jsonl"),
    ("train.jsonl test.jsonl", "[{config_name: default, description: none}]", "train.jsonl"),
    ("train.jsonl", "[{config_name: default, data_files: [train.jsonl, gone.jsonl]}]", ""),
    (
        "a/x.jsonl a/y.jsonl b/x.jsonl c/train.jsonl c/test.jsonl",
        SUBSETS,
        "a/x.jsonl a/y.jsonl b/x.jsonl c/test.jsonl c/train.jsonl",
    ),
    ("a/x.jsonl a/deep/x.jsonl b/x.jsonl b/deep/x.jsonl", NO_DEFAULT, ""),
];

/// Publishes the datasets of `LAYOUTS` as `team/0`, `team/1` and so on.
fn with_layouts() -> Sandbox {
    let (sandbox, _) = start_mock_hub(|_| None);
    for (number, (paths, configs, _)) in LAYOUTS.into_iter().enumerate() {
        publish(&sandbox, &number.to_string(), paths);
        let yaml = if configs.is_empty() { "license: mit".into() } else { format!("configs: {configs}") };
        sandbox
            .write(&format!("hub/{number}/README.md"), format!("---\n{yaml}\n---\n# A card\n").replace('\n', "\r\n"));
    }
    sandbox
}

#[test]
fn file_names_and_the_dataset_card_decide_the_training_files() {
    let sandbox = with_layouts();
    for (number, (_, _, want)) in LAYOUTS.into_iter().enumerate().filter(|(_, layout)| !layout.2.is_empty()) {
        assert_eq!(files_read(&sandbox, &format!("team/{number}")), want);
    }
    for (name, want) in [
        ("1:test", "eval.jsonl testing.jsonl"),
        ("1:eval", "eval.jsonl"),
        ("1:other", "other.jsonl"),
        ("5:main", "main/train.jsonl"),
        ("5:main:test", "main/test.jsonl"),
        ("16:easy", "b/x.jsonl a/x.jsonl"),
        ("16:easy:hard_test", "a/y.jsonl"),
        ("16:folder", "c/train.jsonl"),
        ("17:b", "b/x.jsonl"),
    ] {
        assert_eq!(files_read(&sandbox, &format!("team/{name}")), want);
    }
    assert_eq!(files_read(&sandbox, "hf://datasets/team/3/*.jsonl"), "train.jsonl");
    let validation = "eval model.path=models/llama data.val_files=team/1 data.max_response_length=1 val.show=1";
    assert!(sandbox.run(&format!("{validation} --plugin regex:pattern=e")).stdout.contains("dev.jsonl"));
    assert!(sandbox.run("data show hub/1").stderr.contains("`train` is read"));
}

#[test]
fn a_subset_must_be_named_in_full_and_an_ambiguous_name_is_rejected_with_the_choices() {
    let sandbox = with_layouts();
    publish(
        &sandbox,
        "parts",
        "sums/train.jsonl long_sums/train.jsonl logic_train.jsonl logic_test.jsonl logic2_train.jsonl",
    );
    assert_eq!(files_read(&sandbox, "team/parts:sums"), "sums/train.jsonl");
    assert_eq!(files_read(&sandbox, "team/parts:logic"), "logic_train.jsonl");
    publish(&sandbox, "both", "train.jsonl train_eval.jsonl");
    publish(&sandbox, "packed", "train-1.jsonl");
    sandbox.write("hub/packed/train-2.jsonl.zst", b"\x28\xb5\x2f\xfd");
    publish(&sandbox, "cut", "train.csv");
    sandbox.write("hub/cut/.huggingface.yaml", "configs: [{config_name: default, nrows: 1}]");
    for (name, fragment) in [
        ("7", "no train split; name one of `a`, `valid`"),
        ("9", "no train split; name one of `test`"),
        ("15", "its card names gone.jsonl"),
        ("16:eas", "`easy`, `all`, `folder`"),
        ("16:easy:test", "`train`, `hard_test`"),
        ("17", "several subsets; name one of `a`, `b`"),
        ("parts:sum", "`sums/train.jsonl`"),
        ("both", "train_eval.jsonl is of both `train` and `test`"),
        ("packed", "zstd"),
        ("cut", "`nrows`"),
    ] {
        sandbox.run_expecting_error(&format!("data show team/{name}"), &[fragment]);
    }
}

#[test]
#[ignore = "needs Python with datasets"]
fn slow_every_split_has_the_files_that_the_datasets_library_gives_it() {
    let sandbox = with_layouts();
    let subsets = |configs: &'static str| {
        let names = configs.split("config_name: ").skip(1).map(|rest| rest.split(',').next().unwrap());
        [""].into_iter().chain(names).collect::<Value>()
    };
    let asked: Map<_, _> =
        (0..).zip(LAYOUTS).map(|(number, layout)| (format!("hub/{number}"), subsets(layout.1))).collect();
    let mut python = torch_python();
    python.current_dir(sandbox.path("")).arg(repository("tests/python/choose_files.py")).arg(json!(asked).to_string());
    let mut count = 0;
    for (number, theirs) in json_lines(&succeed(&mut python).stdout).iter().enumerate() {
        for (subset, splits) in theirs.as_object().unwrap() {
            let name = format!("team/{number}:{subset}").trim_end_matches(':').to_owned();
            if splits["train"].is_null() {
                sandbox.run_expecting_error(&format!("data show {name}"), &["cannot choose the files"]);
            }
            for (split, files) in splits.as_object().into_iter().flatten() {
                let mut want: Vec<&str> = files.as_array().unwrap().iter().map(|file| file.as_str().unwrap()).collect();
                let read = files_read(&sandbox, &format!("{name}:{split}"));
                let mut got: Vec<&str> = read.split(' ').collect();
                // Without a card, rlhf reads the files in natural order, and `datasets` orders them by the keyword that
                // matched.
                if LAYOUTS[number].1.is_empty() {
                    got.sort_unstable();
                    want.sort_unstable();
                }
                assert_eq!(got, want, "{name}:{split}");
                count += 1;
            }
        }
    }
    println!("{count} splits agree");
    assert!(count > 30);
}
