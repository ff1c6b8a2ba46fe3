//! Any bytes as an archive: tar and PAX headers, sparse maps, the manifest, gzip, frames and footer.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use archive::Location;
use archive::tree::Entry;
use rustix::fs::{MemfdFlags, memfd_create};

/// The location lasts as long as the file.
pub(crate) fn stored(bytes: &[u8]) -> (File, Location) {
    let mut file = File::from(memfd_create("archive", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    let location = Location::File(archive::link_to(&file));
    (file, location)
}

/// Without this, hardly a changed header would get past its checksum.
pub(crate) fn mend_headers(bytes: &mut [u8]) {
    let records = bytes.as_chunks_mut::<512>().0.iter_mut();
    for header in records.filter(|record| record[257..].starts_with(b"ustar")) {
        header[148..156].fill(b' ');
        let sum: u32 = header.iter().map(|&byte| u32::from(byte)).sum();
        header[148..156].copy_from_slice(format!("{sum:07o}\0").as_bytes());
    }
}

pub(crate) fn assert_confined(path: &[u8]) {
    let is_plain = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
    assert!(path.split(|&byte| byte == b'/').all(is_plain), "{path:?}");
}

pub fn check(input: &[u8]) {
    let mut bytes = input.to_vec();
    mend_headers(&mut bytes);
    let (_file, location) = stored(&bytes);
    let mut list = |path: &[u8], first_name: Option<&[u8]>, entry: &Entry| {
        // A restore checks the manifest's deletions by itself, and cannot link to the root.
        if entry.exists() {
            assert_confined(path);
            (first_name.into_iter().filter(|it| !it.is_empty())).for_each(assert_confined);
            assert!(entry.extents().all(|extent| extent.end <= entry.size));
        }
    };
    drop(archive::inspect(
        &location,
        true,
        Some(&mut list),
        &Arc::default(),
    ));
}
