//! Multipart uploads. All their state is on disk, so they outlive the daemon: a directory for each,
//! with `upload.json` and a file per part that starts with the part's ETag.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::Stream;
use jiff::Timestamp;
use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::incoming::Incoming;
use super::{At, Chunk, Disposition, Error, Files, Meta, Mode, Reach, Result};

const RECORD: &str = "upload.json";
/// How the name of a part starts until it is whole.
const ARRIVING: &str = ".tmp";
const MAX_PARTS: u32 = 10_000;
/// Where a part's content starts. A whole block, so that a filesystem can share the rest.
const HEADER: u64 = 4096;

#[derive(Serialize, Deserialize)]
pub struct Upload {
    pub id: String,
    pub path: PathBuf,
    pub mode: u32,
    pub initiated_at: Timestamp,
    #[serde(skip)]
    pub parts: Vec<Part>,
}

pub struct Part {
    pub number: u32,
    pub etag: String,
    pub size: u64,
    pub uploaded_at: Timestamp,
}

impl Files {
    pub async fn initiate_upload(self: &Arc<Self>, path: PathBuf, mode: u32) -> Result<Upload> {
        self.admitted(move |files| {
            files.discard_expired();
            let upload = Upload {
                id: uuid::Builder::from_random_bytes(fusefs::random())
                    .as_uuid()
                    .to_string(),
                path,
                mode,
                initiated_at: Timestamp::now(),
                parts: Vec::new(),
            };
            let record =
                serde_json::to_vec(&upload).map_err(|it| Error::Invalid(it.to_string()))?;
            let dir = files.upload_dir.join(&upload.id);
            std::fs::create_dir_all(&files.upload_dir).at(&files.upload_dir)?;
            DirBuilder::new().mode(0o700).create(&dir).at(&dir)?;
            let written = std::fs::write(dir.join(RECORD), record);
            written
                .inspect_err(|_| drop(std::fs::remove_dir_all(&dir)))
                .at(&dir)?;
            Ok(upload)
        })
        .await
    }

    pub async fn upload_part(
        self: &Arc<Self>,
        id: String,
        number: u32,
        body: impl Stream<Item = Result<Chunk>>,
    ) -> Result<Part> {
        let store = move |files: &Self, incoming: Incoming| {
            check_number(number)?;
            let (dir, _) = files.load(&id)?;
            let mut file = tempfile::NamedTempFile::with_prefix_in(ARRIVING, &dir).at(&dir)?;
            file.seek(SeekFrom::Start(HEADER)).at(&dir)?;
            let mut digest = Md5::new();
            incoming.for_each(&dir, |bytes| {
                digest.update(bytes);
                file.write_all(bytes)
            })?;
            let mut header = hex::encode(digest.finalize()).into_bytes();
            header.resize(HEADER as usize, 0);
            file.as_file().write_all_at(&header, 0).at(&dir)?;
            let file = file.persist(dir.join(number.to_string()));
            let mut file = match file {
                Err(failed) if failed.error.kind() == io::ErrorKind::NotFound => {
                    return Err(Error::UnknownUpload(id));
                }
                file => file.at(&dir)?,
            };
            describe_part(&mut file, number).at(&dir)
        };
        self.receive(body, store).await
    }

    /// Joins the listed parts, in the order of their numbers, and returns the file's path.
    pub async fn complete_upload(
        self: &Arc<Self>,
        id: String,
        listed: Vec<(u32, String)>,
    ) -> Result<PathBuf> {
        self.admitted(move |files| {
            let (dir, upload) = files.load(&id)?;
            let etags: BTreeMap<_, _> = listed
                .iter()
                .map(|(number, etag)| (*number, etag))
                .collect();
            if etags.is_empty() || etags.len() < listed.len() {
                return Err(Error::Invalid(
                    "parts must list at least one part, and each once".into(),
                ));
            }
            let open = |(number, etag): (&u32, &&String)| match open_part(&dir, *number) {
                Ok((file, part)) if part.etag.eq_ignore_ascii_case(etag.trim_matches('"')) => {
                    Ok(file)
                }
                Ok(_) => Err(Error::Invalid(format!(
                    "the ETag of part {number} does not match"
                ))),
                Err(_) => Err(Error::Invalid(format!("part {number} was not uploaded"))),
            };
            etags.iter().try_for_each(|part| open(part).map(drop))?;
            // The parts are the daemon's, and the file is the workload user's.
            let mut draft = files
                .scope(Reach::Anywhere)?
                .draft(&upload.path, Disposition::Replace)?;
            for part in &etags {
                io::copy(&mut open(part)?, &mut draft.file).at(&upload.path)?;
            }
            (files.scope(Reach::Anywhere))
                .and_then(|_scope| draft.commit(Mode::IfNew(upload.mode)))?;
            std::fs::remove_dir_all(dir).ok();
            Ok(upload.path)
        })
        .await
    }

