//! `/port/{n}/…`, for any method: the SDKs' way to a server in the sandbox.

use std::num::NonZeroU16;

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::Response;

use super::error::{ApiError, ApiResult};
use crate::daemon::Daemon;
use crate::network::proxy;

pub const PREFIX: &str = "/port/";

pub async fn forward(daemon: &Daemon, mut request: Request) -> ApiResult<Response> {
    if !request.method().is_safe() {
        daemon.gate.admit()?;
    }
    let target = request
        .uri()
        .path_and_query()
        .map_or("", |target| target.as_str());
    let target = target.strip_prefix(PREFIX).unwrap_or_default();
    let (port, rest) = target.split_at(target.find(['/', '?']).unwrap_or(target.len()));
    let port: NonZeroU16 = port
        .parse()
        .map_err(|_| ApiError::bad_request("the port must be a number from 1 to 65535"))?;
    let target = format!("/{}", rest.trim_prefix('/'));

    let (headers, prefix) = (request.headers_mut(), format!("{PREFIX}{port}"));
    // The workload must learn neither the daemon's token nor the platform's key.
    let credentials = ["x-sandboxd-token", "x-blaxel-authorization"].into_iter();
    for name in credentials.chain(daemon.has_token.then_some("authorization")) {
        headers.remove(name);
    }
    headers.insert(
        "x-forwarded-prefix",
        HeaderValue::try_from(&prefix).map_err(ApiError::bad_request)?,
    );
    let mut response = proxy::forward(port.get(), &target, request)
        .await
        .map_err(|error| ApiError::new(StatusCode::BAD_GATEWAY, error))?;

    let headers = response.headers_mut();
    if let Some(location) = headers.get_mut(header::LOCATION) {
        let target = location.to_str().unwrap_or_default();
        let path = target
            .strip_prefix(&format!("http://localhost:{port}"))
            .unwrap_or(target);
        if path.starts_with('/') && !path.starts_with("//") {
            // A server that has heeded `X-Forwarded-Prefix` has put it there already.
            let is_whole = |rest: &&str| rest.is_empty() || rest.starts_with(['/', '?', '#']);
            let path = path.strip_prefix(&prefix).filter(is_whole).unwrap_or(path);
            *location = format!("{prefix}{path}")
                .try_into()
                .map_err(ApiError::bad_request)?;
        }
    }
    if !daemon.has_token {
        // A page from here would otherwise share the daemon's origin, and could run commands.
        let own_origin = HeaderValue::from_static(
            "sandbox allow-scripts allow-forms allow-popups allow-modals allow-downloads",
        );
        headers.append(header::CONTENT_SECURITY_POLICY, own_origin);
    }
    Ok(response)
}
