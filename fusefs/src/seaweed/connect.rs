//! Reaches the filer, and finds or makes the drive's bucket and subpath.

use std::io;

use super::Seaweed;
use super::address::{Address, bucket_name};
use super::client::Client;
use super::filer::{Filer, Place};
use super::grpc::Channel;
use super::http::Http;
use super::proto::Entry;
use super::retry::{Attempt, Fault};
use super::security::Security;
use super::volumes::Volumes;
use crate::error::{Doing, Error};
use crate::store::{Errno, FileType, New};

/// Without this on its bucket, the filer removes each directory that has become empty.
const KEEP_EMPTY_DIRECTORIES: &str = "Seaweed-X-Amz-Allow-Empty-Folders";

impl Seaweed {
    pub fn open(address: &Address, drive: &crate::Drive, read_only: bool) -> Result<Self, Error> {
        let mut security = address
            .security
            .as_deref()
            .map(Security::load)
            .transpose()?
            .unwrap_or_default();
        let filer = std::sync::Arc::new(Filer::new(Channel::new(address, security.grpc.take())));
        // A wrong address is reported at once, without the patience that an outage gets.
        let configuration = filer
            .configuration()
            .map_err(io::Error::other)
            .doing(|| "reach SeaweedFS".into())?;

        let opening = || format!("open {} in drive {}", drive.subpath(), drive.name);
        let bucket = bucket_name(
            &drive.name,
            &std::env::var("BL_WORKSPACE_ID").unwrap_or_default(),
        );
        let mut place = Place::new(&configuration.dir_buckets, &bucket);
        let mut root = filer
            .patience
            .persist(|| open_bucket(&filer, &place, read_only))
            .doing(opening)?;
        for name in &drive.subpath {
            place = Place::new(&place.path(), name);
            root = filer
                .patience
                .persist(|| open_directory(&filer, &place, !read_only, false))
                .doing(opening)?;
        }
        let since_ns = filer.patience.persist(|| filer.clock()).doing(opening)?;
        let http = Http::new(address, security);
        let volumes = Volumes::new(filer.clone(), http, configuration.cipher, &place.path());
        Ok(Self {
            client: Client::new(filer, volumes, bucket, place.path(), &root).into(),
            since_ns,
        })
    }
}

fn open_bucket(filer: &Filer, place: &Place, read_only: bool) -> Attempt<Entry> {
    let mut bucket = open_directory(filer, place, true, true)?;
    if !read_only
        && bucket
            .extended
            .insert(KEEP_EMPTY_DIRECTORIES.into(), b"true".into())
            .as_deref()
            != Some(b"true")
    {
        let stamp = bucket.stamp();
        return filer.update(&place.directory, bucket, stamp);
    }
    Ok(bucket)
}

fn open_directory(filer: &Filer, place: &Place, create: bool, is_bucket: bool) -> Attempt<Entry> {
    match filer.find(place)? {
        Some(entry) if entry.is_directory => Ok(entry),
        Some(_) => Err(Errno::NOTDIR.into()),
        None if create => {
            let new = New {
                kind: FileType::Directory,
                permissions: 0o755,
                uid: 0,
                gid: 0,
                device: 0,
                target: "".as_ref(),
            };
            // With no inode number, mounts that race to make it agree on one.
            let mut entry = Entry::new(&place.name, &new)?;
            entry.attributes.inode = 0;
            entry
                .extended
                .extend(is_bucket.then(|| (KEEP_EMPTY_DIRECTORIES.into(), b"true".into())));
            match filer.create_in(&place.directory, &entry, is_bucket) {
                Err(Fault::Refused(Errno::EXIST)) => {
                    Err(Fault::transient("another mount is making the drive"))
                }
                made => made.map(|()| entry),
            }
        }
        None => Err(Errno::NOENT.into()),
    }
}