    pub async fn abort_upload(self: &Arc<Self>, id: String) -> Result<()> {
        self.admitted(move |files| {
            let (dir, _) = files.load(&id)?;
            std::fs::remove_dir_all(&dir).at(&dir)
        })
        .await
    }

    pub async fn find_upload(self: &Arc<Self>, id: String) -> Result<Upload> {
        self.blocking(move |files| files.load_with_parts(&id)).await
    }

    /// Oldest first.
    pub async fn list_uploads(self: &Arc<Self>) -> Result<Vec<Upload>> {
        self.blocking(|files| {
            let loaded = files.upload_ids().map(|id| files.load_with_parts(&id));
            let mut uploads: Vec<_> = loaded.flatten().collect();
            uploads.sort_by_key(|upload| upload.initiated_at);
            Ok(uploads)
        })
        .await
    }

    pub(super) async fn expire_uploads(self: Arc<Self>) {
        let period =
            (self.upload_expiry / 4).clamp(Duration::from_millis(100), Duration::from_secs(600));
        loop {
            tokio::time::sleep(period).await;
            let sweep = self.admitted(|files| {
                files.discard_expired();
                Ok(())
            });
            sweep.await.ok();
        }
    }

    fn discard_expired(&self) {
        let is_expired = |path: PathBuf| {
            let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
            age().is_some_and(|age| age > self.upload_expiry)
        };
        for id in self.upload_ids() {
            // A part that is still arriving counts too.
            let dir = self.upload_dir.join(id);
            if is_expired(dir.clone()) && names(&dir).all(|name| is_expired(dir.join(name))) {
                std::fs::remove_dir_all(dir).ok();
            }
        }
    }

    /// Removes what an earlier daemon was in the middle of writing, or of removing.
    pub(super) fn discard_unfinished(&self) {
        for id in self.upload_ids() {
            let dir = self.upload_dir.join(&id);
            for name in names(&dir).filter(|name| name.starts_with(ARRIVING)) {
                std::fs::remove_file(dir.join(name)).ok();
            }
            if dir.join(RECORD).metadata().map_or(0, |it| it.len()) == 0 {
                std::fs::remove_dir_all(dir).ok();
            }
        }
    }

    fn upload_ids(&self) -> impl Iterator<Item = String> {
        names(&self.upload_dir).filter(|id| Uuid::try_parse(id).is_ok())
    }

    fn load(&self, id: &str) -> Result<(PathBuf, Upload)> {
        let load = || {
            let dir = self.upload_dir.join(Uuid::try_parse(id).ok()?.to_string());
            let upload = serde_json::from_slice(&std::fs::read(dir.join(RECORD)).ok()?).ok()?;
            Some((dir, upload))
        };
        load().ok_or_else(|| Error::UnknownUpload(id.into()))
    }

    fn load_with_parts(&self, id: &str) -> Result<Upload> {
        let (dir, mut upload) = self.load(id)?;
        let parts = names(&dir).filter_map(|name| open_part(&dir, name.parse().ok()?).ok());
        upload.parts = parts.map(|(_, part)| part).collect();
        upload.parts.sort_by_key(|part| part.number);
        Ok(upload)
    }
}

fn check_number(number: u32) -> Result<()> {
    match number {
        1..=MAX_PARTS => Ok(()),
        _ => Err(Error::Invalid(format!(
            "partNumber must be between 1 and {MAX_PARTS}"
        ))),
    }
}

fn names(dir: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = dir.read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

fn open_part(dir: &Path, number: u32) -> io::Result<(File, Part)> {
    let mut file = File::open(dir.join(number.to_string()))?;
    describe_part(&mut file, number).map(|part| (file, part))
}

/// Leaves the file at the start of the content.
fn describe_part(file: &mut File, number: u32) -> io::Result<Part> {
    let (meta, mut header) = (Meta::of(&*file)?, [0; HEADER as usize]);
    file.rewind()?;
    file.read_exact(&mut header)?;
    Ok(Part {
        number,
        etag: String::from_utf8_lossy(&header[..32]).into(),
        size: meta.size - HEADER,
        uploaded_at: meta.modified,
    })
}
