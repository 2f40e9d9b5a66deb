//! Summary statistics for metrics. The functions take iterators, so that per-token values need not be copied.

use std::borrow::Borrow;

pub fn mean(values: impl IntoIterator<Item: Borrow<f64>>) -> f64 {
    let (sum, count) = sum_and_count(values.into_iter().map(|value| *value.borrow()));
    sum / count as f64
}

/// Returns the sample variance, which divides by n - 1.
pub fn variance(values: impl IntoIterator<Item: Borrow<f64>> + Clone) -> f64 {
    let (sum, count) = squared_deviations(values);
    sum / (count - 1) as f64
}

/// Returns the population standard deviation, which divides by n, as NumPy does by default.
pub fn std_dev(values: impl IntoIterator<Item: Borrow<f64>> + Clone) -> f64 {
    let (sum, count) = squared_deviations(values);
    (sum / count as f64).sqrt()
}

pub fn largest(values: impl IntoIterator<Item: Borrow<f64>>) -> f64 {
    values.into_iter().map(|value| *value.borrow()).fold(f64::NEG_INFINITY, f64::max)
}

pub fn smallest(values: impl IntoIterator<Item: Borrow<f64>>) -> f64 {
    values.into_iter().map(|value| *value.borrow()).fold(f64::INFINITY, f64::min)
}

/// Returns the sum of the squared deviations from the mean, and the number of values.
fn squared_deviations(values: impl IntoIterator<Item: Borrow<f64>> + Clone) -> (f64, usize) {
    let mean = mean(values.clone());
    sum_and_count(values.into_iter().map(|value| (value.borrow() - mean).powi(2)))
}

fn sum_and_count(values: impl Iterator<Item = f64>) -> (f64, usize) {
    let mut count = 0;
    let sum = values.inspect(|_| count += 1).sum();
    (sum, count)
}

/// The number of bytes in a decimal gigabyte.
pub const GB: f64 = 1e9;
