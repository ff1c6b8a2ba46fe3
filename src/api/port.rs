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
    let host = headers.get(header::HOST).cloned();
    let mut response = proxy::forward(port.get(), &target, request)
        .await
        .map_err(|error| ApiError::new(StatusCode::BAD_GATEWAY, error))?;

    let headers = response.headers_mut();
    if let Some(location) = headers.get_mut(header::LOCATION) {
        let host = host.as_ref().and_then(|it| it.to_str().ok());
        let target = location.to_str().unwrap_or_default();
        if let Some(path) = own_path(target, port, host) {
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

/// The path of a redirect by which the server means itself, under its own name or the forwarded one.
fn own_path<'a>(target: &'a str, port: NonZeroU16, host: Option<&str>) -> Option<&'a str> {
    if target.starts_with('/') {
        return Some(target).filter(|it| !it.starts_with("//"));
    }
    let rest = (target.strip_prefix("http://")).or_else(|| target.strip_prefix("https://"))?;
    let (authority, path) = rest.split_at(rest.find('/')?);
    (authority == format!("localhost:{port}") || Some(authority) == host).then_some(path)
}
