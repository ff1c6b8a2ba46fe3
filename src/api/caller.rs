//! The rights of whoever made a request.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;

use super::error::ApiError;
use crate::daemon::Daemon;
use crate::user::User;

pub struct Caller {
    /// The workload user, when the caller may do no more than that user.
    pub restricted_to: Option<User>,
}

impl Caller {
    pub fn of(daemon: &Daemon) -> Self {
        let restricted_to = daemon.user.clone().filter(|_| !daemon.has_token);
        Self { restricted_to }
    }

    /// For an action that the workload user could not take.
    pub fn require_privilege(&self, action: &str) -> Result<(), ApiError> {
        match self.restricted_to {
            None => Ok(()),
            Some(_) => Err(ApiError::new(
                StatusCode::FORBIDDEN,
                format!(
                    "{action} needs a token when the daemon has a workload user; start it with --auth-token-file"
                ),
            )),
        }
    }
}

impl FromRequestParts<Arc<Daemon>> for Caller {
    type Rejection = !;

    async fn from_request_parts(_: &mut Parts, daemon: &Arc<Daemon>) -> Result<Self, !> {
        Ok(Self::of(daemon))
    }
}
