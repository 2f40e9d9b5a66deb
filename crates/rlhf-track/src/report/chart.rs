//! Computes the geometry of a line chart, in the coordinates of its 400 by 200 SVG.

use serde::Serialize;

// The edges of the plot area.
const LEFT: f64 = 46.0;
const RIGHT: f64 = 390.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = 178.0;
/// Steps are averaged into about this many bins, so that the page of a long run stays small.
const MAX_POINTS: usize = 240;
/// A line with at most this many points gets a dot at each.
const MAX_DOTS: usize = 30;

pub struct Series {
    pub label: String,
    pub colour: usize,
    /// The `[step, value]` points of one run or of several.
    pub points: Vec<[f32; 2]>,
}

/// An event that is marked on every chart.
pub struct EventMark<'a> {
    pub step: usize,
    pub kind: &'a str,
    pub message: &'a str,
}

#[derive(Serialize)]
pub struct Chart {
    title: String,
    lines: Vec<ChartLine>,
    /// Each tick's position and label.
    x_ticks: Vec<(String, String)>,
    y_ticks: Vec<(String, String)>,
    /// The position and label of a dashed horizontal line.
    target: Option<(String, String)>,
    marks: Vec<PlacedMark>,
}

#[derive(Serialize)]
struct ChartLine {
    label: String,
    colour: usize,
    last: String,
    path: String,
    band: String,
    dots: Vec<Dot>,
}

#[derive(Serialize)]
struct Dot {
    x: String,
    y: String,
    tooltip: String,
}

#[derive(Serialize)]
struct PlacedMark {
    x: String,
    kind: String,
    tooltip: String,
}

/// Maps steps and values to SVG coordinates.
struct Axes {
    steps: f64,
    low: f64,
    high: f64,
}

/// The statistics of the values in a range of steps.
#[derive(Clone, Copy)]
struct Bin {
    step: f64,
    mean: f64,
    low: f64,
    high: f64,
}

impl Chart {
    /// Lays out a chart of steps 0 to `steps`. Returns `None` if no series has a point.
    pub fn new(
        title: &str,
        mut series: Vec<Series>,
        steps: usize,
        target: Option<f64>,
        marks: &[EventMark],
    ) -> Option<Self> {
        series.retain(|series| !series.points.is_empty());
        if series.is_empty() {
            return None;
        }
        let steps = steps.max(1) as f64;
        let bins: Vec<Vec<Bin>> = series.iter().map(|series| bin_points(&series.points, steps)).collect();
        let values = bins.iter().flatten().flat_map(|bin| [bin.low, bin.high]).chain(target);
        let axes = Axes::covering(steps, values.clone().reduce(f64::min)?, values.reduce(f64::max)?);
        let place_mark = |mark: &EventMark| PlacedMark {
            x: axes.x(mark.step as f64),
            kind: mark.kind.into(),
            tooltip: format!("step {}: {}", mark.step, mark.message),
        };
        let whole_steps = ticks(0.0, steps).filter(|step| step.fract() == 0.0);
        Some(Self {
            title: title.into(),
            lines: series.into_iter().zip(&bins).map(|(series, bins)| ChartLine::new(series, bins, &axes)).collect(),
            x_ticks: whole_steps.map(|step| (axes.x(step), format_number(step))).collect(),
            y_ticks: ticks(axes.low, axes.high).map(|value| (axes.y(value), format_number(value))).collect(),
            target: target.map(|target| (axes.y(target), format_number(target))),
            marks: marks.iter().map(place_mark).collect(),
        })
    }
}

impl ChartLine {
    fn new(series: Series, bins: &[Bin], axes: &Axes) -> Self {
        // The band shows the spread within bins, so it is needed only if some bin has several points.
        let mut band = String::new();
        if series.points.len() > bins.len() {
            let upper = bins.iter().map(|bin| (bin.step, bin.high));
            let lower = bins.iter().rev().map(|bin| (bin.step, bin.low));
            band = axes.polyline(upper.chain(lower));
        }
        let dot = |bin: &Bin| Dot {
            x: axes.x(bin.step),
            y: axes.y(bin.mean),
            tooltip: format!("step {:.0}: {}", bin.step, format_number(bin.mean)),
        };
        Self {
            label: series.label,
            colour: series.colour,
            last: bins.last().map(|bin| format_number(bin.mean)).unwrap_or_default(),
            path: axes.polyline(bins.iter().map(|bin| (bin.step, bin.mean))),
            band,
            dots: if bins.len() <= MAX_DOTS { bins.iter().map(dot).collect() } else { Vec::new() },
        }
    }
}

impl Axes {
    /// Returns axes that cover the values from `low` to `high` with a margin.
    fn covering(steps: f64, low: f64, high: f64) -> Self {
        let margin = match high.abs() {
            size if high - low > 1e-3 * size => 0.05 * (high - low),
            0.0 => 0.01,
            size => 0.1 * size,
        };
        // The axis goes below 0 only if the values do.
        let low = if low < 0.0 { low - margin } else { (low - margin).max(0.0) };
        Self { steps, low, high: high + margin }
    }

    fn x(&self, step: f64) -> String {
        format!("{:.1}", LEFT + (RIGHT - LEFT) * step / self.steps)
    }

    fn y(&self, value: f64) -> String {
        format!("{:.1}", BOTTOM - (BOTTOM - TOP) * (value - self.low) / (self.high - self.low))
    }

    /// Formats `(step, value)` points as an SVG `points` attribute.
    fn polyline(&self, points: impl Iterator<Item = (f64, f64)>) -> String {
        points.map(|(step, value)| format!("{},{}", self.x(step), self.y(value))).collect::<Vec<_>>().join(" ")
    }
}

fn bin_points(points: &[[f32; 2]], steps: f64) -> Vec<Bin> {
    let mut bins: Vec<Option<(f64, Bin)>> = vec![None; MAX_POINTS + 1];
    for [step, value] in points.iter().map(|point| point.map(f64::from)) {
        let place = &mut bins[((step / steps * MAX_POINTS as f64) as usize).min(MAX_POINTS)];
        let (count, bin) = place.get_or_insert((0.0, Bin { step, mean: value, low: value, high: value }));
        *count += 1.0;
        bin.step += (step - bin.step) / *count;
        bin.mean += (value - bin.mean) / *count;
        bin.low = bin.low.min(value);
        bin.high = bin.high.max(value);
    }
    bins.into_iter().flatten().map(|(_, bin)| bin).collect()
}

/// Returns three to six round numbers between `low` and `high`.
fn ticks(low: f64, high: f64) -> impl Iterator<Item = f64> {
    let power = 10_f64.powf(((high - low) / 6.0).log10().floor());
    let gap = [1.0, 2.0, 5.0]
        .map(|unit| unit * power)
        .into_iter()
        .find(|gap| (high - low) / gap <= 5.5)
        .unwrap_or(10.0 * power);
    ((low / gap).ceil() as i64..=(high / gap).floor() as i64).map(move |count| count as f64 * gap)
}

/// Formats a value with three significant digits.
pub fn format_number(value: f64) -> String {
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    match rounded.abs() {
        0.0 => "0".into(),
        1e4..1e6 => format!("{}k", rounded / 1e3),
        1e-3..1e4 => rounded.to_string(),
        _ => format!("{rounded:e}"),
    }
}
