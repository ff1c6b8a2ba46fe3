//! Judges one name: the live entry against the image's.
//!
//! A plain entry of the upper layer is read there, which is faster. One that carries any of the
//! overlay's own xattrs is read through the overlay, so the kernel interprets it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{FileType, Statx};

use super::links::Link;
use super::names::{Directory, Look, Name, Visit};
use crate::layers::same_inode;
use crate::tree::{Change, Entry, Stamp, Xattrs};
use crate::{Layers, dir, xattrs};

/// It is kept small, since one for each change stands beside the tree that is made of them.
pub(super) struct Found<'k> {
    pub entry: Entry,
    pub sequel: Option<Box<Sequel<'k>>>,
}

/// What is left to do about an entry.
pub(super) enum Sequel<'k> {
    Link(Link),
    Descend(Visit<'k>),
    /// The walk has descended, and this is the number of the listing.
    Listing(u32),
}

/// An entry of the live tree, and the layer that it was read from.
struct Live<'a> {
    dir: BorrowedFd<'a>,
    status: Statx,
    /// Known early only for an entry that is read from the upper layer.
    upper_xattrs: Option<Xattrs>,
    look_inside: Look,
}

/// Moves the working directory of its thread, so it must not be held across a call into rayon.
pub(super) struct Comparer<'a> {
    directory: &'a Directory<'a>,
    working_directory: RawFd,
    pub sockets: u64,
}

/// The entry for the root itself.
pub(super) fn root(layers: &Layers) -> io::Result<Entry> {
    let directory = Directory::open(layers, b"", Visit::of_root(Look::Distrust, None))?;
    let mut comparer = Comparer::new(&directory);
    let (live, image) = (directory.merged()?.as_fd(), layers.image.as_fd());
    let mut entry = dir::describe(
        live,
        b".",
        &dir::stat(live, b"")?,
        comparer.xattrs(live, b".")?,
        false,
    )?;
    if !entry.same_metadata(&comparer.describe_pristine(image, b".", &dir::stat(image, b"")?)?) {
        entry.change = Change::Modified;
    }
    Ok(entry)
}

impl<'a> Comparer<'a> {
    pub fn new(directory: &'a Directory<'a>) -> Self {
        Self {
            directory,
            working_directory: -1,
            sockets: 0,
        }
    }

