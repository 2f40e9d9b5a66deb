//! Gives the binary a hash of its sources, so that it hands over only to a CUDA build of the same ones.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{fs, io};

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    for source in ["Cargo.lock", "crates", "plugins"] {
        println!("cargo::rerun-if-changed={source}");
        hash(Path::new(source), &mut hasher)?;
    }
    println!("cargo::rustc-env=RLHF_SOURCES={:016x}", hasher.finish());
    Ok(())
}

fn hash(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if path.is_dir() {
        let mut entries: Vec<PathBuf> = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
        entries.sort();
        entries.iter().try_for_each(|entry| hash(entry, hasher))
    } else {
        let is_source = path.extension().is_some_and(|kind| ["rs", "cuh", "py", "lock"].iter().any(|it| kind == *it));
        if is_source && path.exists() { fs::read(path).map(|bytes| bytes.hash(hasher)) } else { Ok(()) }
    }
}
