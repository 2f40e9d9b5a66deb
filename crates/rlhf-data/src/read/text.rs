//! Opens a file as a stream of UTF-8 bytes. It decompresses gzip, and converts from UTF-16 if there is a byte order
//! mark.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use crate::limits;

/// The number of bytes that are inspected to detect a file's format and find its header.
const START_BYTES: u64 = 1 << 16;

pub(super) struct TextFile {
    /// A copy of the first bytes. `reader` also yields them.
    pub start: Vec<u8>,
    pub reader: BufReader<Box<dyn Read>>,
    pub is_gzip: bool,
}

impl TextFile {
    pub fn open(mut file: BufReader<File>) -> Result<Self> {
        let is_gzip = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
        let limit = limits::max_decompressed_bytes(file.get_ref().metadata()?.len(), limits::MAX_GZIP_RATIO);
        let bytes: Box<dyn Read> = if is_gzip {
            Box::new(BoundedGzip { inner: MultiGzDecoder::new(file), read: 0, limit })
        } else {
            Box::new(file)
        };
        let mut decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        let mut start = Vec::new();
        decoded.by_ref().take(START_BYTES).read_to_end(&mut start)?;
        let whole = Cursor::new(start.clone()).chain(decoded);
        Ok(Self { start, reader: BufReader::with_capacity(1 << 16, Box::new(whole)), is_gzip })
    }

    /// Describes the file's format for messages, such as "gzipped JSON Lines".
    pub fn form(&self, format: &str) -> String {
        format!("{}{format}", if self.is_gzip { "gzipped " } else { "" })
    }
}

/// A gzip decoder that fails after `limit` decompressed bytes.
struct BoundedGzip {
    inner: MultiGzDecoder<BufReader<File>>,
    read: u64,
    limit: u64,
}

impl Read for BoundedGzip {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let damaged =
            |error| io::Error::other(format!("the gzip data is truncated or damaged ({error}); copy it again"));
        let count = self.inner.read(buffer).map_err(damaged)?;
        self.read += count as u64;
        if self.read > self.limit {
            return Err(io::Error::other(limits::expands_too_far(self.limit, limits::MAX_GZIP_RATIO)));
        }
        Ok(count)
    }
}

/// Reads a whole config file, with a limit on its size.
pub fn read_text(path: &Path) -> Result<String> {
    let text = TextFile::open(BufReader::new(File::open(path)?))?;
    let mut bytes = Vec::new();
    text.reader.take(limits::MAX_CONFIG_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limits::MAX_CONFIG_BYTES, "it is larger than the limit of 1 MiB for a config file");
    ensure!(
        !bytes.contains(&0),
        "it holds NUL bytes, so it is binary, or UTF-16 with no byte order mark; save it as UTF-8"
    );
    let valid = str::from_utf8(&bytes).map_or_else(|error| error.valid_up_to(), str::len);
    let line = 1 + bytes[..valid].iter().filter(|&&byte| byte == b'\n').count();
    String::from_utf8(bytes).ok().with_context(|| format!("line {line} is not UTF-8; save the file as UTF-8"))
}
