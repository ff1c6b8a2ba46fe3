//! `/archive/*`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use archive::export::Compression;
use archive::transfer::{Multipart, Presigned};
use archive::{Destination, Location};
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::caller::Caller;
use crate::api::endpoints::{Endpoints, endpoints};
use crate::api::error::{ApiError, ApiResult, ErrorResponse};
use crate::api::extract::Json;
use crate::daemon::Daemon;
use crate::gate::status::{ExportProgress, QuiesceStatus, RestoreProgress};
use crate::sandbox::{Export, ExportResult, Import, ImportResult, STOP_TIMEOUT};

pub fn routes() -> Endpoints {
    endpoints![export, import, status, resume]
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", default)]
struct ExportOptions {
    /// A presigned PUT URL, or `s3://BUCKET/KEY` with the daemon's own credentials.
    url: String,
    /// Sent as given; they must be those that the URL was signed for.
    headers: BTreeMap<String, String>,
    /// Takes precedence over `url`.
    multipart: Option<MultipartUpload>,
    /// Answer with 202 once the export has started; `/archive/status` tells the rest.
    r#async: bool,
    /// Only report what would be archived, and its size.
    dry_run: bool,
    excludes: Vec<String>,
    image_device: String,
    image_mount_point: String,
    /// True unless given.
    save_processes: Option<bool>,
    /// Between SIGTERM and SIGKILL; 30 unless given.
    stop_timeout_seconds: u32,
    /// Pause the workload while its changes are captured, and leave it running.
    live: bool,
    /// A GET URL of an earlier archive, to save only what differs from it.
    parent: Option<Urls>,
    /// By default none, unless the URL's path ends in `.zst`.
    compression: Option<Compression>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", default)]
#[schema(as = ArchiveMultipartUpload)]
struct MultipartUpload {
    /// 512 MiB unless given.
    part_size: u64,
    part_urls: Vec<String>,
    complete_url: String,
    abort_url: String,
}

/// One archive, or a chain of them, oldest first.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "a URL, or a list of URLs")]
#[schema(as = ArchiveUrls)]
enum Urls {
    One(String),
    Chain(Vec<String>),
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", default)]
struct ImportOptions {
    /// A presigned GET URL, or `s3://BUCKET/KEY` with the daemon's own credentials.
    #[schema(required)]
    url: Option<Urls>,
    /// Answer with 202 at once; `/archive/status` tells the rest.
    r#async: bool,
    excludes: Vec<String>,
    /// True unless given.
    relaunch_processes: Option<bool>,
    /// Restore onto another image than the archive was made on.
    ignore_image: bool,
    /// Between SIGTERM and SIGKILL for what is running now; 30 unless given.
    stop_timeout_seconds: u32,
}

fn remote(field: &str, url: &str) -> ApiResult<Location> {
    match Location::parse(url.as_ref()) {
        Ok(location @ (Location::Url(_) | Location::S3(_))) => Ok(location),
        Ok(_) => Err(ApiError::bad_request(format!(
            "{field} must be an https://, http:// or s3:// URL"
        ))),
        Err(error) => Err(ApiError::bad_request(format!("{field}: {error}"))),
    }
}

fn remotes(field: &str, urls: Option<Urls>) -> ApiResult<Vec<Location>> {
    match urls {
        Some(Urls::Chain(urls)) => urls.iter().map(|url| remote(field, url)).collect(),
        Some(Urls::One(url)) if !url.is_empty() => Ok(vec![remote(field, &url)?]),
        _ => Ok(Vec::new()),
    }
}

fn stop_timeout(seconds: u32) -> Duration {
    if seconds == 0 {
        STOP_TIMEOUT
    } else {
        Duration::from_secs(seconds.into())
    }
}

impl TryFrom<MultipartUpload> for Destination {
    type Error = ApiError;

    fn try_from(upload: MultipartUpload) -> ApiResult<Self> {
        let parse = |field: &str, url: &str| {
            Presigned::parse(url)
                .map_err(|error| ApiError::bad_request(format!("multipart.{field}: {error}")))
        };
        Ok(Self::Parts(Multipart {
            part_size: if upload.part_size == 0 {
                512 << 20
            } else {
                upload.part_size
            },
            part_urls: upload
                .part_urls
                .iter()
                .map(|url| parse("partUrls", url))
                .collect::<ApiResult<_>>()?,
            complete_url: parse("completeUrl", &upload.complete_url)?,
            abort_url: (!upload.abort_url.is_empty())
                .then(|| parse("abortUrl", &upload.abort_url))
                .transpose()?,
        }))
    }
}

/// Archive what the sandbox has changed
///
/// Stops the workload and leaves the sandbox frozen, unless `live` or `dryRun` is set.
#[utoipa::path(post, path = "/archive/export", tag = "archive", request_body = ExportOptions, responses(
    (status = 200, body = ExportResult),
    (status = 202, body = ExportProgress),
    (status = "default", body = ErrorResponse),
))]
async fn export(
    State(daemon): State<Arc<Daemon>>,
    caller: Caller,
    Json(options): Json<ExportOptions>,
) -> ApiResult<Response> {
    caller.require_privilege("export")?;
    let mut request = Export {
        excludes: options.excludes,
        image: [options.image_mount_point, options.image_device]
            .into_iter()
            .find(|path| !path.is_empty())
            .map(Into::into),
        save_processes: options.save_processes.unwrap_or(true),
        stop_timeout: stop_timeout(options.stop_timeout_seconds),
        live: options.live,
        parents: remotes("parent", options.parent)?,
        compression: Compression::None,
    };
    let destination: Destination = match options.multipart {
        _ if options.dry_run => {
            return Ok(Json(daemon.sandbox.dry_run(request).await?).into_response());
        }
        Some(upload) => upload.try_into()?,
        None if options.url.is_empty() => {
            return Err(ApiError::bad_request(
                "url is required, unless dryRun or multipart is set",
            ));
        }
        None => Destination::Whole(remote("url", &options.url)?, options.headers),
    };
    request.compression = options
        .compression
        .unwrap_or_else(|| destination.location().compression());
    let job = daemon.sandbox.export(request, destination).await?;
    Ok(match options.r#async {
        true => (StatusCode::ACCEPTED, Json(daemon.sandbox.status().export)).into_response(),
        false => Json(job.outcome().await?).into_response(),
    })
}

