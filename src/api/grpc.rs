//! The gRPC half of the Kubernetes sandboxd API.

mod process;
mod watcher;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use axum::extract::Request;
use axum::response::Response;
use tonic::service::Routes;
use tonic::{Code, Status};
use tower_service::Service;

use super::access::Access;
use super::error::{ApiError, Failure};
use crate::daemon::Daemon;

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

pub struct Services {
    daemon: Arc<Daemon>,
    /// Built by the first call.
    router: OnceLock<axum::Router>,
}

impl Services {
    pub fn new(daemon: Arc<Daemon>) -> Self {
        let router = OnceLock::new();
        Self { daemon, router }
    }

    pub async fn respond(&self, request: Request, access: &Access) -> Response {
        // No browser speaks HTTP/2 without TLS, so any name for this host will do.
        if let Err(error) = access.check(&request, false) {
            return Status::from(error).into_http();
        }
        let (uri, started) = (request.uri().clone(), Instant::now());
        let Ok(response) = self
            .router
            .get_or_init(|| self.build())
            .clone()
            .call(request)
            .await;
        super::metrics::count_grpc(uri.path(), &response, started);
        response
    }

    fn build(&self) -> axum::Router {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(DESCRIPTORS)
        };
        Routes::new(process::service(self.daemon.clone()))
            .add_service(watcher::service(self.daemon.clone()))
            .add_service(
                reflection()
                    .build_v1()
                    .expect("the build made the descriptors"),
            )
            .add_service(
                reflection()
                    .build_v1alpha()
                    .expect("the build made the descriptors"),
            )
            .prepare()
            .into_axum_router()
    }
}

impl From<ApiError> for Status {
    fn from(error: ApiError) -> Self {
        let code = match error.status.as_u16() {
            400 => Code::InvalidArgument,
            401 => Code::Unauthenticated,
            403 => Code::PermissionDenied,
            404 => Code::NotFound,
            409 | 422 => Code::FailedPrecondition,
            503 => Code::Unavailable,
            _ => Code::Internal,
        };
        // It travels in a header, and clients limit those.
        Self::new(code, format!("{:.1000}", error.message))
    }
}

impl From<crate::files::Error> for Status {
    fn from(error: crate::files::Error) -> Self {
        Failure::from(error).0.into()
    }
}

impl From<crate::process::Error> for Status {
    fn from(error: crate::process::Error) -> Self {
        let code = match &error {
            crate::process::Error::Refused(refusal) => match refusal.errno {
                Some(libc::ENOENT | libc::ENOTDIR) => Some(Code::NotFound),
                Some(libc::EACCES | libc::EPERM) => Some(Code::PermissionDenied),
                _ => None,
            },
            _ => None,
        };
        let status = Self::from(ApiError::from(error));
        Self::new(code.unwrap_or(status.code()), status.message())
    }
}
