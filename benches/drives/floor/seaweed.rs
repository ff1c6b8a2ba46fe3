//! The calls to SeaweedFS that no client can skip. It takes no lease, hashes nothing, hears no
//! events, and stores the least that an entry can have.

use std::sync::LazyLock;
use std::sync::mpsc::{Receiver, Sender, channel};

use crate::wire::{Http, Method, field, number};

const CHUNK: u64 = 4 << 20;
/// A blob's key follows from its file's inode number, which a tmpfs never reuses.
const KEYS_PER_FILE: u64 = 256;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| (0..CHUNK).map(|_| fastrand::u8(..)).collect());

/// The directory and the name.
pub type Place = (String, String);

/// Transfers that run beside the job, in order.
struct Beside {
    queue: Sender<Vec<String>>,
    done: Receiver<()>,
    pending: usize,
}

impl Beside {
    fn start(port: u16, method: &'static str, body: &'static [u8]) -> Self {
        let ((queue, queued), (report, done)) = (channel::<Vec<String>>(), channel());
        let mut volume = Http::new(port, false);
        std::thread::spawn(move || {
            for blobs in queued {
                blobs.iter().for_each(|it| volume.call(method, it, body));
                report.send(()).ok();
            }
        });
        Self {
            queue,
            done,
            pending: 0,
        }
    }

    fn add(&mut self, blobs: Vec<String>) {
        self.queue.send(blobs).unwrap();
        self.pending += 1;
    }

    /// False if there is none.
    fn await_one(&mut self) -> bool {
        let is_pending = self.pending > 0;
        if is_pending {
            self.done.recv().unwrap();
            self.pending -= 1;
        }
        is_pending
    }
}

pub struct Seaweed {
    pub bucket: String,
    first_blob: String,
    volume: Http,
    uploads: Beside,
    downloads: Beside,
    mutations: Method,
    updates: Method,
    lookups: Method,
    listings: Method,
    /// Of the file that is being written.
    written: Option<u64>,
}

fn naming((directory, name): &Place) -> Vec<u8> {
    [field(1, directory), field(2, name)].concat()
}

/// The time differs each time, or the filer would skip an update.
fn storing((directory, name): &Place, is_directory: bool, chunks: Vec<u8>) -> Vec<u8> {
    let mode = u64::from(is_directory) << 31 | 0o755;
    let attributes = [number(2, fastrand::u64(1..1 << 30)), number(3, mode)].concat();
    let kind = number(2, is_directory.into());
    let entry = [field(1, name), kind, chunks, field(4, attributes)].concat();
    [field(1, directory), field(2, entry)].concat()
}

/// An answer that is no refusal repeats the entry.
fn check(answer: &[u8], (_, name): &Place) {
    assert!(memchr::memmem::find(answer, &field(1, name)).is_some());
}

impl Seaweed {
    pub fn connect([filer, volume, bucket, first_blob]: [String; 4]) -> Self {
        let [filer, volume] = [filer, volume].map(|port| port.parse().unwrap());
        Self {
            bucket,
            first_blob,
            volume: Http::new(volume, true),
            uploads: Beside::start(volume, "PUT", &NOISE),
            downloads: Beside::start(volume, "GET", &[]),
            mutations: Method::new(filer, "StreamMutateEntry"),
            updates: Method::new(filer, "UpdateEntry"),
            lookups: Method::new(filer, "LookupDirectoryEntry"),
            listings: Method::new(filer, "ListEntries"),
            written: None,
        }
    }

    fn blob(&self, file: u64, chunk: u64) -> String {
        let (volume, rest) = self.first_blob.split_once(',').unwrap();
        let (key, cookie) = rest.split_at(rest.len() - 8);
        let key = u64::from_str_radix(key, 16).unwrap() + file * KEYS_PER_FILE + chunk;
        format!("{volume},{key:x}{cookie}")
    }

    pub fn make(&mut self, place: &Place, is_directory: bool, chunks: Vec<u8>) {
        let (exclusive, parent_is_known) = (number(3, 1), number(6, 1));
        let entry = storing(place, is_directory, chunks);
        let request = field(2, [entry, exclusive, parent_is_known].concat());
        check(self.mutations.call(&request), place);
    }

    /// The filer hears of a file only when it is closed.
    pub fn begin_file(&mut self) {
        self.written = Some(0);
    }

    pub fn write(&mut self, file: u64, end: u64) {
        let start = self.written.replace(end).unwrap();
        if start / CHUNK < end / CHUNK {
            self.uploads.add(vec![self.blob(file, start / CHUNK)]);
        }
    }

    /// Another host may open the file as soon as this returns, so the data goes before the entry.
    pub fn close(&mut self, file: u64, place: &Place) {
        let Some(size) = self.written.take() else {
            return;
        };
        if let last @ [_, ..] = &NOISE[..(size % CHUNK) as usize] {
            self.volume
                .call("PUT", &self.blob(file, size / CHUNK), last);
        }
        while self.uploads.await_one() {}
        let chunks = (0..size).step_by(CHUNK as usize).flat_map(|start| {
            let blob = field(1, self.blob(file, start / CHUNK));
            let length = number(3, CHUNK.min(size - start));
            field(3, [blob, number(2, start), length].concat())
        });
        self.make(place, false, chunks.collect());
    }

    /// Changes to a file that is being written go with its entry. The jobs change no other file.
    pub fn change(&mut self, place: &Place) {
        if self.written.is_none() {
            check(self.updates.call(&storing(place, true, Vec::new())), place);
        }
    }

    pub fn remove(&mut self, place: &Place) {
        let with_data = number(4, 1);
        let request = field(4, [naming(place), with_data].concat());
        check(self.mutations.call(&request), place);
    }

    pub fn list(&mut self, (directory, _): &Place) {
        (self.listings).call(&[field(1, directory), number(5, 1 << 20)].concat());
    }

    /// A file is fetched as soon as it is listed.
    pub fn fetch(&mut self, file: u64, size: u64) {
        let blobs = (0..size.div_ceil(CHUNK)).map(|chunk| self.blob(file, chunk));
        self.downloads.add(blobs.collect());
    }

    /// Close-to-open needs a lookup that starts after the open did.
    pub fn open(&mut self, place: &Place) {
        check(self.lookups.call(&naming(place)), place);
        self.downloads.await_one();
    }
}
