//! `/mcp`: the services as tools of the Model Context Protocol, over stateless Streamable HTTP.

mod code;
mod files;
mod processes;
mod snapshots;

use std::sync::{Arc, LazyLock, OnceLock};

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::routing::post;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    JsonObject, ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
    ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::{ApiError, ApiResult};
use super::extract::{MAX_JSON_BYTES, drop_nulls, read_body};
use crate::daemon::Daemon;

type Reply = ApiResult<Value>;
type Call = dyn Fn(Arc<Daemon>, Value) -> BoxFuture<'static, Reply> + Send + Sync;

struct Entry {
    tool: Tool,
    call: Box<Call>,
    needs_provider: bool,
}

#[derive(Deserialize, JsonSchema)]
struct NoArguments {}

static TOOLS: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    [
        processes::tools(),
        files::tools(),
        code::tools(),
        snapshots::tools(),
    ]
    .into_iter()
    .flatten()
    .collect()
});

/// The input's schema is that of the handler's arguments.
fn tool<A, F>(
    name: &'static str,
    description: &'static str,
    handler: fn(Arc<Daemon>, A) -> F,
) -> Entry
where
    A: DeserializeOwned + JsonSchema + 'static,
    F: Future<Output = Reply> + Send + 'static,
{
    let call = move |daemon, arguments| match serde_path_to_error::deserialize(arguments) {
        Ok(arguments) => handler(daemon, arguments).boxed(),
        Err(error) => std::future::ready(Err(ApiError::bad_request(format!(
            "invalid arguments: {error}"
        ))))
        .boxed(),
    };
    Entry {
        tool: Tool::new(name, description, JsonObject::new()).with_input_schema::<A>(),
        call: Box::new(call),
        needs_provider: false,
    }
}

impl Entry {
    fn read_only(self) -> Self {
        Self {
            tool: self.tool.annotate(ToolAnnotations::new().read_only(true)),
            ..self
        }
    }

    fn with_provider(self) -> Self {
        Self {
            needs_provider: true,
            ..self
        }
    }
}

pub fn routes() -> Router<Arc<Daemon>> {
    let service = Arc::new(OnceLock::new());
    let respond = move |State(daemon): State<Arc<Daemon>>, request: Request| async move {
        // The library would wait for a stalled body for ever.
        let (head, body) = request.into_parts();
        let body = Body::from(read_body(body, MAX_JSON_BYTES).await?);
        let service = service.get_or_init(|| open(daemon));
        let response = service.handle(Request::from_parts(head, body)).await;
        ApiResult::Ok(response.map(Body::new))
    };
    Router::new().route("/mcp", post(respond))
}

fn open(daemon: Arc<Daemon>) -> StreamableHttpService<Tools, NeverSessionManager> {
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_JSON_BYTES)
        // Hosts and origins have passed the daemon's own check.
        .disable_allowed_hosts();
    StreamableHttpService::new(move || Ok(Tools(daemon.clone())), Arc::default(), config)
}

struct Tools(Arc<Daemon>);

impl Tools {
    fn offered(&self) -> impl Iterator<Item = &'static Entry> {
        TOOLS
            .iter()
            .filter(|entry| !entry.needs_provider || self.0.codegen.is_configured())
    }
}

impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("sandkeep", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(
            self.offered().map(|entry| entry.tool.clone()).collect(),
        ))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let entry = self.offered().find(|entry| entry.tool.name == request.name);
        let entry = entry.ok_or_else(|| {
            ErrorData::invalid_params(format!("there is no tool {:.100}", request.name), None)
        })?;
        let mut arguments = Value::Object(request.arguments.unwrap_or_default());
        drop_nulls(&mut arguments);
        // As a result, and not as the protocol's error, a failure reaches the model.
        let result = match (entry.call)(self.0.clone(), arguments).await {
            Ok(value) => CallToolResult::structured(value),
            Err(error) => CallToolResult::error(vec![ContentBlock::text(error.message)]),
        };
        Ok(result.into())
    }
}
