//! Mounts the overlay. The layers need names for that, so they get them in a mount namespace that
//! lasts no longer than this takes; what remains is handles, and a crash leaves nothing to clean up.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use archive::layers::{Image, in_private_mounts, isolate, new_mount};
use archive::restore::{Restored, Target};
use archive::{Excludes, Layers, Location, Progress, Restore};
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, move_mount};

use super::run_dir::{self, NETWORK_FILES};
use super::state::State;
use super::{Assembled, lazy, link_for_others};
use crate::gate::status::RestoreProgress;
use crate::sandbox::record::Workload;

pub struct Recipe {
    pub image: PathBuf,
    pub state: Option<PathBuf>,
    /// Oldest first.
    pub from: Vec<OsString>,
    pub lazy: bool,
    pub ignore_image: bool,
}

enum Contents {
    Nothing,
    Eager(Restore),
    /// The mount of a layer to go between the image and the upper one.
    Lazy(OwnedFd),
}

pub fn attach(mount: impl AsFd, target: impl AsRef<Path>) -> anyhow::Result<()> {
    let target = target.as_ref();
    let attached = move_mount(
        mount,
        "",
        CWD,
        target,
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    );
    attached.with_context(|| format!("cannot mount on {}", target.display()))
}

impl Recipe {
    pub fn assemble(self, progress: Arc<Progress>) -> anyhow::Result<Assembled> {
        let image = Image::open(&self.image)?;
        let mut report = RestoreProgress::default();
        let expected_image = image.id.clone().filter(|_| !self.ignore_image);
        let mut contents = Contents::Nothing;
        if !self.from.is_empty() && !self.lazy {
            let restore = Restore::open(&Location::parse_all(&self.from)?, progress.clone())?;
            restore.manifest().check_image(expected_image.as_deref())?;
            contents = Contents::Eager(restore);
        }
        let state = self
            .state
            .map(|path| State::open(&path, &image, !self.from.is_empty(), self.ignore_image))
            .transpose()?;
        let mut excludes = crate::sandbox::left_out::usual()?;
        // The state may lie in the image itself, as it does when that is the host's root.
        if let Some(within) = state.as_ref().and_then(|state| {
            state
                .path
                .strip_prefix(self.image.canonicalize().ok()?)
                .ok()
        }) {
            excludes.add(within.as_os_str().as_bytes())?;
        }
        let storage = match &state {
            Some(state) => isolate(&state.path)?,
            None => {
                // The kernel's own default is half of the host's, whatever a container may use.
                let size = (crate::memory::total()? / 2).to_string();
                new_mount(
                    "tmpfs",
                    &[("nr_inodes", "0".as_ref()), ("size", size.as_ref())],
                )?
            }
        };
        let (run, host) = run_dir::make(&image).context("cannot make the sandbox's /run")?;
        let upper = link_for_others(&storage)?.join("upper");
        fs::create_dir_all(&upper).context("cannot create the upper layer")?;
        let mut server = None;
        if self.lazy {
            let (started, layer) = lazy::Server::start(&lazy::Request {
                archives: self.from,
                image: expected_image,
                upper,
                run: link_for_others(&run)?,
            })?;
            (server, contents) = (Some(started), Contents::Lazy(layer));
        }

        let site = Site {
            image: &image,
            excludes: &excludes,
        };
        let (mounts, restored) = in_private_mounts(|| site.build(storage, contents))??;
        if let Some(restored) = restored {
            let workload = Workload::of(&restored.manifest, restored.processes.as_deref())?;
            host.hand_over(&workload)?;
            state.iter().try_for_each(|it| it.complete(&workload))?;
            report.count(&progress);
            report.finish(None);
            host.report(&report);
        } else if let Some(state) = &state
            && let Some(workload) = state.workload()?
        {
            host.hand_over(&workload)?;
        }
        let Mounts {
            overlay,
            root,
            upper,
        } = mounts;
        let layers = Layers::known(
            overlay,
            upper.as_ref().map(OwnedFd::try_clone).transpose()?,
            image,
        );
        Ok(Assembled {
            layers: Arc::new(layers),
            excludes,
            root,
            upper,
            run,
            host,
            state,
            _lazy: server,
        })
    }
}

struct Site<'a> {
    image: &'a Image,
    excludes: &'a Excludes,
}

struct Mounts {
    overlay: OwnedFd,
    root: OwnedFd,
    /// None where it does not hold all of the changes.
    upper: Option<OwnedFd>,
}

impl Site<'_> {
    fn build(
        &self,
        storage: OwnedFd,
        contents: Contents,
    ) -> anyhow::Result<(Mounts, Option<Restored>)> {
        attach(new_mount("tmpfs", &[])?, super::SCRATCH)?;
        std::env::set_current_dir(super::SCRATCH)?;
        // The bottom layer supplies the mount points that the image lacks, so that making them is no change.
        for directory in [
            "image",
            "storage",
            "view",
            "root",
            "points/proc",
            "points/sys",
            "points/dev",
            "points/run",
        ] {
            fs::create_dir_all(directory)?;
        }
        attach(self.image, "image")?;
        attach(storage, "storage")?;
        if Path::new("image/etc")
            .symlink_metadata()
            .is_ok_and(|etc| etc.is_dir())
        {
            fs::create_dir("points/etc")?;
            NETWORK_FILES
                .iter()
                .try_for_each(|name| File::create(Path::new("points/etc").join(name)).map(drop))?;
        }
        let upper = || isolate("storage/upper".as_ref());
        let upper_layer = Target::upper_layer(upper()?, self.excludes.clone());
        let is_lazy = matches!(contents, Contents::Lazy(_));
        // In this order, a folder whose first run was killed here still counts as new.
        if !Path::new("storage/work").exists() {
            if !is_lazy && fs::read_dir("storage/upper")?.next().is_none() {
                upper_layer.copy_root_of(self.image)?;
            }
            fs::create_dir("storage/work").context("cannot create the overlay's work directory")?;
        }

        let (mut restored, mut stream) = (None, None);
        match contents {
            Contents::Nothing => {}
            Contents::Eager(restore) if restore.is_indexed() => {
                restored = Some(restore.apply(&upper_layer)?)
            }
            Contents::Eager(restore) => stream = Some(restore),
            Contents::Lazy(layer) => attach(layer, "view")?,
        }
        let options = [
            ("source", "sandkeep"),
            (
                "lowerdir",
                if is_lazy {
                    "view:image:points"
                } else {
                    "image:points"
                },
            ),
            ("upperdir", "storage/upper"),
            ("workdir", "storage/work"),
            // So that a directory of the image can be renamed, as on any other filesystem.
            ("redirect_dir", "on"),
            ("metacopy", if is_lazy { "on" } else { "off" }),
            ("index", "off"),
            ("xino", "on"),
        ];
        let overlay = new_mount(
            "overlay",
            &options.map(|(key, value)| (key, value.as_ref())),
        );
        attach(
            overlay.context(
                "cannot mount the overlay (a --state folder must lie on ext4, XFS, Btrfs or tmpfs)",
            )?,
            "root",
        )?;
        let overlay = || isolate("root".as_ref());
        if let Some(stream) = stream {
            restored = Some(stream.apply(&Target::mounted(overlay()?, self.excludes.clone()))?);
        }
        Ok((
            Mounts {
                overlay: overlay()?,
                root: overlay()?,
                upper: (!is_lazy).then(upper).transpose()?,
            },
            restored,
        ))
    }
}
