//! Reads a Parquet schema's depth and its pages' declared sizes directly from Thrift's compact protocol. The parquet
//! crate would recurse and allocate based on those values before they could be checked.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};

use anyhow::{Result, bail, ensure};
use parquet::file::metadata::ColumnChunkMetaData;

use crate::limits;

// The type codes of Thrift's compact protocol.
const BOOL_TRUE: u8 = 1;
const BOOL_FALSE: u8 = 2;
const BYTE: u8 = 3;
const I16: u8 = 4;
const I64: u8 = 6;
const DOUBLE: u8 = 7;
const BINARY: u8 = 8;
const LIST: u8 = 9;
const SET: u8 = 10;
const STRUCT: u8 = 12;

/// The id of the `schema` field in Parquet's `FileMetaData`.
const SCHEMA_FIELD: i64 = 2;
/// Parquet's `FieldRepetitionType::REPEATED`.
const REPEATED: i64 = 2;

/// A group of the schema whose children are still being read.
struct OpenGroup {
    children_left: i64,
    depth: usize,
    /// Whether the group may be the outer one of the two groups that make up a list.
    can_wrap_list: bool,
}

/// Returns whether the schema nests lists and structs more deeply than a row may.
pub fn is_too_deep(file: &File) -> Result<bool> {
    let mut reader = ThriftReader(BufReader::new(file));
    let mut length = [0; 4];
    reader.0.seek(SeekFrom::End(-8))?;
    reader.0.read_exact(&mut length)?;
    reader.0.seek(SeekFrom::End(-8 - i64::from(u32::from_le_bytes(length))))?;
    let mut id = 0;
    while let Some(kind) = reader.field_header(&mut id)? {
        if id != SCHEMA_FIELD || kind != LIST {
            reader.skip(kind, 0)?;
            continue;
        }
        // The schema is a tree, stored as a list of elements in depth-first order.
        let mut open: Vec<OpenGroup> = Vec::new();
        let (elements, _) = reader.list_header()?;
        for _ in 0..elements {
            let [repetition, children] = reader.integer_fields([&[3], &[5]])?;
            while open.pop_if(|group| group.children_left == 0).is_some() {}
            let is_repeated = repetition == REPEATED;
            let is_root = open.is_empty();
            let mut depth = 1;
            if let Some(parent) = open.last_mut() {
                parent.children_left -= 1;
                // A list is an outer group and a repeated inner group, which together count as one level.
                depth = if is_repeated && parent.can_wrap_list { parent.depth } else { parent.depth + 1 };
            }
            if children > 0 {
                if depth > limits::MAX_DEPTH {
                    return Ok(true);
                }
                open.push(OpenGroup { children_left: children, depth, can_wrap_list: !is_repeated && !is_root });
            }
        }
        break;
    }
    Ok(false)
}

/// Returns the total decompressed size of a column chunk's pages, as their headers declare it.
pub fn page_bytes(file: &File, chunk: &ColumnChunkMetaData) -> Result<u64> {
    let mut reader = ThriftReader(BufReader::new(file));
    let (start, length) = chunk.byte_range();
    let mut total = 0u64;
    reader.0.seek(SeekFrom::Start(start))?;
    while reader.0.stream_position()? < start.saturating_add(length) {
        let [uncompressed, compressed, dictionary_entries] = reader.integer_fields([&[2], &[3], &[7, 1]])?;
        ensure!(
            uncompressed >= 0 && compressed >= 0 && dictionary_entries / 8 <= uncompressed,
            "a page's sizes are inconsistent"
        );
        total = total.saturating_add(uncompressed.unsigned_abs());
        reader.0.seek_relative(compressed)?;
    }
    Ok(total)
}

struct ThriftReader<'a>(BufReader<&'a File>);

impl ThriftReader<'_> {
    fn byte(&mut self) -> Result<u8> {
        let mut byte = [0];
        self.0.read_exact(&mut byte)?;
        Ok(byte[0])
    }

    fn unsigned(&mut self) -> Result<u64> {
        varint(|| self.byte())
    }

    fn signed(&mut self) -> Result<i64> {
        self.unsigned().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// Reads the header of a struct's next field, and returns its type, or `None` at the end of the struct. Field ids
    /// are delta-encoded, so `id` must hold the previous field's id, and is updated.
    fn field_header(&mut self, id: &mut i64) -> Result<Option<u8>> {
        let head = self.byte()?;
        if head & 15 == 0 {
            return Ok(None);
        }
        *id = if head >> 4 == 0 { self.signed()? } else { id.saturating_add((head >> 4).into()) };
        Ok(Some(head & 15))
    }

    /// Reads a list's header, and returns its length and its items' type.
    fn list_header(&mut self) -> Result<(u64, u8)> {
        let head = self.byte()?;
        let length = if head >> 4 == 15 { self.unsigned()? } else { (head >> 4).into() };
        Ok((length, head & 15))
    }

    /// Reads a struct, and returns the integers at the given paths of field ids. A missing field is 0.
    fn integer_fields<const N: usize>(&mut self, paths: [&[i64]; N]) -> Result<[i64; N]> {
        let mut found = [0; N];
        let mut id = 0;
        while let Some(kind) = self.field_header(&mut id)? {
            match paths.iter().position(|path| path[0] == id).map(|at| (at, &paths[at][1..])) {
                Some((at, [])) => found[at] = self.signed()?,
                Some((at, rest)) => [found[at]] = self.integer_fields([rest])?,
                None => self.skip(kind, 0)?,
            }
        }
        Ok(found)
    }

    fn skip(&mut self, kind: u8, depth: usize) -> Result<()> {
        ensure!(depth < limits::MAX_DEPTH, "its metadata is nested too deeply");
        match kind {
            // A boolean field's value is part of its header.
            BOOL_TRUE | BOOL_FALSE => {}
            BYTE => drop(self.byte()?),
            I16..=I64 => drop(self.unsigned()?),
            DOUBLE => self.0.seek_relative(8)?,
            BINARY => {
                let length = self.unsigned()?;
                self.0.seek_relative(length.try_into()?)?;
            }
            LIST | SET => {
                let (count, kind) = self.list_header()?;
                // A boolean item takes one byte. Doubles are read as bytes, because seeking would never notice the end
                // of the file.
                let (count, kind) =
                    if kind == DOUBLE { (count.saturating_mul(8), BYTE) } else { (count, kind.max(BYTE)) };
                for _ in 0..count {
                    self.skip(kind, depth + 1)?;
                }
            }
            STRUCT => {
                let mut id = 0;
                while let Some(kind) = self.field_header(&mut id)? {
                    self.skip(kind, depth + 1)?;
                }
            }
            _ => bail!("its metadata has a field of an unknown kind"),
        }
        Ok(())
    }
}

/// Decodes an unsigned LEB128 integer: seven bits per byte, least significant first.
pub fn varint(mut byte: impl FnMut() -> Result<u8>) -> Result<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = byte()?;
        number |= u64::from(byte & 127) << shift;
        if byte < 128 {
            return Ok(number);
        }
    }
    bail!("a number does not end")
}
