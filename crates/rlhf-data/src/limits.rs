//! Bounds on what is read, far above real use, so that a damaged or hostile file is refused quickly. `docs/data.md`
//! states them.

/// Of one row, as text.
pub const ROW_BYTES: usize = 16 << 20;
/// Of lists and objects within a row.
pub const DEPTH: usize = 64;
/// Of a config file.
pub const CONFIG_BYTES: u64 = 1 << 20;
/// Instructions that a chat template may run for one prompt.
pub const TEMPLATE_FUEL: u64 = 5_000_000;

/// Any compressed file may expand to this.
const ALWAYS_EXPANDS_TO: u64 = 512 << 20;
pub const GZIP_RATIO: u64 = 200;
/// Higher, since a dictionary stores a long system prompt only once.
pub const PARQUET_RATIO: u64 = 2000;

/// The most bytes that a compressed file of this size may hold.
pub fn expanded(size: u64, ratio: u64) -> u64 {
    size.saturating_mul(ratio).max(ALWAYS_EXPANDS_TO)
}

pub fn row_too_large() -> String {
    format!("it is larger than the limit of {} MiB for a row", ROW_BYTES >> 20)
}

pub fn expands_too_far(limit: u64, ratio: u64) -> String {
    format!("it decompresses to more than the limit of {} MiB, over {ratio} times its size; split it", limit >> 20)
}
