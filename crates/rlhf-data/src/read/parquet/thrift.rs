//! What the parquet crate acts on before it can be asked: how deep a schema is, and how large its pages claim to be.
//! Both are in Thrift's compact protocol.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};

use anyhow::{Result, bail, ensure};
use parquet::file::metadata::ColumnChunkMetaData;

use crate::limits;

const LIST: u8 = 9;
const STRUCT: u8 = 12;
const REPEATED: i64 = 2;

/// Whether the schema has more levels of lists and structs than a row may.
pub fn is_too_deep(file: &File) -> Result<bool> {
    let mut reader = Reader(BufReader::new(file));
    let mut length = [0; 4];
    reader.0.seek(SeekFrom::End(-8))?;
    reader.0.read_exact(&mut length)?;
    reader.0.seek(SeekFrom::End(-8 - i64::from(u32::from_le_bytes(length))))?;
    let mut id = 0;
    while let Some(kind) = reader.field(&mut id)? {
        if (id, kind) != (2, LIST) {
            reader.skip(kind, 0)?;
            continue;
        }
        // For each open group: the children that are still to come, its level, and whether it can wrap a list.
        let mut open: Vec<(i64, usize, bool)> = Vec::new();
        for _ in 0..reader.list()?.0 {
            let [repetition, children] = reader.numbers([&[3], &[5]])?;
            while open.pop_if(|(left, ..)| *left == 0).is_some() {}
            let is_repeated = repetition == REPEATED;
            let is_root = open.is_empty();
            // A list is two groups, of which the inner one repeats.
            let level = open.last_mut().map_or(1, |(left, level, can_wrap)| {
                *left -= 1;
                *level + usize::from(!(is_repeated && *can_wrap))
            });
            if children > 0 {
                if level > limits::DEPTH {
                    return Ok(true);
                }
                open.push((children, level, !is_repeated && !is_root));
            }
        }
        break;
    }
    Ok(false)
}

/// The bytes of a chunk's pages once they are decompressed, by their own headers.
pub fn page_bytes(file: &File, chunk: &ColumnChunkMetaData) -> Result<u64> {
    let mut reader = Reader(BufReader::new(file));
    let (start, length) = chunk.byte_range();
    let mut total = 0u64;
    reader.0.seek(SeekFrom::Start(start))?;
    while reader.0.stream_position()? < start.saturating_add(length) {
        let [whole, stored, entries] = reader.numbers([&[2], &[3], &[7, 1]])?;
        ensure!(whole >= 0 && stored >= 0 && entries / 8 <= whole, "a page's sizes contradict each other");
        total = total.saturating_add(whole.unsigned_abs());
        reader.0.seek_relative(stored)?;
    }
    Ok(total)
}

struct Reader<'a>(BufReader<&'a File>);

impl Reader<'_> {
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

    /// The kind of a struct's next field. `id` is the last one's, and becomes its.
    fn field(&mut self, id: &mut i64) -> Result<Option<u8>> {
        let head = self.byte()?;
        if head & 15 == 0 {
            return Ok(None);
        }
        *id = if head >> 4 == 0 { self.signed()? } else { id.saturating_add((head >> 4).into()) };
        Ok(Some(head & 15))
    }

    /// The count of a list's items, and their kind.
    fn list(&mut self) -> Result<(u64, u8)> {
        let head = self.byte()?;
        Ok((if head >> 4 == 15 { self.unsigned()? } else { (head >> 4).into() }, head & 15))
    }

    /// Reads a struct, and gives the integers at these paths of field ids; 0 for any that it lacks.
    fn numbers<const N: usize>(&mut self, paths: [&[i64]; N]) -> Result<[i64; N]> {
        let mut found = [0; N];
        let mut id = 0;
        while let Some(kind) = self.field(&mut id)? {
            match paths.iter().position(|path| path[0] == id).map(|at| (at, &paths[at][1..])) {
                Some((at, [])) => found[at] = self.signed()?,
                Some((at, rest)) => [found[at]] = self.numbers([rest])?,
                None => self.skip(kind, 0)?,
            }
        }
        Ok(found)
    }

    fn skip(&mut self, kind: u8, depth: usize) -> Result<()> {
        ensure!(depth < limits::DEPTH, "its metadata is nested too deeply");
        match kind {
            // A field's boolean is in its head.
            1 | 2 => {}
            3 => drop(self.byte()?),
            4..=6 => drop(self.unsigned()?),
            7 => self.0.seek_relative(8)?,
            8 => self.unsigned().and_then(|length| Ok(self.0.seek_relative(length.try_into()?)?))?,
            LIST | 10 => {
                let (count, kind) = self.list()?;
                // An item's boolean is a byte. A double is read, since seeking never meets the end of the file.
                let (count, kind) = if kind == 7 { (count.saturating_mul(8), 3) } else { (count, kind.max(3)) };
                (0..count).try_for_each(|_| self.skip(kind, depth + 1))?;
            }
            STRUCT => {
                let mut id = 0;
                while let Some(kind) = self.field(&mut id)? {
                    self.skip(kind, depth + 1)?;
                }
            }
            _ => bail!("its metadata has a field of an unknown kind"),
        }
        Ok(())
    }
}

/// Seven bits a byte, the lowest first.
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
