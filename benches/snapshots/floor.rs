//! The system calls that no export or restore can avoid, and the checksum of each block, on
//! all cores and with no format around them. Prints a line when its scan is over, and then the
//! milliseconds taken. Those of a restore leave out the scan, since an archive has an index.
//!
//! ```text
//! floor scan TREE                lists TREE, and asks for the status of each name
//! floor export TREE FILE         lists and reads TREE, and writes as many bytes as its tar has
//! floor export TREE FILE.zst     the same, but compresses each block
//! floor restore TREE FILE ROOT   reads that many bytes of FILE, and makes TREE's files in ROOT
//! ```

use std::ffi::OsString;
use std::fs::{self, File};
use std::hint::black_box;
use std::io::{Read, Result, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Instant, SystemTime};

use rustix::fs::{AtFlags, Mode, OFlags, open, openat, statat};
use zstd::bulk::Compressor;

const BLOCK: usize = 1 << 20;
/// A tar header, after a PAX header and its record of the nanoseconds.
const HEADERS: usize = 1536;
const PAGE: usize = 4096;
const SHARE: usize = 64;

/// Some files of one directory, with their sizes.
struct Batch {
    directory: PathBuf,
    files: Vec<(OsString, usize)>,
}

impl Batch {
    fn of(directory: &Path, files: &[(OsString, usize)]) -> Self {
        Self {
            directory: directory.into(),
            files: files.into(),
        }
    }
}

/// It starts on a page, since some CPUs copy slowly between nearly equal offsets. It is filled,
/// or all of its pages would be the kernel's one page of zeros.
fn buffer(len: usize) -> &'static mut [u8] {
    let room = vec![1; len + PAGE].leak();
    let start = room.as_ptr().align_offset(PAGE);
    &mut room[start..][..len]
}

/// Calls `work` once on each core.
fn on_all_cores(work: impl Fn() -> Result<()> + Sync) -> Result<()> {
    std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism()?.get();
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(&work)).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("no panic"))
    })
}

/// Hands out `items` to whichever core asks. Neighbours in time lie far apart in the tree.
fn dealer<'a, T>(items: &'a [T]) -> impl Fn() -> Option<&'a T> {
    let next = AtomicUsize::new(0);
    move || {
        let turn = next.fetch_add(1, Relaxed);
        let at = turn / 2 + turn % 2 * items.len().div_ceil(2);
        (turn < items.len()).then(|| &items[at])
    }
}

/// The directories, a list for each depth, and the regular files, as yet without their sizes.
fn list(tree: &Path) -> Result<(Vec<Vec<PathBuf>>, Vec<Batch>)> {
    let (mut levels, batches) = (vec![vec![PathBuf::new()]], Mutex::new(Vec::new()));
    while let Some(level) = levels.last().filter(|level| !level.is_empty()) {
        let (deeper, deal) = (Mutex::new(Vec::new()), dealer(level));
        on_all_cores(|| {
            while let Some(directory) = deal() {
                let mut files = Vec::new();
                for entry in tree.join(directory).read_dir()? {
                    let entry = entry?;
                    let kind = entry.file_type()?;
                    if kind.is_dir() {
                        let path = directory.join(entry.file_name());
                        deeper.lock().expect("no panic").push(path);
                    } else if kind.is_file() {
                        files.push((entry.file_name(), 0));
                    }
                }
                let shares = files.chunks(SHARE).map(|files| Batch::of(directory, files));
                batches.lock().expect("no panic").extend(shares);
            }
            Ok(())
        })?;
        drop(deal);
        levels.push(deeper.into_inner().expect("no panic"));
    }
    Ok((levels, batches.into_inner().expect("no panic")))
}

/// Adds the sizes, and gives each large file a batch of its own.
fn measure(tree: &Path, batches: &[Batch]) -> Result<Vec<Batch>> {
    let (measured, deal) = (Mutex::new(Vec::new()), dealer(batches));
    on_all_cores(|| {
        while let Some(batch) = deal() {
            let directory = open(tree.join(&batch.directory), OFlags::PATH, Mode::empty())?;
            let mut files = batch.files.clone();
            for (name, size) in &mut files {
                *size = statat(&directory, &*name, AtFlags::SYMLINK_NOFOLLOW)?.st_size as usize;
            }
            let shares = files.chunk_by(|a, b| a.1.max(b.1) < BLOCK);
            let shares = shares.map(|files| Batch::of(&batch.directory, files));
            measured.lock().expect("no panic").extend(shares);
        }
        Ok(())
    })?;
    Ok(measured.into_inner().expect("no panic"))
}