/// Restore an archive over this sandbox
///
/// Stops the workload, restores the files, mounts the drives and relaunches the saved processes.
#[utoipa::path(post, path = "/archive/import", tag = "archive", request_body = ImportOptions, responses(
    (status = 200, body = ImportResult),
    (status = 202, body = RestoreProgress),
    (status = "default", body = ErrorResponse),
))]
async fn import(
    State(daemon): State<Arc<Daemon>>,
    caller: Caller,
    Json(options): Json<ImportOptions>,
) -> ApiResult<Response> {
    caller.require_privilege("import")?;
    let archives = Some(remotes("url", options.url)?).filter(|archives| !archives.is_empty());
    let job = daemon.sandbox.import(Import {
        archives: archives.ok_or_else(|| ApiError::bad_request("url is required"))?,
        excludes: options.excludes,
        relaunch_processes: options.relaunch_processes.unwrap_or(true),
        ignore_image: options.ignore_image,
        stop_timeout: stop_timeout(options.stop_timeout_seconds),
    })?;
    Ok(match options.r#async {
        true => (StatusCode::ACCEPTED, Json(daemon.sandbox.status().restore)).into_response(),
        false => Json(job.outcome().await?).into_response(),
    })
}

/// Report the freeze, and the latest export and restore
#[utoipa::path(get, path = "/archive/status", tag = "archive", responses((status = 200, body = QuiesceStatus)))]
async fn status(State(daemon): State<Arc<Daemon>>) -> Json<QuiesceStatus> {
    Json(daemon.sandbox.status())
}

/// Lift the freeze
///
/// The processes that were stopped stay stopped.
#[utoipa::path(post, path = "/archive/resume", tag = "archive", responses(
    (status = 200, body = QuiesceStatus),
    (status = "default", body = ErrorResponse),
))]
async fn resume(
    State(daemon): State<Arc<Daemon>>,
    caller: Caller,
) -> ApiResult<Json<QuiesceStatus>> {
    caller.require_privilege("resume")?;
    Ok(Json(daemon.sandbox.resume().await?))
}
