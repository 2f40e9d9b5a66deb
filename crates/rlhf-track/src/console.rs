//! Results go to standard output; notes, warnings and progress bars to standard error. Where that is no terminal, a
//! long task prints a plain line now and then in place of its bar. Nothing is coloured.
//!
//! A failure to write is no reason to lose a run, so it fails the command only at its end, through [`check_written`].

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{LazyLock, OnceLock, RwLock};
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static IS_MUTED: AtomicBool = AtomicBool::new(false);
/// The first failure to write a result.
static UNWRITTEN: OnceLock<String> = OnceLock::new();
static SECRETS: RwLock<Vec<String>> = RwLock::new(Vec::new());

/// What stands for a secret wherever the settings are only shown or compared.
pub const MASK: &str = "[secret]";
/// Seconds between a task's plain lines.
const PLAIN_EVERY: u64 = 30;

/// Silences all but errors, as on every rank but the first.
pub fn mute() {
    IS_MUTED.store(true, Ordering::Relaxed);
    BARS.set_draw_target(indicatif::ProgressDrawTarget::hidden());
}

pub(crate) fn hide(secret: &str) {
    if let Ok(mut secrets) = SECRETS.write()
        && !secrets.iter().any(|known| known == secret)
    {
        secrets.push(secret.into());
    }
}

/// With [`MASK`] for each secret that the run knows of.
pub fn masked(text: &str) -> String {
    let mut text = text.to_owned();
    for secret in SECRETS.read().iter().flat_map(|all| all.iter()) {
        if text.contains(secret) {
            text = text.replace(secret, MASK);
        }
    }
    text
}

pub fn result(text: impl Display) {
    if !IS_MUTED.load(Ordering::Relaxed) {
        note_written(print(io::stdout(), text));
    }
}

/// Takes the outcome of a write to standard output. A reader that has had enough, as `head` does, is no failure.
pub fn note_written(outcome: io::Result<()>) {
    if let Some(error) = outcome.err().filter(|error| error.kind() != ErrorKind::BrokenPipe) {
        UNWRITTEN.get_or_init(|| error.to_string());
    }
}

/// Fails if a result was lost.
pub fn check_written() -> anyhow::Result<()> {
    UNWRITTEN.get().map_or(Ok(()), |error| Err(anyhow::anyhow!("cannot write to standard output: {error}")))
}

pub fn note(text: impl Display) {
    if !IS_MUTED.load(Ordering::Relaxed) {
        let _ = print(io::stderr(), text);
    }
}

pub fn error(text: impl Display) {
    let _ = print(io::stderr(), format_args!("error: {text}"));
}

/// Any message may quote a file or a model, so control characters are spelt out, as JSON spells them.
fn print(mut stream: impl Write, text: impl Display) -> io::Result<()> {
    let shown =
        |c: char| if c.is_control() && !"\n\t".contains(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    let line: String = masked(&format!("{text}\n")).chars().map(shown).collect();
    BARS.suspend(|| stream.write_all(line.as_bytes()))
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
pub struct Bar {
    bar: ProgressBar,
    /// The second of its life at which the next plain line is due.
    next_line: AtomicU64,
}

impl Bar {
    /// Shows a percentage and the time left.
    pub fn new(label: &str, total: usize) -> Self {
        Self::with_counter(label, total, "{percent:>3}%  {eta} left")
    }

    /// Shows a count, and whatever [`say`](Self::say) was last given.
    pub fn steps(label: &str, total: usize) -> Self {
        let bar = Self::with_counter(label, total, "{pos}/{len}  {msg}");
        // Each step prints a line of its own.
        bar.next_line.store(u64::MAX, Ordering::Relaxed);
        bar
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
        Self { bar, next_line: PLAIN_EVERY.into() }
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
        let postpone = |due: u64| (now >= due).then_some(now + PLAIN_EVERY);
        if bar.is_hidden() && self.next_line.fetch_update(Ordering::Relaxed, Ordering::Relaxed, postpone).is_ok() {
            let percent = 100 * bar.position() / bar.length().unwrap_or(1).max(1);
            note(format_args!("  {}: {}%, {} left", bar.prefix(), percent.min(100), duration(bar.eta().as_secs_f64())));
        }
    }

    pub fn set_total(&self, total: usize) {
        self.bar.set_length(total as u64);
    }

    pub fn say(&self, message: String) {
        self.bar.set_message(message);
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
        BARS.remove(&self.bar);
    }
}
