//! A `--state` folder: `upper/` and `work/` of the overlay, `sandkeep.json` and `workload.json`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use archive::layers::Image;
use serde::{Deserialize, Serialize};

use crate::sandbox::record::Workload;
use crate::{claim, state_file};

const VERSION: u32 = 1;
const WORKLOAD: &str = "workload.json";

#[derive(Serialize, Deserialize)]
struct Label {
    version: u32,
    image: Option<String>,
    /// False until the folder is first filled, by a restore or with nothing.
    complete: bool,
}

pub struct State {
    pub path: PathBuf,
    image: Option<String>,
    _lock: File,
}

impl State {
    pub fn open(
        path: &Path,
        image: &Image,
        will_restore: bool,
        ignore_image: bool,
    ) -> anyhow::Result<Self> {
        let name = path.display();
        fs::create_dir_all(path).with_context(|| format!("cannot create {name}"))?;
        let lock = claim::folder(path)?
            .with_context(|| format!("another sandbox is running from {name}"))?;
        let state = Self {
            path: path.canonicalize()?,
            image: image.id.clone(),
            _lock: lock,
        };
        match state_file::load::<Label>(&state.label())? {
            None => ensure!(
                state.path.read_dir()?.flatten().all(|entry| {
                    entry.file_name() == "lost+found"
                        || entry.path() == state_file::draft_of(&state.label())
                }),
                "{name} is neither empty nor a sandbox's state: name a new directory"
            ),
            Some(Label {
                version: VERSION,
                complete: false,
                ..
            }) => {
                ensure!(
                    will_restore,
                    "a restore into {name} did not finish: run it again with --from, or remove the directory"
                );
                for layer in ["upper", "work"]
                    .map(|layer| path.join(layer))
                    .into_iter()
                    .filter(|layer| layer.exists())
                {
                    fs::remove_dir_all(&layer)
                        .with_context(|| format!("cannot clear {}", layer.display()))?;
                }
            }
            Some(Label {
                version: VERSION,
                image: made_on,
                ..
            }) => {
                ensure!(
                    !will_restore,
                    "{name} already holds a sandbox: leave out --from to go on with it, or name a new directory"
                );
                let name_of =
                    |id: &Option<String>| id.clone().unwrap_or_else(|| "a directory".into());
                ensure!(
                    made_on == image.id || ignore_image,
                    "wrong image: {name} was made on {}, and this is {}; give that --image, or pass --ignore-image",
                    name_of(&made_on),
                    name_of(&image.id)
                );
                return Ok(state);
            }
            Some(Label { version, .. }) => bail!(
                "{name} has format {version}, which is newer than this sandkeep reads: upgrade sandkeep"
            ),
        }
        // The upper layer holds the sandbox's secrets and its setuid programs.
        fs::set_permissions(path, Permissions::from_mode(0o700))?;
        state.write_label(!will_restore)?;
        Ok(state)
    }

    fn label(&self) -> PathBuf {
        self.path.join("sandkeep.json")
    }

    fn write_label(&self, complete: bool) -> anyhow::Result<()> {
        state_file::store(
            &self.label(),
            &Label {
                version: VERSION,
                image: self.image.clone(),
                complete,
            },
        )
    }

    /// The drives and processes that the sandbox had when it last ended.
    pub fn workload(&self) -> anyhow::Result<Option<Workload>> {
        state_file::load(&self.path.join(WORKLOAD))
    }

    pub fn keep(&self, workload: &Workload) -> anyhow::Result<()> {
        state_file::store(&self.path.join(WORKLOAD), workload)
    }

    /// After a restore. Its files reach the disk before the label that vouches for them.
    pub fn complete(&self, workload: &Workload) -> anyhow::Result<()> {
        self.keep(workload)?;
        rustix::fs::syncfs(File::open(&self.path)?)?;
        self.write_label(true)
    }
}
