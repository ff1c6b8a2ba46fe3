//! `watcher.v1.FileWatcherService`.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use rustix::io::Errno;
use tokio::sync::Semaphore;
use tonic::{Request, Response, Status};

use crate::api::transfer::checked_path;
use crate::daemon::Daemon;
use crate::files::{OVERFLOW, Operation, Reach};
use proto::file_watcher_service_server::{FileWatcherService, FileWatcherServiceServer};
use proto::{FileEvent, FileEventType, WatchDirRequest};

mod proto {
    tonic::include_proto!("watcher.v1");
}

const MAX_STREAMS: usize = 64;

pub struct Watchers {
    daemon: Arc<Daemon>,
    slots: Arc<Semaphore>,
}

pub fn service(daemon: Arc<Daemon>) -> FileWatcherServiceServer<Watchers> {
    let slots = Arc::new(Semaphore::new(MAX_STREAMS));
    FileWatcherServiceServer::new(Watchers { daemon, slots })
}

#[tonic::async_trait]
impl FileWatcherService for Watchers {
    type WatchDirStream = BoxStream<'static, Result<FileEvent, Status>>;

    async fn watch_dir(
        &self,
        request: Request<WatchDirRequest>,
    ) -> Result<Response<Self::WatchDirStream>, Status> {
        let (request, files) = (request.into_inner(), self.daemon.files.clone());
        let slot = (self.slots.clone().try_acquire_owned()).map_err(|_| {
            Status::resource_exhausted(format!("{MAX_STREAMS} watches are open already"))
        })?;
        let dir = files.locate_in_root(&checked_path(request.path.into())?)?;
        let watcher = files
            .watch(Reach::RootDir, dir, request.recursive, Vec::new())
            .await;
        let watcher = watcher.map_err(|error| match error.errno() {
            Some(Errno::NOTDIR) => Status::invalid_argument(error.to_string()),
            _ => error.into(),
        })?;
        let stopping = self.daemon.stopping.clone().cancelled_owned();
        let mut batches = Box::pin(watcher.changes(files.clone()).take_until(stopping));
        Ok(Response::new(Box::pin(async_stream::stream! {
            let _slot = slot;
            let error = 'watching: loop {
                let changes = match batches.next().await {
                    Some(Ok(changes)) => changes,
                    Some(Err(error)) => break error.to_string(),
                    None => return,
                };
                for change in changes {
                    let kind = match change.operation {
                        Operation::Create => FileEventType::Create,
                        Operation::Write => FileEventType::Write,
                        Operation::Remove => FileEventType::Remove,
                        Operation::Rename => FileEventType::Rename,
                        Operation::Chmod => FileEventType::Chmod,
                        Operation::Overflow => break 'watching OVERFLOW.into(),
                    };
                    let path = change.path.trim_prefix(&files.root_dir);
                    let path = path.to_string_lossy().into();
                    yield Ok(FileEvent { r#type: kind.into(), path, error: String::new() });
                }
            };
            yield Ok(FileEvent { r#type: FileEventType::Error.into(), path: String::new(), error });
        })))
    }
}
