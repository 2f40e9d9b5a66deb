//! OpenAI's API over HTTP, for `rlhf serve` and for agents in training. `docs/serving.md` describes it.

mod request;
mod response;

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

use crate::completion::{Answer, Ask, Recording, Refusal, Service};

const MOST_BODY_BYTES: usize = 8 << 20;
/// That are being drawn or wait for their turn.
pub const MOST_RESPONSES: usize = 2048;

/// What a key gives access to.
#[derive(Clone)]
pub struct Session {
    service: Arc<Service>,
    recording: Option<Arc<Recording>>,
}

pub struct Server {
    model: String,
    seed: u64,
    /// The name that it was told to listen on.
    host: String,
    started: u64,
    /// By their keys' hashes, so that the time of a look-up tells nothing of a key. One with no key serves anyone.
    sessions: Mutex<HashMap<Option<String>, Session>>,
    requests: AtomicU64,
    room: Arc<Semaphore>,
}

/// For the threads that talk to clients and workers. They mostly wait, and the cores are the model's.
pub fn runtime() -> Result<Runtime> {
    Ok(tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?)
}

impl Server {
    /// It refuses every request until it has a session. `seed` serves the requests that have none.
    pub fn new(model: &str, seed: u64, host: &str) -> Arc<Self> {
        let sessions = Mutex::default();
        let requests = AtomicU64::new(0);
        let room = Semaphore::new(MOST_RESPONSES).into();
        Arc::new(Self {
            model: model.into(),
            seed,
            host: host.into(),
            started: response::now(),
            sessions,
            requests,
            room,
        })
    }

    pub fn listen(self: &Arc<Self>, listener: TcpListener, runtime: &Runtime) -> Result<SocketAddr> {
        let routes = Router::new()
            .route("/chat/completions", post(|server, request| complete(server, request, true)))
            .route("/completions", post(|server, request| complete(server, request, false)))
            .route("/models", get(list_models))
            .route("/models/{*name}", get(find_model))
            .method_not_allowed_fallback(async || {
                Refusal::new(405, "method_not_allowed", "this route takes another method")
            });
        let unknown = async || {
            Refusal::new(404, "not_found", "the routes are /v1/chat/completions, /v1/completions and /v1/models")
        };
        let routes = Router::new().nest("/v1", routes.clone()).merge(routes).fallback(unknown).with_state(self.clone());

        let address = listener.local_addr()?;
        let _within = runtime.enter();
        listener.set_nonblocking(true)?;
        // The standard library's backlog of 128 would leave a crowd of clients to try again.
        let socket = TcpSocket::from_std_stream(OwnedFd::from(listener).into()).listen(MOST_RESPONSES as u32)?;
        // A stream's chunks are small, and must not wait for each other.
        runtime.spawn(axum::serve(socket.tap_io(|connection| _ = connection.set_nodelay(true)), routes).into_future());
        Ok(address)
    }

    fn sessions(&self) -> MutexGuard<'_, HashMap<Option<String>, Session>> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// To those who have `key`, or to anyone.
    pub fn open(&self, key: Option<&str>, service: Arc<Service>) {
        self.sessions().insert(key.map(sha256), Session { service, recording: None });
    }

    pub(crate) fn open_episode(&self, key: &str, service: Arc<Service>, recording: Arc<Recording>) {
        self.sessions().insert(Some(sha256(key)), Session { service, recording: Some(recording) });
    }

    pub(crate) fn close(&self, key: &str) {
        self.sessions().remove(&Some(sha256(key)));
    }

    fn session(&self, headers: &HeaderMap) -> Result<Session, Refusal> {
        let given = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let key = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let sessions = self.sessions();
        if sessions.contains_key(&None) && !self.is_local(headers) {
            let message = "a server with no key answers no web page and no other host name; set RLHF_API_KEY";
            return Err(Refusal::new(403, "forbidden", message));
        }
        let found = sessions.get(&key.map(|(_, key)| sha256(key.trim()))).or(sessions.get(&None));
        found.cloned().ok_or_else(|| {
            Refusal::new(401, "invalid_api_key", "the API key is missing or wrong, or its episode is over")
        })
    }

