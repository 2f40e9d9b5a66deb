//! A file as UTF-8 bytes: decompressed if it is gzip, and converted if it has a byte order mark.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use crate::limits;

/// How much of a file is looked at to tell its format and find its header.
const START_BYTES: u64 = 1 << 16;

pub(super) struct Text {
    /// The first bytes, which `reader` gives too.
    pub start: Vec<u8>,
    pub reader: BufReader<Box<dyn Read>>,
    pub is_gzip: bool,
}

impl Text {
    pub fn open(mut file: BufReader<File>) -> Result<Self> {
        let is_gzip = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
        let limit = limits::expanded(file.get_ref().metadata()?.len(), limits::GZIP_RATIO);
        let bytes: Box<dyn Read> =
            if is_gzip { Box::new(Gzip { inner: MultiGzDecoder::new(file), read: 0, limit }) } else { Box::new(file) };
        let mut decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        let mut start = Vec::new();
        decoded.by_ref().take(START_BYTES).read_to_end(&mut start)?;
        let whole = Cursor::new(start.clone()).chain(decoded);
        Ok(Self { start, reader: BufReader::with_capacity(1 << 16, Box::new(whole)), is_gzip })
    }

    pub fn form(&self, format: &str) -> String {
        format!("{}{format}", if self.is_gzip { "gzipped " } else { "" })
    }
}

struct Gzip {
    inner: MultiGzDecoder<BufReader<File>>,
    read: u64,
    limit: u64,
}

impl Read for Gzip {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let damaged =
            |error| io::Error::other(format!("the gzip data is truncated or damaged ({error}); copy it again"));
        let count = self.inner.read(buffer).map_err(damaged)?;
        self.read += count as u64;
        if self.read > self.limit {
            return Err(io::Error::other(limits::expands_too_far(self.limit, limits::GZIP_RATIO)));
        }
        Ok(count)
    }
}

/// The whole of a config file.
pub fn read_text(path: &Path) -> Result<String> {
    let text = Text::open(BufReader::new(File::open(path)?))?;
    let mut bytes = Vec::new();
    text.reader.take(limits::CONFIG_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limits::CONFIG_BYTES, "it is larger than the limit of 1 MiB for a config file");
    ensure!(
        !bytes.contains(&0),
        "it holds NUL bytes, so it is binary, or UTF-16 with no byte order mark; save it as UTF-8"
    );
    let valid = str::from_utf8(&bytes).map_or_else(|error| error.valid_up_to(), str::len);
    let line = 1 + bytes[..valid].iter().filter(|&&byte| byte == b'\n').count();
    String::from_utf8(bytes).ok().with_context(|| format!("line {line} is not UTF-8; save the file as UTF-8"))
}