fn export(tree: &Path, name: &Path) -> Result<()> {
    let (archive, compresses) = (
        File::create(name)?,
        name.extension() == Some("zst".as_ref()),
    );
    let (batches, end) = (measure(tree, &list(tree)?.1)?, AtomicU64::new(0));
    println!("scanned");
    let deal = dealer(&batches);
    on_all_cores(|| {
        let (mut compressor, mut frame) = (Compressor::new(3)?, Vec::with_capacity(4 * BLOCK));
        let mut write = |plain: &[u8]| {
            black_box(blake3::hash(plain));
            if compresses {
                compressor.compress_to_buffer(plain, &mut frame)?;
            }
            let bytes = if compresses { &frame } else { plain };
            archive.write_all_at(bytes, end.fetch_add(bytes.len() as u64, Relaxed))
        };
        let (block, mut filled) = (buffer(3 * BLOCK), 0);
        while let Some(batch) = deal() {
            let directory = File::open(tree.join(&batch.directory))?;
            for &(ref name, size) in &batch.files {
                let flags = OFlags::RDONLY | OFlags::NOATIME;
                let mut file = File::from(openat(&directory, name, flags, Mode::empty())?);
                rustix::fs::flistxattr_query(&file)?;
                // Stale bytes would take time to compress.
                block[filled..][..HEADERS].fill(0);
                filled += HEADERS;
                for start in (0..size.max(1)).step_by(BLOCK) {
                    let len = BLOCK.min(size - start);
                    file.read_exact(&mut block[filled..][..len])?;
                    block[filled..][len..len.next_multiple_of(512)].fill(0);
                    filled += len.next_multiple_of(512);
                    if filled >= BLOCK {
                        write(&block[..std::mem::take(&mut filled)])?;
                    }
                }
                // A file that changed while it was read has to fail the export.
                file.metadata()?;
            }
        }
        write(&block[..filled])
    })
}

fn restore(levels: &[Vec<PathBuf>], batches: &[Batch], archive: &File, root: &Path) -> Result<()> {
    for level in &levels[1..] {
        let deal = dealer(level);
        on_all_cores(|| {
            std::iter::from_fn(&deal).try_for_each(|path| fs::create_dir(root.join(path)))
        })?;
    }
    let (deal, end) = (dealer(batches), AtomicU64::new(0));
    on_all_cores(|| {
        let (block, mut unused) = (buffer(BLOCK), 0);
        while let Some(batch) = deal() {
            let directory = File::open(root.join(&batch.directory))?;
            for &(ref name, size) in &batch.files {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
                let mut file = File::from(openat(&directory, name, flags, Mode::RUSR)?);
                for start in (0..size).step_by(BLOCK) {
                    let len = BLOCK.min(size - start);
                    let stored = len + if start == 0 { HEADERS } else { 0 };
                    while unused < stored {
                        archive.read_at(block, end.fetch_add(BLOCK as u64, Relaxed))?;
                        black_box(blake3::hash(block));
                        unused += BLOCK;
                    }
                    unused -= stored;
                    file.write_all(&block[..len])?;
                }
                file.set_modified(SystemTime::UNIX_EPOCH)?;
            }
        }
        Ok(())
    })
}

fn main() -> Result<()> {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(2).map(Into::into).collect();
    let mut start = Instant::now();
    match &arguments[..] {
        [tree] => drop(measure(tree, &list(tree)?.1)?),
        [tree, file] => export(tree, file)?,
        [tree, file, root] => {
            let (levels, batches) = list(tree)?;
            let batches = measure(tree, &batches)?;
            println!("scanned");
            start = Instant::now();
            restore(&levels, &batches, &File::open(file)?, root)?;
        }
        _ => panic!("expected: scan TREE, export TREE FILE, or restore TREE FILE ROOT"),
    }
    println!("{}", start.elapsed().as_secs_f64() * 1e3);
    Ok(())
}
