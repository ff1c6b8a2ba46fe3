//! Which names of a directory may have changed. This is all that differs between the situations.

use std::borrow::Cow;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use super::earlier::Known;
use crate::Layers;
use crate::dir::{self, Listed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Look {
    /// At the names in the upper layer.
    Upper,
    /// At those, and at the image's names, all of which the upper layer hides.
    Opaque,
    /// At every name, skipping what still shows the image's inode, directories included.
    Copies,
    /// At every name, skipping the files that still show the image's inode.
    Everywhere,
    /// At every name and, where metadata is equal, every byte.
    Distrust,
}

/// How to go through one directory.
#[derive(Clone, Copy)]
pub(super) struct Visit<'a> {
    pub look: Look,
    /// Whether the image has a directory there too.
    pub in_image: bool,
    pub known: Option<Known<'a>>,
    /// It has the names that are `known`, and so need not be listed.
    pub is_as_known: bool,
}

impl<'a> Visit<'a> {
    pub fn of_root(look: Look, known: Option<Known<'a>>) -> Self {
        Self {
            look,
            in_image: true,
            known,
            is_as_known: false,
        }
    }
}

pub(super) struct Name<'a> {
    pub name: Cow<'a, [u8]>,
    /// The inode numbers that the two listings give, where they were read and have this name.
    pub live_inode: Option<u64>,
    pub image_inode: Option<u64>,
    pub known: Option<Known<'a>>,
}

impl Name<'_> {
    /// Whether it was listed or recalled, and is not just the image's.
    pub fn is_live(&self) -> bool {
        self.live_inode.is_some() || self.known.is_some()
    }
}

/// One directory, in each tree that has it.
pub(super) struct Directory<'a> {
    pub layers: &'a Layers,
    path: &'a [u8],
    pub look: Look,
    open: fn(&OwnedFd, &[u8]) -> io::Result<OwnedFd>,
    pub upper: Option<OwnedFd>,
    pub image: Option<OwnedFd>,
    merged: OnceLock<OwnedFd>,
}

impl<'a> Directory<'a> {
    pub fn open(layers: &'a Layers, path: &'a [u8], visit: Visit) -> io::Result<Self> {
        let Visit { look, in_image, .. } = visit;
        let open: fn(&OwnedFd, &[u8]) -> _ = match visit.is_as_known {
            true => |top, path| dir::locate_dir(top, path),
            false => |top, path| dir::open_dir(top, path),
        };
        let by_upper = matches!(look, Look::Upper | Look::Opaque);
        Ok(Self {
            upper: by_upper.then(|| open(layers.top(true), path)).transpose()?,
            image: in_image
                .then(|| dir::open_dir(&layers.image, path))
                .transpose()?,
            merged: OnceLock::new(),
            layers,
            path,
            look,
            open,
        })
    }

    /// The directory as the workload sees it. A tree of new files never needs it.
    pub fn merged(&self) -> io::Result<&OwnedFd> {
        if let Some(merged) = self.merged.get() {
            return Ok(merged);
        }
        let merged = (self.open)(&self.layers.root, self.path)?;
        Ok(self.merged.get_or_init(|| merged))
    }

    /// Sorted.
    pub fn names<'k>(&self, visit: Visit<'k>) -> io::Result<Vec<Name<'k>>> {
        let mut known = visit.known.into_iter().flat_map(Known::children).peekable();
        if visit.is_as_known {
            let recall = |known: Known<'k>| Name {
                name: known.name().into(),
                live_inode: None,
                image_inode: None,
                known: Some(known),
            };
            return Ok(known.map(recall).collect());
        }
        let live = dir::list(
            self.upper.as_ref().map_or_else(|| self.merged(), Ok)?,
            false,
        )?;
        let image = self.image.as_ref().filter(|_| self.look != Look::Upper);
        let image = image
            .map(|image| dir::list(image, false))
            .transpose()?
            .unwrap_or_default();
        let mut names = Vec::with_capacity(live.len());
        let mut image = image.into_iter().peekable();
        let only_in_image = |gone: Listed| Name {
            name: gone.name.into(),
            live_inode: None,
            image_inode: Some(gone.inode),
            known: None,
        };
        for Listed { name, inode } in live {
            names.extend(
                std::iter::from_fn(|| image.next_if(|other| other.name < name)).map(only_in_image),
            );
            let image_inode = image
                .next_if(|other| other.name == name)
                .map(|other| other.inode);
            while known.next_if(|other| *other.name() < *name).is_some() {}
            names.push(Name {
                known: known.next_if(|other| *other.name() == *name),
                name: name.into(),
                live_inode: Some(inode),
                image_inode,
            });
        }
        names.extend(image.map(only_in_image));
        Ok(names)
    }
}
