//! Measures a Parquet file's rows without decoding them. Run-length and dictionary encoding let a few bytes expand to
//! gigabytes, and the parquet crate cannot decode less than a whole row.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parquet::basic::{Encoding, Type};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::ByteArrayType;
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescriptor;

use super::thrift::varint;
use crate::limits;

/// The bytes that each item of a list is counted as, in addition to its text.
const ITEM_BYTES: usize = 8;
/// The number of strings that are decoded together. It is small because each may be as large as its page.
const STRINGS_PER_READ: usize = 16;

/// Measures one leaf column of a row group. An entry of the column is a value, a null or an empty list.
pub struct ColumnMeasurer {
    /// Set if the column is within a list.
    row_starts: Option<RowStarts>,
    /// Set if the column holds strings or bytes.
    strings: Option<StringLengths>,
    /// The bytes that every entry takes, such as those of a fixed-size value.
    bytes_per_entry: usize,
}

impl ColumnMeasurer {
    pub fn new(file: &Arc<File>, chunk: &ColumnChunkMetaData, rows: usize) -> Result<Self> {
        let column = chunk.column_descr();
        let pages = || SerializedPageReader::new(file.clone(), chunk, rows, None);
        let level_bits = (i16::BITS - column.max_rep_level().leading_zeros()) as usize;
        let row_starts = if level_bits > 0 { Some(RowStarts::new(pages()?, level_bits)?) } else { None };
        let mut strings = None;
        if column.physical_type() == Type::BYTE_ARRAY {
            let flat = ColumnDescriptor::new(column.self_type_ptr(), column.max_def_level(), 0, column.path().clone());
            let pages = Box::new(FlattenedPages { pages: pages()?, is_list: level_bits > 0 });
            let reader = ColumnReaderImpl::new(Arc::new(flat), pages);
            strings = Some(StringLengths { reader, max_def_level: column.max_def_level(), lengths: Vec::new() });
        }
        let is_fixed = column.physical_type() == Type::FIXED_LEN_BYTE_ARRAY;
        let fixed = if is_fixed { column.type_length().unsigned_abs() as usize } else { 0 };
        // In JSON, each struct in a list has its own copy of its field names, so long names count too.
        let names = column.path().parts().iter().filter(|name| name.len() > 64).map(String::len).sum::<usize>();
        Ok(Self { row_starts, strings, bytes_per_entry: fixed + names })
    }

    /// Returns the approximate size of the next row as text. It stops counting once the size exceeds the limit.
    pub fn next_row_bytes(&mut self) -> Result<usize> {
        let mut bytes = 1;
        loop {
            bytes += self.bytes_per_entry + self.strings.as_mut().map_or(Ok(0), StringLengths::next_length)?;
            if bytes > limits::MAX_ROW_BYTES || self.row_starts.as_mut().map_or(Ok(true), RowStarts::next_starts_row)? {
                return Ok(bytes);
            }
            bytes += ITEM_BYTES;
        }
    }
}

struct StringLengths {
    reader: ColumnReaderImpl<ByteArrayType>,
    /// The definition level of an entry that has a value.
    max_def_level: i16,
    /// The lengths of the upcoming entries, in reverse order.
    lengths: Vec<usize>,
}

impl StringLengths {
    fn next_length(&mut self) -> Result<usize> {
        if self.lengths.is_empty() {
            let mut levels = Vec::new();
            let mut values = Vec::new();
            let (entries, ..) = self.reader.read_records(STRINGS_PER_READ, Some(&mut levels), None, &mut values)?;
            for entry in (0..entries).rev() {
                let has_value = levels.get(entry).is_none_or(|&level| level == self.max_def_level);
                self.lengths.push(values.pop_if(|_| has_value).map_or(0, |value| value.len()));
            }
        }
        self.lengths.pop().context("a column has fewer values than rows")
    }
}

/// Yields pages with their repetition levels removed, so that each entry can be read as a separate row.
struct FlattenedPages {
    pages: SerializedPageReader<File>,
    is_list: bool,
}

