//! The filer's calls, each a single attempt.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::call::Failure;
use super::entry::Stamp;
use super::grpc::{CALL_LIMIT, Channel};
use super::proto::{self, Chunk, Entry, Event, Mutation};
use super::retry::{Attempt, Fault, Patience};
use crate::store::Errno;

/// The filer moves a directory entry by entry. A dead peer is noticed sooner, by TCP.
const RENAME_LIMIT: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub directory: String,
    pub name: String,
}

impl Place {
    pub fn new(directory: &str, name: &str) -> Self {
        Self {
            directory: directory.into(),
            name: name.into(),
        }
    }

    pub fn of(path: &str) -> Self {
        let (directory, name) = path.rsplit_once('/').unwrap_or(("", path));
        Self::new(if directory.is_empty() { "/" } else { directory }, name)
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.directory.trim_end_matches('/'), self.name)
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Transport(cause) => Self::Transient(cause),
            Failure::Status(message) | Failure::Unimplemented(message) => refusal(&message),
        }
    }
}

/// What the filer's message means. Messages quote paths, and end in their cause.
fn refusal(message: &str) -> Fault {
    const MEANINGS: [(&str, Errno); 8] = [
        ("no entry is found in filer store", Errno::NOENT),
        ("non-empty folder", Errno::NOTEMPTY),
        ("name too long", Errno::NAMETOOLONG),
        ("read only", Errno::ROFS),
        ("read-only", Errno::ROFS),
        ("operation not permitted", Errno::PERM),
        ("no space left", Errno::NOSPC),
        ("permission denied", Errno::ACCESS),
    ];
    if message.ends_with("leveldb: closed") {
        return Fault::transient("the filer is shutting down");
    }
    match MEANINGS.iter().find(|(words, _)| message.contains(words)) {
        Some(&(_, error)) => error.into(),
        None => Fault::logged(Errno::IO, format_args!("the filer refused: {message}")),
    }
}

fn checked(error: &str) -> Attempt<()> {
    if error.is_empty() {
        Ok(())
    } else {
        Err(refusal(error))
    }
}

pub struct Filer {
    pub channel: Channel,
    pub patience: Patience,
    /// Marks this mount's changes, so that their events are not sent back to it.
    pub signature: i32,
    /// Until the filer proves older than 4.18.
    has_mutation_stream: AtomicBool,
}

impl Filer {
    pub fn new(channel: Channel) -> Self {
        Self {
            channel,
            patience: Patience::default(),
            signature: fastrand::i32(1..),
            has_mutation_stream: true.into(),
        }
    }

    /// On the stream, which costs the filer a quarter less than a call of its own.
    fn mutate(&self, mutation: Mutation) -> Attempt<proto::Outcome> {
        let request = proto::MutateRequest {
            mutation: Some(mutation),
        };
        if self.has_mutation_stream.load(Relaxed) {
            match self.channel.converse("StreamMutateEntry", &request) {
                Err(Failure::Unimplemented(_)) => self.has_mutation_stream.store(false, Relaxed),
                answer => {
                    let answer: proto::Mutated = answer?;
                    let outcome = answer.created.or(answer.deleted);
                    return outcome.ok_or_else(|| refusal(&answer.error));
                }
            }
        }
        Ok(match request.mutation.expect("set above") {
            Mutation::Create(request) => self.channel.call("CreateEntry", &request)?,
            Mutation::Delete(request) => self.channel.call("DeleteEntry", &request)?,
        })
    }

    pub fn configuration(&self) -> Result<proto::Configuration, Failure> {
        self.channel.call("GetFilerConfiguration", &())
    }

    /// In nanoseconds since 1970.
    pub fn clock(&self) -> Attempt<i64> {
        Ok(self.channel.call::<proto::Pong>("Ping", &())?.time_ns)
    }

    pub fn statistics(&self, collection: &str) -> Attempt<proto::Statistics> {
        Ok(self.channel.call(
            "Statistics",
            &proto::StatisticsRequest {
                collection: collection.into(),
            },
        )?)
    }

    pub fn find(&self, place: &Place) -> Attempt<Option<Entry>> {
        let request = proto::LookupRequest {
            directory: place.directory.clone(),
            name: place.name.clone(),
        };
        match self
            .channel
            .call::<proto::Found>("LookupDirectoryEntry", &request)
            .map_err(Fault::from)
        {
            Err(Fault::Refused(Errno::NOENT)) => Ok(None),
            found => Ok(found?.entry),
        }
    }

    /// In the order of their names.
    pub fn list(&self, directory: &str, after: &str, limit: usize) -> Attempt<Vec<Entry>> {
        let request = proto::ListRequest {
            directory: directory.into(),
            after: after.into(),
            limit: limit as u32,
        };
        let mut entries = Vec::new();
        self.channel.stream(
            "ListEntries",
            &request,
            CALL_LIMIT,
            |found: proto::Found| {
                entries.extend(found.entry);
                true
            },
        )?;
        Ok(entries)
    }

    /// Exclusive, though not atomically so. Takes the directory's existence on trust: the filer's
    /// own check would bring back one that was removed.
    pub fn create(&self, directory: &str, entry: &Entry) -> Attempt<()> {
        self.create_in(directory, entry, false)
    }

    pub fn create_in(&self, directory: &str, entry: &Entry, make_parents: bool) -> Attempt<()> {
        let request = proto::CreateRequest {
            directory: directory.into(),
            entry: entry.clone(),
            o_excl: true,
            signatures: vec![self.signature],
            skip_check_parent_directory: !make_parents,
        };
        let outcome = self.mutate(Mutation::Create(request.into()))?;
        match outcome.error_code {
            1 => Err(Errno::NAMETOOLONG.into()),
            2 => Err(Errno::NOTDIR.into()),
            3..=5 => Err(Errno::EXIST.into()),
            _ => checked(&outcome.error),
        }
    }

