//! Keeps recent responses of `/v1/responses`, for `previous_response_id` and item references.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use serde_json::{Value, json};

/// The oldest responses are forgotten when those of one API key take more than this.
const MAX_STORED_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct ResponseStore(Mutex<StoredResponses>);

#[derive(Default)]
struct StoredResponses {
    oldest_first: VecDeque<StoredResponse>,
    bytes: usize,
}

/// The items are kept as JSON text, which is many times smaller than parsed values.
struct StoredResponse {
    id: String,
    input: String,
    output: String,
}

impl StoredResponse {
    fn bytes(&self) -> usize {
        self.input.len() + self.output.len()
    }
}

impl ResponseStore {
    pub(super) fn insert(&self, id: &str, input: &[Value], output: &[Value]) {
        let response =
            StoredResponse { id: id.into(), input: json!(input).to_string(), output: json!(output).to_string() };
        let mut stored = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        stored.bytes += response.bytes();
        stored.oldest_first.push_back(response);
        while stored.bytes > MAX_STORED_BYTES
            && let Some(oldest) = stored.oldest_first.pop_front()
        {
            stored.bytes -= oldest.bytes();
        }
    }

    /// Returns the input items of a response, including those of the responses that it continued.
    pub(super) fn input(&self, id: &str) -> Option<Vec<Value>> {
        self.items(id, |response| &response.input)
    }

    pub(super) fn output(&self, id: &str) -> Option<Vec<Value>> {
        self.items(id, |response| &response.output)
    }

    fn items(&self, id: &str, part: fn(&StoredResponse) -> &String) -> Option<Vec<Value>> {
        let stored = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        serde_json::from_str(part(stored.oldest_first.iter().rfind(|response| response.id == id)?)).ok()
    }
}
