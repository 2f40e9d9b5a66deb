//! The arithmetic that metrics share. It takes iterators too, so that a batch's tokens need not be copied.

use std::borrow::Borrow;

pub fn mean(values: impl IntoIterator<Item: Borrow<f64>>) -> f64 {
    let (sum, count) = sum_and_count(values.into_iter().map(|value| *value.borrow()));
    sum / count as f64
}

/// With n - 1.
pub fn variance(values: impl IntoIterator<Item: Borrow<f64>> + Clone) -> f64 {
    let (sum, count) = squares(values);
    sum / (count - 1) as f64
}

/// With n, as NumPy has it.
pub fn deviation(values: impl IntoIterator<Item: Borrow<f64>> + Clone) -> f64 {
    let (sum, count) = squares(values);
    (sum / count as f64).sqrt()
}

pub fn largest(values: impl IntoIterator<Item: Borrow<f64>>) -> f64 {
    values.into_iter().map(|value| *value.borrow()).fold(f64::NEG_INFINITY, f64::max)
}

pub fn smallest(values: impl IntoIterator<Item: Borrow<f64>>) -> f64 {
    values.into_iter().map(|value| *value.borrow()).fold(f64::INFINITY, f64::min)
}

fn squares(values: impl IntoIterator<Item: Borrow<f64>> + Clone) -> (f64, usize) {
    let mean = mean(values.clone());
    sum_and_count(values.into_iter().map(|value| (value.borrow() - mean).powi(2)))
}

fn sum_and_count(values: impl Iterator<Item = f64>) -> (f64, usize) {
    let mut count = 0;
    (values.inspect(|_| count += 1).sum(), count)
}

pub const GB: f64 = 1e9;
