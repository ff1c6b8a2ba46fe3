//! Storing and fetching blobs, with retries, at whichever server has their volume.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use md5::{Digest, Md5};
use parking_lot::Mutex;

use super::filer::Filer;
use super::http::Http;
use super::proto::{Chunk, Fid};
use super::retry::{Attempt, Fault, Patience};
use super::slots::{Slot, Slots};
use super::{blob, security};
use crate::store::{Errno, Result};

pub struct Volumes {
    filer: Arc<Filer>,
    http: Http,
    slots: Slots,
    patience: Patience,
    encrypt: bool,
    servers: Mutex<HashMap<u32, Vec<String>>>,
    unsynced: Mutex<HashMap<u32, Slot>>,
    syncing: Mutex<()>,
}

impl Volumes {
    pub fn new(filer: Arc<Filer>, http: Http, encrypt: bool, root: &str) -> Self {
        Self {
            slots: Slots::new(filer.clone(), root),
            filer,
            http,
            patience: Patience::default(),
            encrypt,
            servers: Mutex::default(),
            unsynced: Mutex::default(),
            syncing: Mutex::default(),
        }
    }

    pub fn upload(&self, offset: u64, data: &Bytes, durable: bool) -> Result<Chunk> {
        let (cipher_key, encrypted) = self.encrypt.then(|| security::encrypt(data)).unzip();
        let blob = encrypted.map_or_else(|| data.clone(), Bytes::from);
        // Only a chunk that may be the whole file needs the real digest, as its S3 ETag.
        let md5 = (offset == 0).then(|| LazyCell::new(|| STANDARD.encode(Md5::digest(data))));
        let hash = || _ = md5.as_deref();
        let slot = self.patience.persist(|| {
            let slot = self.slots.reserve(data.len())?;
            let sent = (self.http).put(&slot, &blob, durable || !slot.has_spare, &hash);
            sent.inspect_err(|_| self.slots.abandon()).map(|()| slot)
        })?;
        let fid = Fid {
            key: slot.base.key + slot.step,
            ..slot.base
        };
        if !durable && slot.has_spare {
            self.unsynced
                .lock()
                .insert(fid.volume, Slot { step: 0, ..slot });
        }
        let mut chunk = Chunk {
            fid: Some(fid),
            offset: offset as i64,
            size: data.len() as u64,
            cipher_key: cipher_key.unwrap_or_default(),
            ..Chunk::default()
        };
        match md5 {
            Some(md5) => chunk.e_tag = md5.clone(),
            None => chunk.tag_opaquely(),
        }
        Ok(chunk)
    }

    /// Only their volumes, so that a lost server fails no file that has nothing on it.
    pub fn sync_those_of(&self, chunks: &[Chunk]) -> Result<()> {
        let volumes: HashSet<_> = chunks.iter().map(|chunk| chunk.id().volume).collect();
        self.sync(|volume| volumes.contains(&volume))
    }

    /// Brings the blobs uploaded so far to stable storage. A volume is one file, and the only
    /// way to have it synced is a durable upload, so each gets a tiny blob that is then discarded.
    pub fn sync(&self, is_wanted: impl Fn(u32) -> bool) -> Result<()> {
        let _one_at_a_time = self.syncing.lock();
        let unsynced = Vec::from_iter(self.unsynced.lock().extract_if(|&it, _| is_wanted(it)));
        let mut unsynced = unsynced.into_iter();
        let mut spares = Vec::new();
        while let Some((volume, mut slot)) = unsynced.next() {
            if let Err(error) = self.patience.persist(|| self.sync_volume(&mut slot)) {
                // Or the next `fsync` would succeed without them.
                self.unsynced
                    .lock()
                    .extend(unsynced.chain([(volume, slot)]));
                return Err(error);
            }
            spares.push(Chunk {
                fid: Some(slot.base),
                offset: spares.len() as i64,
                size: 1,
                ..Chunk::default()
            });
        }
        self.filer.discard(spares);
        Ok(())
    }

    fn sync_volume(&self, spare: &mut Slot) -> Attempt<()> {
        // Different each time, since the server skips writing an identical blob.
        let blob = Bytes::from_owner(fastrand::u64(..).to_le_bytes());
        match self.http.put(spare, &blob, true, &|| {}) {
            // A volume that has been sealed or moved away will never take it.
            Err(Fault::Transient(cause))
                if cause.contains("read only") || cause.contains("not found") =>
            {
                Ok(())
            }
            Err(fault) => self.follow_volume(spare).and(Err(fault)),
            Ok(()) => Ok(()),
        }
    }

    /// Its server may have come back at another address.
    fn follow_volume(&self, slot: &mut Slot) -> Attempt<()> {
        self.servers.lock().remove(&slot.base.volume);
        let servers = self.servers(slot.base.volume)?;
        if let [first, ..] = &servers[..]
            && servers.iter().all(|it| **it != *slot.server)
        {
            slot.server = first.as_str().into();
        }
        Ok(())
    }

    /// A range of the chunk's data, or `ESTALE` if the blob has been deleted. `even_deleted` finds
    /// it until its volume is vacuumed.
    pub fn fetch(&self, chunk: &Chunk, range: Range<u64>, even_deleted: bool) -> Result<Vec<u8>> {
        let fid = chunk.id();
        if chunk.sse_type != 0 {
            tracing::warn!("chunk {fid} is encrypted with a key that only the S3 gateway has");
            return Err(Errno::NOKEY);
        }
        // Only a whole blob can be checked, or decrypted.
        let is_part =
            chunk.cipher_key.is_empty() && !chunk.is_chunk_manifest && range != (0..chunk.size);
        let blob = self.patience.persist(|| {
            let mut outcome = Err(Fault::transient(format!(
                "no server has volume {}",
                fid.volume
            )));
            for server in self.servers(fid.volume)? {
                outcome = self
                    .http
                    .get(&server, fid, is_part.then_some(&range), even_deleted);
                if outcome.is_ok() {
                    break;
                }
                self.servers.lock().remove(&fid.volume);
            }
            outcome
        })?;
        let data = if is_part {
            Some(blob)
        } else {
            blob::decode(chunk, blob, range)
        };
        data.ok_or(Errno::IO)
            .inspect_err(|_| tracing::warn!("chunk {fid} is damaged"))
    }

    fn servers(&self, volume: u32) -> Attempt<Vec<String>> {
        if self.http.is_proxied() {
            return Ok(vec![String::new()]);
        }
        if let Some(known) = self
            .servers
            .lock()
            .get(&volume)
            .filter(|known| !known.is_empty())
        {
            return Ok(known.clone());
        }
        let mut found = self.filer.volume_servers(volume)?;
        fastrand::shuffle(&mut found);
        self.servers.lock().insert(volume, found.clone());
        Ok(found)
    }
}
