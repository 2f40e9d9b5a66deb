//! Terminal output. Results go to standard output; notes, warnings and progress bars go to standard error. If standard
//! error is not a terminal, a long task prints a plain progress line at intervals instead of a bar. Nothing is
//! coloured.
//!
//! A failed write does not stop a run. It fails the command only at the end, through [`check_written`].

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{LazyLock, OnceLock, RwLock};
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static IS_MUTED: AtomicBool = AtomicBool::new(false);
/// The first error from writing to standard output.
static WRITE_ERROR: OnceLock<String> = OnceLock::new();
/// The secret values that are masked in all output.
static SECRETS: RwLock<Vec<String>> = RwLock::new(Vec::new());

/// The text that replaces a secret wherever settings are shown or compared.
pub const MASK: &str = "[secret]";
/// The number of seconds between plain progress lines.
const PLAIN_LINE_INTERVAL_S: u64 = 30;

/// Silences all output except errors. Every rank but rank 0 calls this.
pub fn mute() {
    IS_MUTED.store(true, Ordering::Relaxed);
    BARS.set_draw_target(indicatif::ProgressDrawTarget::hidden());
}

/// Registers a secret, so that it is masked in all later output.
pub(crate) fn hide(secret: &str) {
    if let Ok(mut secrets) = SECRETS.write()
        && !secrets.iter().any(|known| known == secret)
    {
        secrets.push(secret.into());
    }
}

/// Returns `text` with each registered secret replaced by [`MASK`].
pub fn masked(text: &str) -> String {
    let mut text = text.to_owned();
    for secret in SECRETS.read().iter().flat_map(|all| all.iter()) {
        if text.contains(secret) {
            text = text.replace(secret, MASK);
        }
    }
    text
}

/// Prints a line to standard output.
pub fn result(text: impl Display) {
    if !IS_MUTED.load(Ordering::Relaxed) {
        record_write_result(print(io::stdout(), text));
    }
}

/// Records the result of a write to standard output. A broken pipe, as after `| head`, is not an error.
pub fn record_write_result(outcome: io::Result<()>) {
    if let Some(error) = outcome.err().filter(|error| error.kind() != ErrorKind::BrokenPipe) {
        WRITE_ERROR.get_or_init(|| error.to_string());
    }
}

/// Returns an error if any write to standard output failed.
pub fn check_written() -> anyhow::Result<()> {
    WRITE_ERROR.get().map_or(Ok(()), |error| Err(anyhow::anyhow!("cannot write to standard output: {error}")))
}

/// Prints a line to standard error.
pub fn note(text: impl Display) {
    if !IS_MUTED.load(Ordering::Relaxed) {
        let _ = print(io::stderr(), text);
    }
}

pub fn error(text: impl Display) {
    let _ = print(io::stderr(), format_args!("error: {text}"));
}

/// Prints a line with secrets masked. A message may quote a file or a model, so control characters are escaped as in
/// JSON.
fn print(mut stream: impl Write, text: impl Display) -> io::Result<()> {
    let mut line = String::new();
    for c in masked(&format!("{text}\n")).chars() {
        if c.is_control() && c != '\n' && c != '\t' {
            line += &format!("\\u{:04x}", u32::from(c));
        } else {
            line.push(c);
        }
    }
    BARS.suspend(|| stream.write_all(line.as_bytes()))
}

pub fn warn(text: impl Display) {
    note(format_args!("warning: {text}"));
}

/// Escapes the control characters of untrusted text, and truncates it to one line of `width` characters.
pub fn one_line(text: &str, width: usize) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().collect() } else { vec![c] };
    let mut characters = text.chars().flat_map(escape);
    let line: String = characters.by_ref().take(width).collect();
    if characters.next().is_some() { line + "…" } else { line }
}

/// Formats a duration as `4.2s`, `3m07s` or `2h05m`.
pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match whole {
        0..60 => format!("{seconds:.1}s"),
        60..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        _ => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
    }
}

/// A progress bar, which disappears when dropped.
pub struct Bar {
    bar: ProgressBar,
    /// When the next plain progress line is due, in seconds since the bar was created.
    next_line_at: AtomicU64,
}

impl Bar {
    /// Creates a bar that shows a percentage and the time left.
    pub fn new(label: &str, total: usize) -> Self {
        Self::with_counter(label, total, "{percent:>3}%  {eta} left")
    }

    /// Creates a bar that shows a step count and the latest message.
    pub fn steps(label: &str, total: usize) -> Self {
        let bar = Self::with_counter(label, total, "{pos}/{len}  {msg}");
        // The trainer already prints a line for each step, so plain progress lines are turned off.
        bar.next_line_at.store(u64::MAX, Ordering::Relaxed);
        bar
    }

    /// Creates a bar that shows the bytes transferred and the time left.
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
        Self { bar, next_line_at: PLAIN_LINE_INTERVAL_S.into() }
    }

    pub fn advance(&self, amount: usize) {
        self.bar.inc(amount as u64);
        self.print_if_due();
    }

    pub fn set(&self, done: usize) {
        self.bar.set_position(done as u64);
        self.print_if_due();
    }

    fn print_if_due(&self) {
        let bar = &self.bar;
        let now = self.bar.elapsed().as_secs();
        let postpone = |due: u64| (now >= due).then_some(now + PLAIN_LINE_INTERVAL_S);
        if bar.is_hidden() && self.next_line_at.fetch_update(Ordering::Relaxed, Ordering::Relaxed, postpone).is_ok() {
            let percent = 100 * bar.position() / bar.length().unwrap_or(1).max(1);
            note(format_args!("  {}: {}%, {} left", bar.prefix(), percent.min(100), duration(bar.eta().as_secs_f64())));
        }
    }

    pub fn set_total(&self, total: usize) {
        self.bar.set_length(total as u64);
    }

    pub fn set_message(&self, message: String) {
        self.bar.set_message(message);
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
        BARS.remove(&self.bar);
    }
}