impl PageReader for FlattenedPages {
    fn get_next_page(&mut self) -> ParquetResult<Option<Page>> {
        let mut page = self.pages.get_next_page()?;
        let Some(data) = page.as_mut().filter(|page| self.is_list && page.is_data_page()) else { return Ok(page) };
        let end = repetition_levels(data).map_err(|error| ParquetError::General(error.to_string()))?.end;
        match data {
            Page::DataPageV2 { buf, rep_levels_byte_len, num_rows, num_values, .. } => {
                *buf = buf.slice(end..);
                *rep_levels_byte_len = 0;
                *num_rows = *num_values;
            }
            Page::DataPage { buf, .. } | Page::DictionaryPage { buf, .. } => *buf = buf.slice(end..),
        }
        Ok(page)
    }

    fn peek_next_page(&mut self) -> ParquetResult<Option<PageMetadata>> {
        self.pages.peek_next_page()
    }

    fn skip_next_page(&mut self) -> ParquetResult<()> {
        self.pages.skip_next_page()
    }
}

impl Iterator for FlattenedPages {
    type Item = ParquetResult<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

/// Returns the byte range of the repetition levels within a data page.
fn repetition_levels(page: &Page) -> Result<std::ops::Range<usize>> {
    let range = match page {
        Page::DataPageV2 { rep_levels_byte_len, .. } => 0..*rep_levels_byte_len as usize,
        Page::DataPage { buf, rep_level_encoding: Encoding::RLE, .. } => {
            4..4 + u32::from_le_bytes(*buf.first_chunk().context("a page is cut short")?) as usize
        }
        _ => bail!("its lists have an encoding that is no longer in use"),
    };
    ensure!(range.end <= page.buffer().len(), "a page is cut short");
    Ok(range)
}

/// Decodes repetition levels to find where rows start, which is at level 0. The levels use Parquet's hybrid encoding,
/// in which each run is either one repeated level or bit-packed levels.
struct RowStarts {
    pages: SerializedPageReader<File>,
    /// The width of one level in bits.
    level_bits: usize,
    /// The current page's encoded levels.
    bytes: Vec<u8>,
    /// The offset of the next run in `bytes`.
    next_run: usize,
    /// The offset of the next level in `bytes`, in bits.
    bit: usize,
    /// The number of bits from one level to the next, which is 0 in a repeated run.
    stride: usize,
    left_in_run: u64,
    left_in_page: u32,
}

impl RowStarts {
    /// Creates a decoder and skips the first entry's level, which always starts a row.
    fn new(pages: SerializedPageReader<File>, level_bits: usize) -> Result<Self> {
        let mut row_starts = Self {
            pages,
            level_bits,
            bytes: Vec::new(),
            next_run: 0,
            bit: 0,
            stride: 0,
            left_in_run: 0,
            left_in_page: 0,
        };
        row_starts.next_starts_row()?;
        Ok(row_starts)
    }

    /// Returns whether the next entry starts a row. It also returns true at the end of the column.
    fn next_starts_row(&mut self) -> Result<bool> {
        while self.left_in_page == 0 {
            let Some(page) = self.pages.get_next_page()? else { return Ok(true) };
            if page.is_data_page() {
                self.bytes = page.buffer()[repetition_levels(&page)?].into();
                self.next_run = 0;
                self.left_in_run = 0;
                self.left_in_page = page.num_values();
            }
        }
        while self.left_in_run == 0 {
            let head = varint(|| {
                self.next_run += 1;
                self.bytes.get(self.next_run - 1).copied().context("a page is cut short")
            })?;
            let count = (head >> 1).min(u32::MAX.into());
            let is_packed = head & 1 == 1;
            self.bit = 8 * self.next_run;
            self.stride = if is_packed { self.level_bits } else { 0 };
            self.left_in_run = if is_packed { 8 * count } else { count };
            self.next_run += if is_packed { count as usize * self.level_bits } else { self.level_bits.div_ceil(8) };
        }
        let is_clear = |bit: usize| self.bytes.get(bit / 8).is_none_or(|byte| byte >> (bit % 8) & 1 == 0);
        let starts_row = (self.bit..self.bit + self.level_bits).all(is_clear);
        self.bit += self.stride;
        self.left_in_run -= 1;
        self.left_in_page -= 1;
        Ok(starts_row)
    }
}
