//! A line chart's geometry, in the units of its SVG.

use serde::Serialize;

const WIDTH: f64 = 400.0;
/// Of the plot within the 400 by 200 picture: left, right, top and bottom.
const EDGES: [f64; 4] = [46.0, WIDTH - 10.0, 12.0, 178.0];
/// Steps are pooled into at most this many points, so that a long run's page stays small.
const MOST_POINTS: usize = 240;
/// Up to this many points, each gets a dot.
const MOST_DOTS: usize = 30;

pub struct Series {
    pub label: String,
    pub colour: usize,
    /// Steps and values, of one run or of several.
    pub points: Vec<[f32; 2]>,
}

#[derive(Serialize)]
pub struct Chart {
    title: String,
    lines: Vec<Line>,
    /// Positions with their labels.
    x_ticks: Vec<(String, String)>,
    y_ticks: Vec<(String, String)>,
    target: Option<(String, String)>,
    /// A position, a kind and a description.
    marks: Vec<(String, String, String)>,
}

#[derive(Serialize)]
struct Line {
    label: String,
    colour: usize,
    last: String,
    path: String,
    band: String,
    /// A position, and what it stands for.
    dots: Vec<(String, String, String)>,
}

/// The values near one step.
#[derive(Clone, Copy)]
struct Pool {
    step: f64,
    mean: f64,
    low: f64,
    high: f64,
}

impl Chart {
    /// `None` if there is nothing to draw. A mark has a step, a kind and a message.
    pub fn new(
        title: &str,
        mut series: Vec<Series>,
        steps: usize,
        target: Option<f64>,
        marks: &[(usize, &str, &str)],
    ) -> Option<Self> {
        series.retain(|series| !series.points.is_empty());
        let steps = steps.max(1) as f64;
        let [left, right, top, bottom] = EDGES;
        let pools: Vec<Vec<Pool>> = series.iter().map(|series| pool(&series.points, steps)).collect();
        let values = || {
            pools.iter().flatten().flat_map(|pool| [pool.low, pool.high]).chain(target.filter(|_| !pools.is_empty()))
        };
        let low = values().reduce(f64::min)?;
        let high = values().reduce(f64::max)?;
        let margin = match high.abs() {
            size if high - low > 1e-3 * size => 0.05 * (high - low),
            0.0 => 0.01,
            size => 0.1 * size,
        };
        // An axis goes below 0 only if the values do.
        let low = if low < 0.0 { low - margin } else { (low - margin).max(0.0) };
        let high = high + margin;
        let x = |step: f64| format!("{:.1}", left + (right - left) * step / steps);
        let y = |value: f64| format!("{:.1}", bottom - (bottom - top) * (value - low) / (high - low));
        let trace = |points: &mut dyn Iterator<Item = (f64, f64)>| {
            points.map(|(step, value)| format!("{},{}", x(step), y(value))).collect::<Vec<_>>().join(" ")
        };

        let line = |(series, pools): (Series, &Vec<Pool>)| {
            let edge = pools
                .iter()
                .map(|pool| (pool.step, pool.high))
                .chain(pools.iter().rev().map(|pool| (pool.step, pool.low)));
            let dot =
                |pool: &Pool| (x(pool.step), y(pool.mean), format!("step {:.0}: {}", pool.step, figure(pool.mean)));
            Line {
                last: pools.last().map(|pool| figure(pool.mean)).unwrap_or_default(),
                path: trace(&mut pools.iter().map(|pool| (pool.step, pool.mean))),
                band: trace(&mut edge.filter(|_| series.points.len() > pools.len())),
                dots: pools.iter().filter(|_| pools.len() <= MOST_DOTS).map(dot).collect(),
                label: series.label,
                colour: series.colour,
            }
        };
        let mark = |&(step, kind, message): &(usize, &str, &str)| {
            (x(step as f64), kind.into(), format!("step {step}: {message}"))
        };
        Some(Self {
            title: title.into(),
            lines: series.into_iter().zip(&pools).map(line).collect(),
            x_ticks: ticks(0.0, steps).filter(|step| step.fract() == 0.0).map(|step| (x(step), figure(step))).collect(),
            y_ticks: ticks(low, high).map(|value| (y(value), figure(value))).collect(),
            target: target.map(|target| (y(target), figure(target))),
            marks: marks.iter().map(mark).collect(),
        })
    }
}

fn pool(points: &[[f32; 2]], steps: f64) -> Vec<Pool> {
    let mut pools: Vec<Option<(f64, Pool)>> = vec![None; MOST_POINTS + 1];
    for [step, value] in points.iter().map(|point| point.map(f64::from)) {
        let place = &mut pools[((step / steps * MOST_POINTS as f64) as usize).min(MOST_POINTS)];
        let (count, pool) = place.get_or_insert((0.0, Pool { step, mean: value, low: value, high: value }));
        *count += 1.0;
        (pool.step, pool.mean) = (pool.step + (step - pool.step) / *count, pool.mean + (value - pool.mean) / *count);
        (pool.low, pool.high) = (pool.low.min(value), pool.high.max(value));
    }
    pools.into_iter().flatten().map(|(_, pool)| pool).collect()
}

/// Three to six round numbers.
fn ticks(low: f64, high: f64) -> impl Iterator<Item = f64> {
    let power = 10_f64.powf(((high - low) / 6.0).log10().floor());
    let gap = [1.0, 2.0, 5.0]
        .map(|unit| unit * power)
        .into_iter()
        .find(|gap| (high - low) / gap <= 5.5)
        .unwrap_or(10.0 * power);
    ((low / gap).ceil() as i64..=(high / gap).floor() as i64).map(move |count| count as f64 * gap)
}

/// In three significant digits.
pub fn figure(value: f64) -> String {
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    match rounded.abs() {
        0.0 => "0".into(),
        1e4..1e6 => format!("{}k", rounded / 1e3),
        1e-3..1e4 => rounded.to_string(),
        _ => format!("{rounded:e}"),
    }
}
