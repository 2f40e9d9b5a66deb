//! Writes a response as a list of items: its reasoning, its text and its tool calls. In a stream, each item starts,
//! grows and ends before the next one starts.

use serde_json::Value;

use super::{Params, RequestContext, ServerEvent, WireFormat};
use crate::error::ApiError;
use crate::reply::Reply;
use crate::request::CompletionRequest;
use crate::response_stream::{ResponseDelta, ResponseStream};

#[derive(PartialEq)]
pub enum ItemKind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

pub struct Item {
    /// The item's position in the response.
    pub index: usize,
    pub kind: ItemKind,
    /// The text so far. For a call, this is its arguments as JSON.
    pub text: String,
}

/// A format that answers with items. Each event is a JSON object, whose `type` is also the event's name.
pub trait ItemFormat: Sized + Send + 'static {
    fn parse(params: &mut Params, context: RequestContext) -> Result<(CompletionRequest, Self), ApiError>;

    /// Returns the events before the first item.
    fn start_events(&self, stream: &ResponseStream) -> Vec<Value>;

    /// Returns the events that start an item, which is still empty.
    fn item_start_events(&self, item: &Item) -> Vec<Value>;

    fn item_delta_event(&self, item: &Item, delta: &str) -> Value;

    fn item_end_events(&self, item: &Item) -> Vec<Value>;

    /// Returns the whole response. It is called once, whether or not the response is streamed.
    fn finish(&mut self, items: &[Item], reply: &Reply, stream: &ResponseStream) -> Value;

    /// Returns the events after the last item, given the whole response.
    fn end_events(&self, body: &Value) -> Vec<Value>;

    fn error_body(error: &ApiError) -> Value;

    fn error_event(error: &ApiError) -> Value;

    /// The field in which each event is numbered, if the format has one.
    const EVENT_NUMBER_FIELD: Option<&str>;
}

pub struct ItemWriter<F> {
    format: F,
    items: Vec<Item>,
    /// The events that have not been sent.
    events: Vec<Value>,
    sent_events: usize,
    /// The whole response, once it has finished.
    body: Value,
}

impl<F: ItemFormat> WireFormat for ItemWriter<F> {
    fn parse(params: &mut Params, context: RequestContext) -> Result<(Vec<CompletionRequest>, Self), ApiError> {
        let (request, format) = F::parse(params, context)?;
        let writer = Self { format, items: Vec::new(), events: Vec::new(), sent_events: 0, body: Value::Null };
        Ok((vec![CompletionRequest { separates_reasoning: true, ..request }], writer))
    }

    async fn into_body(mut self, mut streams: Vec<ResponseStream>) -> Result<Value, ApiError> {
        while let Some(delta) = streams[0].next().await? {
            self.add(delta, &streams[0]);
        }
        Ok(self.body)
    }

    async fn next_events(&mut self, streams: &mut [ResponseStream]) -> Result<Option<Vec<ServerEvent>>, ApiError> {
        let stream = &mut streams[0];
        if self.sent_events == 0 {
            self.events = self.format.start_events(stream);
        } else {
            let Some(delta) = stream.next().await? else { return Ok(None) };
            self.add(delta, stream);
        }
        let events = std::mem::take(&mut self.events);
        Ok(Some(events.into_iter().map(|event| self.number_event(event)).collect()))
    }

    fn error_body(error: &ApiError) -> Value {
        F::error_body(error)
    }

    fn error_event(&mut self, error: &ApiError) -> ServerEvent {
        self.number_event(F::error_event(error))
    }
}

impl<F: ItemFormat> ItemWriter<F> {
    fn add(&mut self, delta: ResponseDelta, stream: &ResponseStream) {
        for (kind, text) in [(ItemKind::Reasoning, &delta.reasoning), (ItemKind::Text, &delta.text)] {
            if !text.is_empty() {
                self.append(kind, text);
            }
        }
        let Some(reply) = delta.reply else { return };
        let message_calls = reply.message["tool_calls"].as_array().into_iter().flatten();
        for (call, message_call) in reply.parsed.calls.iter().flatten().zip(message_calls) {
            let id = message_call["id"].as_str().unwrap_or_default().into();
            self.append(ItemKind::Call { id, name: call.name.clone() }, &call.arguments_json);
        }
        // Clients expect an answer, even an empty one.
        if self.items.iter().all(|item| item.kind == ItemKind::Reasoning) {
            self.append(ItemKind::Text, "");
        }
        self.end_item();
        self.body = self.format.finish(&self.items, &reply, stream);
        self.events.extend(self.format.end_events(&self.body));
    }

    /// Adds text to the last item, or to a new one if that is of another kind.
    fn append(&mut self, kind: ItemKind, text: &str) {
        if self.items.last().is_none_or(|last| last.kind != kind) {
            self.end_item();
            let item = Item { index: self.items.len(), kind, text: String::new() };
            self.events.extend(self.format.item_start_events(&item));
            self.items.push(item);
        }
        if let Some(item) = self.items.last_mut() {
            item.text += text;
            self.events.push(self.format.item_delta_event(item, text));
        }
    }

    fn end_item(&mut self) {
        if let Some(item) = self.items.last() {
            self.events.extend(self.format.item_end_events(item));
        }
    }

    fn number_event(&mut self, mut event: Value) -> ServerEvent {
        if let Some(field) = F::EVENT_NUMBER_FIELD {
            event[field] = self.sent_events.into();
        }
        self.sent_events += 1;
        ServerEvent { name: event["type"].as_str().map(String::from), data: event.to_string() }
    }
}