    /// None for a name that needs no entry. The caller moves the name into it.
    pub fn compare<'k>(&mut self, listed: &Name<'k>) -> io::Result<Option<Found<'k>>> {
        let name = &*listed.name;
        let pristine = self.pristine(listed)?;
        let live = listed
            .is_live()
            .then(|| self.live(listed))
            .transpose()?
            .flatten();
        let is_socket = live
            .as_ref()
            .is_some_and(|live| dir::kind(&live.status) == FileType::Socket);
        self.sockets += u64::from(is_socket);
        let Some(live) = live.filter(|_| !is_socket) else {
            // A socket of the image's own is no change, for an archive could not tell it from a new one.
            let gone =
                pristine.filter(|(_, status)| !is_socket || dir::kind(status) != FileType::Socket);
            return Ok(gone.map(|_| Found {
                entry: Entry {
                    change: Change::Deleted,
                    ..Entry::default()
                },
                sequel: None,
            }));
        };

        let is_dir = dir::kind(&live.status) == FileType::Directory;
        let untouched =
            pristine.is_some_and(|(_, status)| self.is_untouched(listed, &live.status, &status));
        let link = (!is_dir)
            .then(|| Link::of(&live.status, pristine.as_ref().map(|(_, s)| s), untouched))
            .flatten();
        if untouched
            && if is_dir {
                self.directory.look == Look::Copies
            } else {
                link.is_none()
            }
        {
            return Ok(None);
        }

        let in_upper = live.upper_xattrs.is_some();
        let xattrs = live.upper_xattrs.map_or_else(
            || self.live_xattrs(live.dir, listed, dir::stamp(&live.status, false)),
            Ok,
        )?;
        let may_be_copied_up =
            !in_upper && !untouched && (pristine.is_some() || self.directory.upper.is_some());
        let mut entry = dir::describe(live.dir, name, &live.status, xattrs, may_be_copied_up)?;
        entry.stamp.in_upper = in_upper;
        entry.change = match pristine {
            None => Change::Added,
            Some(_) if untouched => Change::Unchanged,
            Some(pristine) if self.is_equal(name, live.dir, &entry, pristine)? => Change::Unchanged,
            Some(_) => Change::Modified,
        };
        let over_dir =
            pristine.is_some_and(|(_, status)| dir::kind(&status) == FileType::Directory);
        let descend = is_dir.then(|| Visit {
            look: live.look_inside,
            in_image: over_dir,
            known: listed.known,
            is_as_known: !over_dir && listed.known.is_some_and(|it| it.has_all_names(entry.stamp)),
        });
        let sequel = descend.map(Sequel::Descend).or(link.map(Sequel::Link));
        let is_needed = sequel.is_some() || entry.change != Change::Unchanged;
        let sequel = sequel.map(Box::new);
        Ok(is_needed.then_some(Found { entry, sequel }))
    }

    fn pristine(&self, listed: &Name) -> io::Result<Option<(BorrowedFd<'a>, Statx)>> {
        let unlisted = self.directory.look != Look::Upper && listed.image_inode.is_none();
        let Some(image) = self.directory.image.as_ref().filter(|_| !unlisted) else {
            return Ok(None);
        };
        let status = dir::if_present(dir::stat(image, &listed.name))?;
        let hidden = |status: &Statx| {
            self.directory.layers.private_xattrs.is_some() && dir::is_whiteout(status)
        };
        Ok(status
            .filter(|status| !hidden(status))
            .map(|status| (image.as_fd(), status)))
    }

    fn live(&mut self, listed: &Name) -> io::Result<Option<Live<'a>>> {
        let (directory, name) = (self.directory, &*listed.name);
        let mut look_inside = directory.look;
        if let Some(upper) = &directory.upper {
            let status = dir::stat(upper, name)?;
            if dir::is_whiteout(&status) {
                return Ok(None);
            }
            let xattrs = self.live_xattrs(upper.as_fd(), listed, dir::stamp(&status, true))?;
            let prefix = directory.layers.private_xattrs.unwrap_or_default();
            let marks = || {
                xattrs
                    .iter()
                    .filter_map(|(key, value)| Some((key.strip_prefix(prefix)?, &value[..])))
            };
            if marks().any(|(mark, _)| mark == b"redirect") {
                // It shows the contents of some other directory of the image.
                look_inside = Look::Distrust;
            } else if marks().any(|mark| mark == (b"opaque", b"y")) {
                look_inside = Look::Opaque;
            }
            // The overlay numbers inodes its own way, so all hard links must be seen through it.
            let is_linked = status.stx_nlink > 1 && dir::kind(&status) != FileType::Directory;
            if marks().next().is_none() && !is_linked {
                return Ok(Some(Live {
                    dir: upper.as_fd(),
                    status,
                    upper_xattrs: Some(xattrs),
                    look_inside,
                }));
            }
        }
        let merged = directory.merged()?.as_fd();
        let status = dir::if_present(dir::stat(merged, name))?;
        Ok(status.map(|status| Live {
            dir: merged,
            status,
            upper_xattrs: None,
            look_inside,
        }))
    }

    /// Whether the overlay shows the image's own inode. A copy-up gives a new ctime, and one link to
    /// a directory. The number matters too: an image can give all its files one time, and a renamed
    /// directory shows other files under the old names.
    fn is_untouched(&self, listed: &Name, live: &Statx, pristine: &Statx) -> bool {
        matches!(self.directory.look, Look::Copies | Look::Everywhere)
            && listed
                .live_inode
                .zip(listed.image_inode)
                .is_some_and(|(seen, real)| same_inode(seen, real))
            && dir::stamp(live, false).ctime_nanos == dir::stamp(pristine, false).ctime_nanos
            && (live.stx_mode, live.stx_nlink, live.stx_size)
                == (pristine.stx_mode, pristine.stx_nlink, pristine.stx_size)
    }

    fn is_equal(
        &mut self,
        name: &[u8],
        live: BorrowedFd,
        entry: &Entry,
        (image, status): (BorrowedFd, Statx),
    ) -> io::Result<bool> {
        if (entry.mode, entry.mtime.seconds) != (status.stx_mode.into(), status.stx_mtime.tv_sec) {
            return Ok(false);
        }
        let pristine = self.describe_pristine(image, name, &status)?;
        if !entry.same_metadata(&pristine) || entry.size == 0 {
            return Ok(entry.same_metadata(&pristine));
        }
        let files = [dir::open_file(live, name)?, dir::open_file(image, name)?];
        const STEP: u64 = 128 * 1024;
        let mut buffers = [(); 2].map(|()| vec![0; entry.size.min(STEP) as usize]);
        // What is a hole in both is equal, however large.
        let other_holes = entry.rare().extents != pristine.rare().extents;
        for extent in entry
            .extents()
            .chain(pristine.extents().filter(|_| other_holes))
        {
            for start in extent.clone().step_by(STEP as usize) {
                let len = (extent.end - start).min(STEP) as usize;
                for (file, buffer) in files.iter().zip(&mut buffers) {
                    match file.read_exact_at(&mut buffer[..len], start) {
                        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                            return Ok(false);
                        }
                        other => other?,
                    }
                }
                if buffers[0][..len] != buffers[1][..len] {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn describe_pristine(
        &mut self,
        image: BorrowedFd,
        name: &[u8],
        status: &Statx,
    ) -> io::Result<Entry> {
        let mut xattrs = self.xattrs(image, name)?;
        if let Some(prefix) = self.directory.layers.private_xattrs {
            xattrs.retain(|(key, _)| !key.starts_with(prefix));
        }
        dir::describe(image, name, status, xattrs, false)
    }

    fn live_xattrs(&mut self, dir: BorrowedFd, listed: &Name, stamp: Stamp) -> io::Result<Xattrs> {
        if listed.known.is_some_and(|it| it.lacks_xattrs(stamp)) {
            Ok(Vec::new())
        } else {
            self.xattrs(dir, &listed.name)
        }
    }

    fn xattrs(&mut self, dir: BorrowedFd, name: &[u8]) -> io::Result<Xattrs> {
        if self.working_directory != dir.as_raw_fd() {
            rustix::process::fchdir(dir)?;
            self.working_directory = dir.as_raw_fd();
        }
        xattrs::here(name)
    }
}
