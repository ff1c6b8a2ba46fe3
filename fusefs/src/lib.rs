//! Shared drives, served over FUSE: one adapter in front of any [`Store`].

mod adapter;
mod directory;
mod drive;
mod error;
mod escort;
mod kernel;
mod location;
mod mount;
mod nodes;
mod options;
mod random;
pub mod seaweed;
pub mod store;
mod sys;
pub mod view;
mod vigil;

pub use drive::Drive;
pub use error::Error;
pub use kernel::Kernel;
pub use location::Location;
pub use mount::table::{is_dead_mount, remove_dead_mounts};
pub use mount::{Mounted, mount};
pub use options::{IdMap, MountOptions};
pub use random::random;
pub use store::Store;
