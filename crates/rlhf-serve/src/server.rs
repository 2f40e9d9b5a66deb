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
use futures_util::{StreamExt, stream};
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
use crate::wire::{
    self, ChatCompletionsApi, CompletionsApi, MessagesApi, Params, RequestContext, ResponseStore, ResponsesApi,
    ServerEvent, WireFormat,
};

const MAX_BODY_BYTES: usize = 8 << 20;
/// The maximum number of responses that are being generated or are queued.
pub const MAX_ACTIVE_RESPONSES: usize = 2048;

/// What an API key gives access to.
#[derive(Clone)]
struct Session {
    service: Arc<CompletionService>,
    episode: Option<EpisodeSession>,
    stored_responses: Arc<ResponseStore>,
}

#[derive(Clone)]
pub struct EpisodeSession {
    /// The key's requests are recorded here.
    pub recording: Arc<Recording>,
    /// This answers the requests for the frozen starting model.
    pub reference: Arc<CompletionService>,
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
            ApiError::new(
                404,
                "not_found",
                "the routes are /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages and /v1/models",
            )
        };
        let routes = Router::new()
            .route("/chat/completions", post(complete::<ChatCompletionsApi>))
            .route("/completions", post(complete::<CompletionsApi>))
            .route("/responses", post(complete::<ResponsesApi>))
            .route("/messages", post(complete::<MessagesApi>))
            .route("/models", get(list_models))
            .route("/models/{*name}", get(find_model))
            .method_not_allowed_fallback(wrong_method);
        // Anthropic's clients add `/v1` to a base URL, which may already end with it.
        let router = Router::new()
            .nest("/v1/v1", routes.clone())
            .nest("/v1", routes.clone())
            .merge(routes)
            .fallback(unknown_route)
            .with_state(self.clone());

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
        self.sessions()
            .insert(api_key.map(sha256), Session { service, episode: None, stored_responses: Arc::default() });
    }

    /// Opens a session whose requests are recorded as the turns of one episode.
    pub fn open_episode(&self, api_key: &str, service: Arc<CompletionService>, episode: EpisodeSession) {
        let session = Session { service, episode: Some(episode), stored_responses: Arc::default() };
        self.sessions().insert(Some(sha256(api_key)), session);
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
        // Anthropic's clients send their key in `x-api-key`.
        let keys = [bearer_token(headers), headers.get("x-api-key").and_then(|key| key.to_str().ok())];
        let keyed_session = keys.into_iter().flatten().find_map(|key| sessions.get(&Some(sha256(key))));
        match keyed_session.or(keyless_session) {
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
        if let Some(episode) = &session.episode {
            return start_turn(&session.service, episode, request);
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
    episode: &EpisodeSession,
    request: CompletionRequest,
) -> Result<ResponseStream, ApiError> {
    static SAMPLING_NOTE: Once = Once::new();
    if request.stream_keys.len() > 1 {
        return Err(ApiError::invalid(
            "n",
            "in an episode it must be 1; rollout.n sets the number of episodes for each row",
        ));
    }
    if request.is_for_reference {
        return episode.reference.start_untrained(request, &episode.recording);
    }
    if request.sampling != Some(service.sampling) || request.penalties.is_some() {
        SAMPLING_NOTE.call_once(|| {
            console::note(
                "The agent's temperature, top_k, top_p and penalties are ignored; episodes are sampled with the run's \
                 settings",
            );
        });
    }
    service.start_turn(request, &episode.recording)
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

async fn complete<F: WireFormat>(State(server): State<Arc<Server>>, http: Request) -> Response {
    respond::<F>(&server, http).await.unwrap_or_else(|error| error_response(&error, F::error_body(&error)))
}

async fn respond<F: WireFormat>(server: &Server, http: Request) -> Result<Response, ApiError> {
    let session = server.authenticate(http.headers())?;
    // OpenAI's and Anthropic's client libraries count their retries in this header.
    let is_retry = http.headers().get("x-stainless-retry-count").is_some_and(|count| count != "0");
    let Ok(body) = to_bytes(http.into_body(), MAX_BODY_BYTES).await else {
        let message = format!("the body is incomplete, or has over {MAX_BODY_BYTES} bytes");
        return Err(ApiError::new(413, "body_too_large", message));
    };

    let context = RequestContext {
        model_name: server.model_name.clone(),
        tokenizer: session.service.config.tokenizer.clone(),
        sampling: session.service.sampling,
        seed: server.seed,
        request_number: server.request_count.fetch_add(1, Ordering::Relaxed) + 1,
        stored_responses: session.stored_responses.clone(),
    };
    let mut params = Params::from_body(&body)?;
    let (requests, writer) = F::parse(&mut params, context)?;
    params.reject_unsupported()?;
    let is_streamed = requests.iter().any(|request| request.streams_text);
    let mut streams = Vec::new();
    for request in requests {
        streams.push(server.start_request(&session, CompletionRequest { is_retry, ..request })?);
    }
    if is_streamed {
        let events = stream::unfold(Some((writer, streams)), next_events).flat_map(stream::iter);
        Ok(Sse::new(events.map(to_sse)).into_response())
    } else {
        Ok(Json(writer.into_body(streams).await?).into_response())
    }
}

/// A response that is being streamed. It is `None` after an error.
type StreamState<F> = Option<(F, Vec<ResponseStream>)>;

async fn next_events<F: WireFormat>(state: StreamState<F>) -> Option<(Vec<ServerEvent>, StreamState<F>)> {
    let (mut writer, mut streams) = state?;
    match writer.next_events(&mut streams).await {
        Ok(events) => Some((events?, Some((writer, streams)))),
        Err(error) => Some((vec![writer.error_event(&error)], None)),
    }
}

fn to_sse(ServerEvent { name, data }: ServerEvent) -> Result<Event, Infallible> {
    Ok(match name {
        Some(name) => Event::default().event(name).data(data),
        None => Event::default().data(data),
    })
}

fn error_response(error: &ApiError, body: Value) -> Response {
    (StatusCode::from_u16(error.status).unwrap_or_default(), Json(body)).into_response()
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        error_response(&self, wire::openai_error_body(&self))
    }
}