    /// Returns the entry as stored: the filer drops covered chunks and folds long lists.
    ///
    /// It must still have the `stamp` that it was read with. A request that was given up on may
    /// arrive after all, and would undo whatever has been committed since.
    pub fn update(&self, directory: &str, entry: Entry, stamp: Stamp) -> Attempt<Entry> {
        let request = proto::UpdateRequest {
            expected_extended: [stamp].into(),
            directory: directory.into(),
            entry,
            signatures: vec![self.signature],
        };
        let updated: proto::Updated = self.channel.call("UpdateEntry", &request)?;
        Ok(updated
            .event
            .and_then(|event| event.change.new_entry)
            .unwrap_or(request.entry))
    }

    /// Says whether there was such an entry.
    pub fn delete(&self, place: &Place, with_data: bool) -> Attempt<bool> {
        let Place { directory, name } = place.clone();
        let request = proto::DeleteRequest {
            directory,
            name,
            is_delete_data: with_data,
            signatures: vec![self.signature],
        };
        let outcome = self.mutate(Mutation::Delete(request))?;
        checked(&outcome.error).map(|()| outcome.event.is_some())
    }

    pub fn rename(&self, from: &Place, to: &Place, is_directory: bool) -> Attempt<()> {
        let request = proto::RenameRequest {
            old_directory: from.directory.clone(),
            old_name: from.name.clone(),
            new_directory: to.directory.clone(),
            new_name: to.name.clone(),
            signatures: vec![self.signature],
        };
        let limit = if is_directory {
            RENAME_LIMIT
        } else {
            CALL_LIMIT
        };
        Ok(self
            .channel
            .stream("AtomicRenameEntry", &request, limit, |()| true)?)
    }

    /// Frees blobs that no entry refers to. The filer does that only for an entry that it deletes.
    pub fn discard(&self, chunks: Vec<Chunk>) {
        if chunks.is_empty() {
            return;
        }
        let place = Place::new("/.sandkeep-discard", &format!("{:x}", fastrand::u128(..)));
        let entry = Entry {
            name: place.name.clone(),
            chunks,
            ..Entry::default()
        };
        if let Err(fault) = self
            .create(&place.directory, &entry)
            .and_then(|()| self.delete(&place, true))
        {
            tracing::warn!(
                "{} unused chunks are left for volume.fsck: {fault:?}",
                entry.chunks.len()
            );
        }
    }

    pub fn assign(&self, path: &str, count: i32) -> Attempt<proto::Assigned> {
        let assigned: proto::Assigned = self.channel.call(
            "AssignVolume",
            &proto::AssignRequest {
                count,
                path: path.into(),
            },
        )?;
        match assigned.error.as_str() {
            "" => Ok(assigned),
            error if error.contains("read only") => Err(Errno::ROFS.into()),
            // The master may be starting, or still making the bucket's volumes.
            error => Err(Fault::transient(error)),
        }
    }

    pub fn volume_servers(&self, volume: u32) -> Attempt<Vec<String>> {
        let request = proto::VolumeRequest {
            volume_ids: vec![volume.to_string()],
        };
        let found: proto::Volumes = self
            .channel
            .call("LookupVolume", &request)
            .map_err(Fault::transient)?;
        Ok(found
            .servers
            .into_values()
            .flat_map(|servers| servers.servers)
            .map(|server| server.url)
            .collect())
    }

    /// Takes a lease, or renews it if there is a token. Returns the new token unless refused.
    pub fn lease(&self, name: &str, token: &str, term: Duration) -> Attempt<Option<String>> {
        let owner = format!("sandkeep-{}", self.signature);
        let request = proto::LeaseRequest {
            name: format!("sandkeep:{name}"),
            seconds: term.as_secs() as i64,
            token: token.into(),
            owner,
        };
        let leased: proto::Leased = self.channel.call("DistributedLock", &request)?;
        Ok((leased.error.is_empty() && !leased.token.is_empty()).then_some(leased.token))
    }

    /// If this fails, the lease runs out by itself.
    pub fn end_lease(&self, name: &str, token: String) {
        let request = proto::UnleaseRequest {
            name: format!("sandkeep:{name}"),
            token,
        };
        let _ = self.channel.call::<()>("DistributedUnlock", &request);
    }

    pub fn value(&self, key: &str) -> Attempt<Vec<u8>> {
        let found: proto::Value = self.channel.call(
            "KvGet",
            &proto::KeyValue {
                key: key.into(),
                value: Vec::new(),
            },
        )?;
        checked(&found.error).map(|()| found.value)
    }

    /// An empty value removes the key.
    pub fn set_value(&self, key: &str, value: Vec<u8>) -> Attempt<()> {
        checked(
            &self
                .channel
                .call::<proto::Outcome>(
                    "KvPut",
                    &proto::KeyValue {
                        key: key.into(),
                        value,
                    },
                )?
                .error,
        )
    }

    /// Reports others' changes under `directory` until the connection breaks or `take` has enough.
    pub fn subscribe(
        &self,
        directory: &str,
        since_ns: i64,
        epoch: i32,
        take: impl FnMut(Event) -> bool,
    ) -> Attempt<()> {
        let request = proto::SubscribeRequest {
            client_name: "sandkeep".into(),
            path_prefix: format!("{directory}/"),
            since_ns,
            signature: self.signature,
            client_id: self.signature,
            client_epoch: epoch,
        };
        Ok(self
            .channel
            .stream("SubscribeMetadata", &request, Duration::MAX, take)?)
    }
}