    /// A page in a browser can reach a local port, from its own origin or by pointing its own name at this machine.
    fn is_local(&self, headers: &HeaderMap) -> bool {
        let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let host = text(header::HOST).unwrap_or("localhost");
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host().trim_matches(['[', ']']);
        let is_own = ["localhost", &self.host].iter().any(|own| own.eq_ignore_ascii_case(name));
        let is_loopback = name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        (is_own || is_loopback)
            && text(header::ORIGIN).is_none_or(|origin| origin.strip_prefix("http://") == Some(host))
    }

    fn describe(&self) -> Value {
        json!({"id": self.model, "object": "model", "created": self.started, "owned_by": "rlhf"})
    }

    fn begin(&self, Session { service, recording }: &Session, ask: Ask) -> Result<Answer, Refusal> {
        static OVERRULED: Once = Once::new();
        let Some(recording) = recording else {
            let full =
                |_| Refusal::new(429, "queue_full", format!("{MOST_RESPONSES} responses are under way; try again"));
            let permit = self.room.clone().try_acquire_many_owned(ask.streams.len() as u32).map_err(full)?;
            return service.start(ask, permit);
        };
        if ask.streams.len() > 1 {
            return Err(Refusal::invalid("n", "in an episode it must be 1; rollout.n sets the episodes of a row"));
        } else if ask.sampling != Some(service.sampling) || ask.penalties.is_some() {
            OVERRULED.call_once(|| {
                console::note("The agent's temperature, top_k, top_p and penalties give way to the run's own")
            });
        }
        service.record(ask, recording)
    }
}

async fn list_models(State(server): State<Arc<Server>>, headers: HeaderMap) -> Result<Json<Value>, Refusal> {
    server.session(&headers).map(|_| Json(json!({"object": "list", "data": [server.describe()]})))
}

async fn find_model(
    State(server): State<Arc<Server>>,
    Path(name): Path<String>,
    headers: HeaderMap,
) -> Result<Json<Value>, Refusal> {
    server.session(&headers)?;
    let is_it = name.trim_start_matches('/') == server.model.trim_start_matches('/');
    let missing = || Refusal::new(404, "model_not_found", format!("the only model is {}", server.model));
    is_it.then(|| Json(server.describe())).ok_or_else(missing)
}

async fn complete(State(server): State<Arc<Server>>, request: Request, is_chat: bool) -> Result<Response, Refusal> {
    let session = server.session(request.headers())?;
    // OpenAI's own clients count their retries here.
    let is_retry = request.headers().get("x-stainless-retry-count").is_some_and(|count| count != "0");
    let too_large =
        |_| Refusal::new(413, "body_too_large", format!("the body broke off, or has over {MOST_BODY_BYTES} bytes"));
    let body = to_bytes(request.into_body(), MOST_BODY_BYTES).await.map_err(too_large)?;

    let seed = [server.seed, server.requests.fetch_add(1, Ordering::Relaxed) + 1];
    let request::Request { asks, form } = request::read(&body, is_chat, session.service.sampling, seed)?;
    let answers =
        asks.into_iter().map(|ask| server.begin(&session, Ask { is_retry, ..ask })).collect::<Result<_, _>>()?;
    let response = response::Response::new(form, answers, &server.model, session.service.rules.tokenizer.clone());
    if !form.streams {
        return Ok(Json(response.whole().await?).into_response());
    }
    let next = async |response: Option<response::Response>| {
        let mut response = response?;
        let (data, rest) = match response.next_chunk().await {
            Ok(Some(chunk)) => (chunk.to_string(), Some(response)),
            Ok(None) => ("[DONE]".into(), None),
            Err(refusal) => (response::error(&refusal).to_string(), None),
        };
        Some((Ok::<_, Infallible>(Event::default().data(data)), rest))
    };
    Ok(Sse::new(stream::unfold(Some(response), next)).into_response())
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (StatusCode::from_u16(self.status).unwrap_or_default(), Json(response::error(&self))).into_response()
    }
}
