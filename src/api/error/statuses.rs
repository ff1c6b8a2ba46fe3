//! The statuses for the errors of the services that several protocols call.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use rustix::io::Errno;

use super::ApiError;
use crate::{codegen, files, process, sandbox};

impl From<files::Error> for ApiError {
    fn from(error: files::Error) -> Self {
        use files::Error;
        let status = match error {
            Error::Frozen(frozen) => return frozen.into(),
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::UnknownUpload(_) => StatusCode::NOT_FOUND,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Self::new(status, error)
    }
}

impl From<process::Error> for ApiError {
    fn from(error: process::Error) -> Self {
        use process::Error;
        let status = match error {
            Error::Frozen(frozen) => return frozen.into(),
            Error::Invalid(_) | Error::NameTaken(_) => StatusCode::BAD_REQUEST,
            Error::NotFound(_) => StatusCode::NOT_FOUND,
            Error::NoStdin | Error::StdinClosed | Error::NoTerminal => StatusCode::CONFLICT,
            Error::Refused(_) | Error::PortsNotOpen(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Error::StdinBlocked { .. } | Error::ShuttingDown => StatusCode::SERVICE_UNAVAILABLE,
            Error::Io(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl From<codegen::Error> for ApiError {
    fn from(error: codegen::Error) -> Self {
        use codegen::Error;
        let status = match error {
            Error::Files(error) => return error.into(),
            Error::NoProvider => StatusCode::SERVICE_UNAVAILABLE,
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Provider { .. } => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Self::new(status, error)
    }
}

impl From<sandbox::Error> for ApiError {
    fn from(error: sandbox::Error) -> Self {
        use archive::Error::{Cancelled, Changed, Io, NotRoot, Transfer};
        use sandbox::Error;
        let status = match &error {
            Error::Conflict(_) => StatusCode::CONFLICT,
            Error::Failed(_)
            | Error::Archive(Cancelled | Changed(_) | Io { .. } | NotRoot | Transfer { .. }) => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            Error::NotASandbox | Error::Archive(_) => StatusCode::BAD_REQUEST,
        };
        Self::new(status, error)
    }
}

/// An error with sandboxd's statuses. Its SDK retries a 500, so only the unforeseen gets one.
pub struct Failure(pub ApiError);

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl From<files::Error> for Failure {
    fn from(error: files::Error) -> Self {
        use files::Error;
        let status = match (error.errno(), &error) {
            (_, Error::Frozen(_)) => return Self(error.into()),
            _ if error.is_missing() => StatusCode::NOT_FOUND,
            (Some(Errno::ACCESS | Errno::PERM | Errno::ROFS), _) | (_, Error::Escapes(_)) => {
                StatusCode::FORBIDDEN
            }
            (Some(Errno::EXIST | Errno::NOTEMPTY | Errno::BUSY), _) | (_, Error::Unfit(_)) => {
                StatusCode::CONFLICT
            }
            (Some(Errno::ISDIR | Errno::NAMETOOLONG | Errno::LOOP | Errno::INVAL), _)
            | (_, Error::Invalid(_) | Error::Abandoned) => StatusCode::BAD_REQUEST,
            (Some(Errno::NOSPC | Errno::DQUOT), _) => StatusCode::INSUFFICIENT_STORAGE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(ApiError::new(status, error))
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        self.0.into_response()
    }
}
