//! Atomic writes. A file or folder is written under a hidden name, synced, and then renamed, so that a kill or a full
//! disk never leaves half of it in place.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rlhf_dist::ProcessGroup;

/// The suffixes of the hidden names, for what is being written and what is being removed.
const PARTIAL: &str = ".rlhf-partial";
const REMOVED: &str = ".rlhf-removed";

pub fn write_file(path: &Path, text: &str) -> Result<()> {
    write_hidden(path, ProcessGroup::default(), |partial| {
        let mut file = File::create(partial)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        rename_into_place(partial, path)
    })
}

/// Writes a folder, which replaces any that is there. Every rank calls `fill`, and then the first calls `complete`.
pub(crate) fn write_folder(
    path: &Path,
    world: ProcessGroup,
    fill: impl FnOnce(&Path) -> Result<()>,
    complete: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    write_hidden(path, world, |partial| {
        world.broadcast_from_leader(|| {
            delete(partial)?;
            Ok(fs::create_dir_all(partial)?)
        })?;
        fill(partial)?;
        world.barrier()?;
        world.broadcast_from_leader(|| {
            complete(partial)?;
            for file in files_below(partial)? {
                File::open(&file)?.sync_all()?;
                sync_parent(&file);
            }
            remove(path)?;
            rename_into_place(partial, path)
        })
    })
}

fn write_hidden(path: &Path, world: ProcessGroup, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let partial = hidden_name(path, PARTIAL);
    let outcome = write(&partial);
    if outcome.is_err() && world.is_leader() {
        // On a full disk, what was written would keep the next attempt from having room.
        let _ = delete(&partial);
    }
    outcome.with_context(|| {
        format!("cannot write {}; check that the disk has room, and run the command again", path.display())
    })
}

fn rename_into_place(partial: &Path, path: &Path) -> Result<()> {
    fs::rename(partial, path)?;
    sync_parent(path);
    Ok(())
}

/// An error is ignored, since not every file system can sync a folder.
fn sync_parent(path: &Path) {
    if let Some(Ok(parent)) = path.parent().map(File::open) {
        let _ = parent.sync_all();
    }
}

/// Renames a folder before deleting it, so that half of it is never taken for the whole.
pub(crate) fn remove(path: &Path) -> Result<()> {
    let removed = hidden_name(path, REMOVED);
    delete(&removed)?;
    if path.exists() {
        fs::rename(path, &removed)?;
    }
    delete(&removed)
}

/// Deletes whatever a killed process was writing or removing in a folder.
pub(crate) fn remove_leftovers(folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder).into_iter().flatten() {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with('.') && (name.ends_with(PARTIAL) || name.ends_with(REMOVED)) {
            delete(&entry.path())?;
        }
    }
    Ok(())
}

fn hidden_name(path: &Path, suffix: &str) -> PathBuf {
    path.with_file_name(format!(".{}{suffix}", path.file_name().unwrap_or_default().display()))
}

/// Deletes a file or a folder, if it exists.
fn delete(path: &Path) -> Result<()> {
    let outcome = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    match outcome {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).context(format!("cannot remove {}", path.display()))
        }
        _ => Ok(()),
    }
}

/// Returns the files in and below a folder, sorted.
pub(crate) fn files_below(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(files_below(&path)?);
        } else {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
