//! Results go to standard output; notes, warnings and progress bars to standard error. Bars show only on a terminal.
//!
//! A closed pipe is no reason to lose a run, so failures to write are ignored.

use std::fmt::Display;
use std::io::Write;
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub fn result(text: impl Display) {
    let _ = BARS.suspend(|| writeln!(std::io::stdout(), "{text}"));
}

pub fn note(text: impl Display) {
    let _ = BARS.suspend(|| writeln!(std::io::stderr(), "{text}"));
}

pub fn warn(text: impl Display) {
    note(format_args!("warning: {text}"));
}

/// A model's or a user's text on one line of at most `width` characters, with nothing that a terminal would obey.
pub fn one_line(text: &str, width: usize) -> String {
    let shown = |c: char| if c.is_control() { c.escape_default().collect() } else { vec![c] };
    let mut characters = text.chars().flat_map(shown);
    let line: String = characters.by_ref().take(width).collect();
    if characters.next().is_some() { line + "…" } else { line }
}

pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match whole {
        0..60 => format!("{seconds:.1}s"),
        60..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        _ => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
    }
}

/// A progress bar, which disappears when dropped.
pub struct Bar(ProgressBar);

impl Bar {
    /// Shows a percentage and the time left.
    pub fn new(label: &str, total: usize) -> Self {
        Self::with_counter(label, total, "{percent:>3}%  {eta} left")
    }

    /// Shows a count, and whatever [`say`](Self::say) was last given.
    pub fn steps(label: &str, total: usize) -> Self {
        Self::with_counter(label, total, "{pos}/{len}  {msg}")
    }

    pub fn bytes(label: &str) -> Self {
        Self::with_counter(label, 1, "{bytes}/{total_bytes}  {eta} left")
    }

    fn with_counter(label: &str, total: usize, counter: &str) -> Self {
        let style = ProgressStyle::with_template(&format!("{{prefix:>18}} [{{bar:30}}] {counter}"));
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
        let bar = BARS.add(ProgressBar::new(total as u64).with_style(style).with_prefix(label.to_owned()));
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(500));
        }
        Self(bar)
    }

    pub fn advance(&self, amount: usize) {
        self.0.inc(amount as u64);
    }

    pub fn set(&self, done: usize) {
        self.0.set_position(done as u64);
    }

    pub fn set_total(&self, total: usize) {
        self.0.set_length(total as u64);
    }

    pub fn say(&self, message: String) {
        self.0.set_message(message);
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
        BARS.remove(&self.0);
    }
}
