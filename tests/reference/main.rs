//! rlhf against numbers computed by verl, transformers and torch. `tests/data/reference/README.md` describes them, and
//! `RLHF_REFERENCE_DIR` names another set.

mod algorithms;
#[path = "../common.rs"]
mod common;
mod families;
mod models;
mod objectives;
mod ppo_step;
mod preference;
#[path = "../families.rs"]
mod tiny;

use std::path::PathBuf;

use serde_json::Value;

fn reference(path: &str) -> PathBuf {
    let root = std::env::var_os("RLHF_REFERENCE_DIR").map_or(common::repository("tests/data/reference"), PathBuf::from);
    std::path::absolute(root).unwrap().join(path)
}

struct Case {
    name: String,
    params: Value,
    inputs: Value,
    expected: Value,
}

/// The cases of a file that `keep` accepts by their parameters. There must be some.
fn cases(file: &str, keep: impl Fn(&Value) -> bool) -> Vec<Case> {
    let all = common::read_json(&reference(file));
    let case = |case: &Value| Case {
        name: format!("{file}: {}", case["name"]),
        params: case["params"].clone(),
        inputs: case["inputs"].clone(),
        expected: case["expected"].clone(),
    };
    let kept: Vec<Case> = all.as_array().unwrap().iter().filter(|case| keep(&case["params"])).map(case).collect();
    assert!(!kept.is_empty(), "no such cases in {file}");
    kept
}

/// All the numbers in nested lists, in order; none for a missing value.
fn doubles(value: &Value) -> Vec<f64> {
    let item = |item: &Value| if item.is_null() { vec![f64::NAN] } else { doubles(item) };
    value.as_array().map_or(value.as_f64().into_iter().collect(), |items| items.iter().flat_map(item).collect())
}

fn floats(value: &Value) -> Vec<f32> {
    doubles(value).into_iter().map(|number| number as f32).collect()
}

fn ids(value: &Value) -> Vec<u32> {
    doubles(value).into_iter().map(|number| number as u32).collect()
}

/// Absolute, and relative.
#[derive(Clone, Copy)]
struct Tolerance(f64, f64);

impl Tolerance {
    #[track_caller]
    fn check<T: Into<f64>>(self, what: &str, got: impl IntoIterator<Item = T>, want: &Value) {
        self.check_where(what, got, want, |_| true);
    }

    #[track_caller]
    fn check_where<T: Into<f64>>(
        self,
        what: &str,
        got: impl IntoIterator<Item = T>,
        want: &Value,
        counts: impl Fn(usize) -> bool,
    ) {
        let (got, want): (Vec<f64>, _) = (got.into_iter().map(Into::into).collect(), doubles(want));
        assert!(got.len() == want.len() && !want.is_empty(), "{what}: {} numbers, not {}", got.len(), want.len());
        for (at, (got, want)) in got.into_iter().zip(want).enumerate().filter(|(at, _)| counts(*at)) {
            assert!((got - want).abs() <= self.0 + self.1 * want.abs(), "{what}: at {at} got {got}, not {want}");
        }
    }
}
