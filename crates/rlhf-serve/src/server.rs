//! The HTTP server behind `rlhf serve` and the endpoint for agents in training. `docs/serving.md` describes its API.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use anyhow::Result;
use axum::body::to_bytes;
use axum::extract::{Path, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use futures_util::stream;
use rlhf_data::sha256;
use rlhf_track::console;
use serde_json::{Value, json};
use tokio::net::TcpSocket;
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;

use crate::error::ApiError;
use crate::recording::Recording;
use crate::request::CompletionRequest;
use crate::response_stream::ResponseStream;
use crate::service::CompletionService;
use crate::wire::{self, ChatCompletions, Completions, RequestDefaults, ResponseWriter, WireFormat};

const MAX_BODY_BYTES: usize = 8 << 20;
/// The maximum number of responses that are being generated or are queued.
pub const MAX_ACTIVE_RESPONSES: usize = 2048;

/// What an API key gives access to.
#[derive(Clone)]
struct Session {
    service: Arc<CompletionService>,
    /// The episode in which the key's requests are recorded.
    recording: Option<Arc<Recording>>,
}

/// Sessions are stored under the hash of their API key, so that the time of a lookup reveals nothing about a key. The
/// session under `None` needs no key.
type Sessions = HashMap<Option<String>, Session>;

pub struct Server {
    model_name: String,
    seed: u64,
    /// The host name that the server was told to listen on.
    host: String,
    /// When the server started, in seconds since the Unix epoch.
    start_time: u64,
    sessions: Mutex<Sessions>,
    request_count: AtomicU64,
    /// Each active response outside an episode holds one permit.
    response_permits: Arc<Semaphore>,
}

/// Creates the runtime that talks to clients and workers. It has only two threads, since they mostly wait and the model
/// needs the cores.
pub fn runtime() -> Result<Runtime> {
    Ok(tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?)
}

impl Server {
    /// Creates a server that rejects every request until a session is opened. `seed` is for requests that give none.
    pub fn new(model_name: &str, seed: u64, host: &str) -> Arc<Self> {
        Arc::new(Self {
            model_name: model_name.into(),
            seed,
            host: host.into(),
            start_time: wire::unix_time(),
            sessions: Mutex::default(),
            request_count: AtomicU64::new(0),
            response_permits: Semaphore::new(MAX_ACTIVE_RESPONSES).into(),
        })
    }

    /// Starts serving in the background, and returns the address.
    pub fn listen(self: &Arc<Self>, listener: TcpListener, runtime: &Runtime) -> Result<SocketAddr> {
        let wrong_method =
            async || ApiError::new(405, "method_not_allowed", "this route does not accept that HTTP method");
        let unknown_route = async || {
            ApiError::new(404, "not_found", "the routes are /v1/chat/completions, /v1/completions and /v1/models")
        };
        let routes = Router::new()
            .route("/chat/completions", post(complete::<ChatCompletions>))
            .route("/completions", post(complete::<Completions>))
            .route("/models", get(list_models))
            .route("/models/{*name}", get(find_model))
            .method_not_allowed_fallback(wrong_method);
        let router =
            Router::new().nest("/v1", routes.clone()).merge(routes).fallback(unknown_route).with_state(self.clone());

        let address = listener.local_addr()?;
        let _runtime_context = runtime.enter();
        listener.set_nonblocking(true)?;
        // With the standard library's backlog of 128, a burst of clients would have to retry their connections.
        let socket = TcpSocket::from_std_stream(OwnedFd::from(listener).into()).listen(MAX_ACTIVE_RESPONSES as u32)?;
        // Streamed chunks are small, and Nagle's algorithm would delay them.
        let socket = socket.tap_io(|connection| _ = connection.set_nodelay(true));
        runtime.spawn(axum::serve(socket, router).into_future());
        Ok(address)
    }

    fn sessions(&self) -> MutexGuard<'_, Sessions> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Opens `service` to clients that have `api_key`, or to every local client if there is no key.
    pub fn open(&self, api_key: Option<&str>, service: Arc<CompletionService>) {
        self.sessions().insert(api_key.map(sha256), Session { service, recording: None });
    }

    /// Opens a session whose requests are recorded as the turns of one episode.
    pub fn open_episode(&self, api_key: &str, service: Arc<CompletionService>, recording: Arc<Recording>) {
        self.sessions().insert(Some(sha256(api_key)), Session { service, recording: Some(recording) });
    }

    pub fn close_episode(&self, api_key: &str) {
        self.sessions().remove(&Some(sha256(api_key)));
    }

    fn authenticate(&self, headers: &HeaderMap) -> Result<Session, ApiError> {
        let sessions = self.sessions();
        let keyless_session = sessions.get(&None);
        if keyless_session.is_some() && !self.is_local(headers) {
            let message = "without an API key, the server rejects requests from web pages and for other host names; \
                           set RLHF_API_KEY";
            return Err(ApiError::new(403, "forbidden", message));
        }
        let key_hash = bearer_token(headers).map(sha256);
        match sessions.get(&key_hash).or(keyless_session) {
            Some(session) => Ok(session.clone()),
            None => {
                Err(ApiError::new(401, "invalid_api_key", "the API key is missing or wrong, or its episode is over"))
            }
        }
    }

    /// Checks the `Host` and `Origin` headers. A web page can reach a local port, either with a cross-origin request or
    /// by DNS rebinding.
    fn is_local(&self, headers: &HeaderMap) -> bool {
        let header_text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let host = header_text(header::HOST).unwrap_or("localhost");
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host().trim_matches(['[', ']']);
        let is_own_name = name.eq_ignore_ascii_case("localhost") || name.eq_ignore_ascii_case(&self.host);
        let is_loopback = name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        let is_same_origin =
            header_text(header::ORIGIN).is_none_or(|origin| origin.strip_prefix("http://") == Some(host));
        (is_own_name || is_loopback) && is_same_origin
    }

    fn model_card(&self) -> Value {
        json!({"id": self.model_name, "object": "model", "created": self.start_time, "owned_by": "rlhf"})
    }

    fn start_request(&self, session: &Session, request: CompletionRequest) -> Result<ResponseStream, ApiError> {
        if let Some(recording) = &session.recording {
            return start_turn(&session.service, recording, request);
        }
        let response_count = request.stream_keys.len() as u32;
        match self.response_permits.clone().try_acquire_many_owned(response_count) {
            Ok(permit) => session.service.start(request, permit),
            Err(_) => Err(ApiError::new(
                429,
                "queue_full",
                format!("{MAX_ACTIVE_RESPONSES} responses are already in progress; try again later"),
            )),
        }
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let authorization = headers.get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = authorization.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

fn start_turn(
    service: &CompletionService,
    recording: &Arc<Recording>,
    request: CompletionRequest,
) -> Result<ResponseStream, ApiError> {
    static SAMPLING_NOTE: Once = Once::new();
    if request.stream_keys.len() > 1 {
        return Err(ApiError::invalid(
            "n",
            "in an episode it must be 1; rollout.n sets the number of episodes for each row",
        ));
    }
    if request.sampling != Some(service.sampling) || request.penalties.is_some() {
        SAMPLING_NOTE.call_once(|| {
            console::note(
                "The agent's temperature, top_k, top_p and penalties are ignored; episodes are sampled with the run's \
                 settings",
            );
        });
    }
    service.start_turn(request, recording)
}

async fn list_models(State(server): State<Arc<Server>>, headers: HeaderMap) -> Result<Json<Value>, ApiError> {
    server.authenticate(&headers)?;
    Ok(Json(json!({"object": "list", "data": [server.model_card()]})))
}

async fn find_model(
    State(server): State<Arc<Server>>,
    Path(name): Path<String>,
    headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    server.authenticate(&headers)?;
    if name.trim_start_matches('/') != server.model_name.trim_start_matches('/') {
        return Err(ApiError::new(404, "model_not_found", format!("the only model is {}", server.model_name)));
    }
    Ok(Json(server.model_card()))
}

async fn complete<F: WireFormat>(State(server): State<Arc<Server>>, http: Request) -> Result<Response, ApiError> {
    let session = server.authenticate(http.headers())?;
    // OpenAI's client libraries count their retries in this header.
    let is_retry = http.headers().get("x-stainless-retry-count").is_some_and(|count| count != "0");
    let Ok(body) = to_bytes(http.into_body(), MAX_BODY_BYTES).await else {
        let message = format!("the body is incomplete, or has over {MAX_BODY_BYTES} bytes");
        return Err(ApiError::new(413, "body_too_large", message));
    };

    let defaults = RequestDefaults {
        sampling: session.service.sampling,
        seed: server.seed,
        request_number: server.request_count.fetch_add(1, Ordering::Relaxed) + 1,
    };
    let (requests, options) = wire::parse_body::<F>(&body, defaults)?;
    let mut streams = Vec::new();
    for request in requests {
        streams.push(server.start_request(&session, CompletionRequest { is_retry, ..request })?);
    }
    let writer =
        ResponseWriter::<F>::new(options, streams, &server.model_name, session.service.config.tokenizer.clone());
    if options.stream {
        Ok(Sse::new(stream::unfold(Some(writer), next_event)).into_response())
    } else {
        Ok(Json(writer.into_body().await?).into_response())
    }
}

/// Returns the next server-sent event, with the writer unless that event is the last.
async fn next_event<F: WireFormat>(
    writer: Option<ResponseWriter<F>>,
) -> Option<(Result<Event, Infallible>, Option<ResponseWriter<F>>)> {
    let mut writer = writer?;
    let (data, writer) = match writer.next_chunk().await {
        Ok(Some(chunk)) => (chunk.to_string(), Some(writer)),
        Ok(None) => ("[DONE]".into(), None),
        Err(error) => (wire::error_body(&error).to_string(), None),
    };
    Some((Ok(Event::default().data(data)), writer))
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or_default();
        (status, Json(wire::error_body(&self))).into_response()
    }
}
