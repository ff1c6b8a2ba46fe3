//! Finds what a sandbox changed on top of its image, archives it, and restores it.
//!
//! [`Layers`] → [`diff`] → [`Tree`] → [`Plan`] → [`Destination`], and back through [`Restore`].
//! Every call blocks, and spreads its work over threads of its own.

mod buffer;
mod cache;
mod chain;
mod descriptor;
pub mod diff;
mod dir;
mod error;
mod excludes;
pub mod export;
pub mod format;
mod inspect;
pub mod layers;
mod path;
mod progress;
pub mod restore;
mod source;
mod sys;
pub mod transfer;
pub mod tree;
mod workers;
pub mod writers;
mod xattrs;

pub use cache::Cache;
pub use chain::Chain;
pub use descriptor::link_to;
pub use dir::extents;
pub use error::{Error, Result};
pub use excludes::Excludes;
pub use export::Plan;
pub use format::manifest::Manifest;
pub use inspect::{Inspection, inspect};
pub use layers::Layers;
pub use path::printable;
pub use progress::Progress;
pub use restore::Restore;
pub use source::Archive;
pub use sys::release_free_memory;
pub use transfer::{Destination, Location};
pub use tree::Tree;
pub use xattrs::RESTORE_MARK;
