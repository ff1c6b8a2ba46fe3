//! Finds what a root is made of: its image and, where it can be reached, its upper layer.
//!
//! Every handle is a private copy of one mount, without the mounts on top of it. So nothing can
//! enter another filesystem, and what a mount covers is still saved.

mod image;
mod mountinfo;
mod mounts;
mod overlay;
mod proof;

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

pub use image::Image;
pub use mounts::{isolate, mount_points, new_mount};
use overlay::Overlay;
use proof::Likeness;
pub(crate) use proof::same_inode;

pub use crate::sys::in_private_mounts;
use crate::{Error, Result, xattrs};

/// How the diff learns which names to look at.
pub(crate) enum Guide {
    /// The upper layer lists them.
    Upper(OwnedFd),
    /// The root is an overlay on the image, so whatever still shows the image's inode is untouched.
    Copies,
    /// As above, but any directory may hold a change: with `index=on`, a write to one name of a
    /// hard-linked file shows under all of them, and copies up only that one.
    Everywhere,
    /// Nothing ties the root to the image.
    Nothing,
}

pub struct Layers {
    pub(crate) root: OwnedFd,
    pub image: Image,
    pub(crate) guide: Guide,
    /// The namespace of overlayfs's own xattrs; none if the root is no overlay.
    pub(crate) private_xattrs: Option<&'static [u8]>,
}

impl Layers {
    /// Works out the layers of `root`. `image` overrides the search for the image.
    pub fn find(root: &Path, image: Option<&Path>) -> Result<Self> {
        let handle = isolate(root)?;
        let root_name = || root.display().to_string();
        let Some(overlay) = Overlay::at(root)? else {
            let image = Image::open(image.ok_or_else(|| Error::NotOverlay(root_name()))?)?;
            return Ok(Self {
                root: handle,
                image,
                guide: Guide::Nothing,
                private_xattrs: None,
            });
        };
        let upper = overlay.proven_upper(&handle);
        let likeness = |image: &Image| proof::likeness(&handle, upper.as_ref(), image.as_fd());
        let listed = overlay
            .lower()
            .filter(|lower| likeness(lower) == Likeness::Same);
        let (image, likeness) = match (image, listed) {
            (None, Some(lower)) => (lower, Likeness::Same),
            (None, None) => {
                let found = image::search(|image| likeness(image) == Likeness::Same);
                (
                    found.map_err(|reason| Error::ImageNotFound {
                        root: root_name(),
                        reason,
                    })?,
                    Likeness::Same,
                )
            }
            (Some(path), listed) => {
                let given = Image::open(path)?;
                let ids = listed.and_then(|lower| lower.id).zip(given.id.as_ref());
                match likeness(&given) {
                    alike if alike != Likeness::Unrelated && ids.is_none_or(|(a, b)| a == *b) => {
                        (given, alike)
                    }
                    _ => {
                        return Err(Error::NotTheImage {
                            root: root_name(),
                            image: given.name,
                        });
                    }
                }
            }
        };
        let guide = match upper {
            _ if likeness != Likeness::Same => Guide::Nothing,
            upper if overlay.may_have_indexed(upper.is_some()) => Guide::Everywhere,
            Some(upper) => Guide::Upper(upper),
            None => Guide::Copies,
        };
        Ok(Self {
            root: handle,
            image,
            guide,
            private_xattrs: Some(overlay.private_xattrs()),
        })
    }

    /// The layers of an overlay that the caller mounted, with `index=off` and trusted xattrs.
    /// `upper` is given only if no other layer lies between it and the image.
    pub fn known(root: OwnedFd, upper: Option<OwnedFd>, image: Image) -> Self {
        Self {
            root,
            image,
            guide: upper.map_or(Guide::Copies, Guide::Upper),
            private_xattrs: Some(xattrs::TRUSTED_OVERLAY),
        }
    }

    pub(crate) fn upper(&self) -> Option<&OwnedFd> {
        match &self.guide {
            Guide::Upper(upper) => Some(upper),
            _ => None,
        }
    }

    /// The upper layer, or the overlay.
    pub(crate) fn top(&self, in_upper: bool) -> &OwnedFd {
        self.upper().filter(|_| in_upper).unwrap_or(&self.root)
    }
}

/// Whether `root` is where an overlay is mounted.
pub fn is_overlay(root: &Path) -> Result<bool> {
    Ok(Overlay::at(root)?.is_some())
}
