//! Which names of a directory may have changed. This is all that differs between the situations.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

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

pub(super) struct Name {
    pub name: Box<[u8]>,
    /// The inode numbers that the two listings give, where they were read and have this name.
    pub live_inode: Option<u64>,
    pub image_inode: Option<u64>,
}

/// One directory, in each tree that has it.
pub(super) struct Directory<'a> {
    pub layers: &'a Layers,
    path: &'a [u8],
    pub look: Look,
    pub upper: Option<OwnedFd>,
    pub image: Option<OwnedFd>,
    merged: OnceLock<OwnedFd>,
}

impl<'a> Directory<'a> {
    pub fn open(
        layers: &'a Layers,
        path: &'a [u8],
        look: Look,
        in_image: bool,
    ) -> io::Result<Self> {
        let by_upper = matches!(look, Look::Upper | Look::Opaque);
        Ok(Self {
            upper: by_upper
                .then(|| dir::open_dir(layers.top(true), path))
                .transpose()?,
            image: in_image
                .then(|| dir::open_dir(&layers.image, path))
                .transpose()?,
            merged: OnceLock::new(),
            layers,
            path,
            look,
        })
    }

    /// The directory as the workload sees it. A tree of new files never needs it.
    pub fn merged(&self) -> io::Result<&OwnedFd> {
        if let Some(merged) = self.merged.get() {
            return Ok(merged);
        }
        let merged = dir::open_dir(&self.layers.root, self.path)?;
        Ok(self.merged.get_or_init(|| merged))
    }

    /// Sorted.
    pub fn names(&self) -> io::Result<Vec<Name>> {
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
            name: gone.name,
            live_inode: None,
            image_inode: Some(gone.inode),
        };
        for Listed { name, inode } in live {
            names.extend(
                std::iter::from_fn(|| image.next_if(|other| other.name < name)).map(only_in_image),
            );
            let image_inode = image
                .next_if(|other| other.name == name)
                .map(|other| other.inode);
            names.push(Name {
                name,
                live_inode: Some(inode),
                image_inode,
            });
        }
        names.extend(image.map(only_in_image));
        Ok(names)
    }
}
