//! Hashes whose values are stored with runs, and so must be the same in every release.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

/// Returns a file's SHA-256 in hexadecimal, as `sha256sum` prints it.
pub fn sha256_of_file(path: &Path) -> Result<String> {
    let hash = || {
        let mut file = File::open(path)?;
        let mut hash = Sha256::new();
        let mut buffer = vec![0; 1 << 20];
        while let count @ 1.. = file.read(&mut buffer)? {
            hash.update(&buffer[..count]);
        }
        anyhow::Ok(hex(&hash.finalize()))
    };
    hash().with_context(|| format!("cannot read {}", path.display()))
}

/// Returns the SHA-256 of `bytes` in hexadecimal.
pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex(&Sha256::digest(bytes))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Returns a 64-bit FNV-1a hash of 32-bit words, such as token ids.
pub fn stable_hash(words: impl IntoIterator<Item = u32>) -> u64 {
    const OFFSET_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
    const PRIME: u64 = 0x100_0000_01b3;
    words.into_iter().fold(OFFSET_BASIS, |hash, word| (hash ^ u64::from(word)).wrapping_mul(PRIME))
}
