//! Limits on input sizes. They are far above real use, and exist to reject a damaged or hostile file quickly.
//! `docs/data.md` documents them.

/// The maximum size of one row, measured as text.
pub const MAX_ROW_BYTES: usize = 16 << 20;
/// The maximum nesting of lists and objects within a row.
pub const MAX_DEPTH: usize = 64;
pub const MAX_CONFIG_BYTES: u64 = 1 << 20;
/// The maximum number of instructions that a chat template may run for one prompt.
pub const TEMPLATE_FUEL: u64 = 5_000_000;

/// A compressed file may always expand to this many bytes, whatever its compression ratio.
const MIN_DECOMPRESSION_LIMIT: u64 = 512 << 20;
pub const MAX_GZIP_RATIO: u64 = 200;
/// Parquet may compress far better than gzip, because dictionary encoding stores a long system prompt only once.
pub const MAX_PARQUET_RATIO: u64 = 2000;

/// Returns the maximum decompressed size of a file of `size` bytes.
pub fn max_decompressed_bytes(size: u64, ratio: u64) -> u64 {
    size.saturating_mul(ratio).max(MIN_DECOMPRESSION_LIMIT)
}

pub fn row_too_large() -> String {
    format!("it is larger than the limit of {} MiB for a row", MAX_ROW_BYTES >> 20)
}

pub fn expands_too_far(limit: u64, ratio: u64) -> String {
    format!("it decompresses to more than the limit of {} MiB, over {ratio} times its size; split it", limit >> 20)
}
