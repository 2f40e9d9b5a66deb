//! Measures rows without building them. Run lengths and dictionaries let a few bytes stand for gigabytes, and the
//! parquet crate decodes no less than a whole row.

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

/// What a list's item counts for, besides its text.
const ITEM_BYTES: usize = 8;
/// Texts that are decoded at a time. Each may be as large as its page.
const TEXTS: usize = 16;

/// One leaf column of a row group. An entry is a value, a null or an empty list.
pub struct Column {
    starts: Option<Starts>,
    texts: Option<Texts>,
    /// What every entry takes, such as a fixed-size value.
    each: usize,
}

impl Column {
    pub fn new(file: &Arc<File>, chunk: &ColumnChunkMetaData, rows: usize) -> Result<Self> {
        let column = chunk.column_descr();
        let pages = || SerializedPageReader::new(file.clone(), chunk, rows, None);
        let width = (i16::BITS - column.max_rep_level().leading_zeros()) as usize;
        let starts = if width > 0 { Some(Starts::new(pages()?, width)?) } else { None };
        let mut texts = None;
        if column.physical_type() == Type::BYTE_ARRAY {
            let flat = ColumnDescriptor::new(column.self_type_ptr(), column.max_def_level(), 0, column.path().clone());
            let pages = Box::new(Flattened { pages: pages()?, is_list: width > 0 });
            let reader = ColumnReaderImpl::new(Arc::new(flat), pages);
            texts = Some(Texts { reader, present: column.max_def_level(), lengths: Vec::new() });
        }
        let is_fixed = column.physical_type() == Type::FIXED_LEN_BYTE_ARRAY;
        let fixed = if is_fixed { column.type_length().unsigned_abs() as usize } else { 0 };
        // Each item of a list of structs gets a copy of its fields' names.
        let names = column.path().parts().iter().filter(|name| name.len() > 64).map(String::len).sum::<usize>();
        Ok(Self { starts, texts, each: fixed + names })
    }

    /// About what the next row takes as text. It stops counting once that passes the limit.
    pub fn next_row(&mut self) -> Result<usize> {
        let mut bytes = 1;
        loop {
            bytes += self.each + self.texts.as_mut().map_or(Ok(0), Texts::next_length)?;
            if bytes > limits::ROW_BYTES || self.starts.as_mut().map_or(Ok(true), Starts::next_starts_row)? {
                return Ok(bytes);
            }
            bytes += ITEM_BYTES;
        }
    }
}

struct Texts {
    reader: ColumnReaderImpl<ByteArrayType>,
    /// The definition level of an entry that has a value.
    present: i16,
    /// Of the entries to come, the next last.
    lengths: Vec<usize>,
}

impl Texts {
    fn next_length(&mut self) -> Result<usize> {
        if self.lengths.is_empty() {
            let mut levels = Vec::new();
            let mut values = Vec::new();
            let (entries, ..) = self.reader.read_records(TEXTS, Some(&mut levels), None, &mut values)?;
            for entry in (0..entries).rev() {
                let has_value = levels.get(entry).is_none_or(|&level| level == self.present);
                self.lengths.push(values.pop_if(|_| has_value).map_or(0, |value| value.len()));
            }
        }
        self.lengths.pop().context("a column has fewer values than rows")
    }
}

/// Pages without their repetition levels, so that each entry reads as a row of its own.
struct Flattened {
    pages: SerializedPageReader<File>,
    is_list: bool,
}

impl PageReader for Flattened {
    fn get_next_page(&mut self) -> ParquetResult<Option<Page>> {
        let mut page = self.pages.get_next_page()?;
        let Some(data) = page.as_mut().filter(|page| self.is_list && page.is_data_page()) else { return Ok(page) };
        let end = repetition_levels(data).map_err(|error| ParquetError::General(error.to_string()))?.end;
        match data {
            Page::DataPageV2 { buf, rep_levels_byte_len, num_rows, num_values, .. } => {
                (*buf, *rep_levels_byte_len, *num_rows) = (buf.slice(end..), 0, *num_values);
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

impl Iterator for Flattened {
    type Item = ParquetResult<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

/// Where they are in a data page's bytes.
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

/// Reads repetition levels, of which 0 starts a row. They come in runs: of one level, or of levels packed as bits.
struct Starts {
    pages: SerializedPageReader<File>,
    /// Of a level, in bits.
    width: usize,
    bytes: Vec<u8>,
    /// The next run's place in those.
    next_run: usize,
    /// The next level's place, in bits, and how far the one after it is.
    bit: usize,
    stride: usize,
    left_in_run: u64,
    left_in_page: u32,
}

impl Starts {
    /// Past the first entry's level.
    fn new(pages: SerializedPageReader<File>, width: usize) -> Result<Self> {
        let mut starts =
            Self { pages, width, bytes: Vec::new(), next_run: 0, bit: 0, stride: 0, left_in_run: 0, left_in_page: 0 };
        starts.next_starts_row().map(|_| starts)
    }

    /// Also true at the end.
    fn next_starts_row(&mut self) -> Result<bool> {
        while self.left_in_page == 0 {
            let Some(page) = self.pages.get_next_page()? else { return Ok(true) };
            if page.is_data_page() {
                self.bytes = page.buffer()[repetition_levels(&page)?].into();
                (self.next_run, self.left_in_run, self.left_in_page) = (0, 0, page.num_values());
            }
        }
        while self.left_in_run == 0 {
            let head = varint(|| {
                self.next_run += 1;
                self.bytes.get(self.next_run - 1).copied().context("a page is cut short")
            })?;
            let count = (head >> 1).min(u32::MAX.into());
            let is_packed = head & 1 == 1;
            (self.bit, self.stride) = (8 * self.next_run, if is_packed { self.width } else { 0 });
            self.left_in_run = if is_packed { 8 * count } else { count };
            self.next_run += if is_packed { count as usize * self.width } else { self.width.div_ceil(8) };
        }
        let is_clear = |bit: usize| self.bytes.get(bit / 8).is_none_or(|byte| byte >> (bit % 8) & 1 == 0);
        let starts_row = (self.bit..self.bit + self.width).all(is_clear);
        (self.bit, self.left_in_run, self.left_in_page) =
            (self.bit + self.stride, self.left_in_run - 1, self.left_in_page - 1);
        Ok(starts_row)
    }
}
