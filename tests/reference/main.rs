//! rlhf compared with numbers that verl, transformers and torch computed. `tests/data/reference/README.md` describes
//! those, and `RLHF_REFERENCE_DIR` selects another set.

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

/// Returns the absolute form of a path within the reference data.
fn reference(path: &str) -> PathBuf {
    let root = std::env::var_os("RLHF_REFERENCE_DIR").map_or(common::repository("tests/data/reference"), PathBuf::from);
    std::path::absolute(root).unwrap().join(path)
}

/// One case of a JSON file in the reference data.
struct Case {
    name: String,
    params: Value,
    inputs: Value,
    expected: Value,
}

/// Returns the cases of a file whose parameters `keep` accepts, and asserts that there are some.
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

/// Flattens nested lists of numbers. A missing value gives no numbers, and a `null` within a list gives NaN.
fn doubles(value: &Value) -> Vec<f64> {
    let Some(items) = value.as_array() else {
        return value.as_f64().into_iter().collect();
    };
    items.iter().flat_map(|item| if item.is_null() { vec![f64::NAN] } else { doubles(item) }).collect()
}

fn floats(value: &Value) -> Vec<f32> {
    doubles(value).into_iter().map(|number| number as f32).collect()
}

fn ids(value: &Value) -> Vec<u32> {
    doubles(value).into_iter().map(|number| number as u32).collect()
}

/// A number passes if its error is at most `absolute + relative * |expected|`.
#[derive(Clone, Copy)]
struct Tolerance {
    absolute: f64,
    relative: f64,
}

impl Tolerance {
    #[track_caller]
    fn check<T: Into<f64>>(self, what: &str, got: impl IntoIterator<Item = T>, want: &Value) {
        self.check_where(what, got, want, |_| true);
    }

    /// Compares only the numbers whose index `is_compared` accepts.
    #[track_caller]
    fn check_where<T: Into<f64>>(
        self,
        what: &str,
        got: impl IntoIterator<Item = T>,
        want: &Value,
        is_compared: impl Fn(usize) -> bool,
    ) {
        let got: Vec<f64> = got.into_iter().map(Into::into).collect();
        let want = doubles(want);
        assert!(!want.is_empty(), "{what}: there are no expected numbers");
        assert_eq!(got.len(), want.len(), "{what}: the count of numbers differs");
        for (index, (got, want)) in got.into_iter().zip(want).enumerate().filter(|(index, _)| is_compared(*index)) {
            let limit = self.absolute + self.relative * want.abs();
            assert!((got - want).abs() <= limit, "{what}: at {index} got {got}, not {want}");
        }
    }
}
