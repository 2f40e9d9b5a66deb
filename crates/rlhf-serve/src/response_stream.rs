//! Receives a request's responses from the engine, one token at a time.

use rlhf_model::PromptLogProbs;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;

use crate::error::ApiError;
use crate::generator::TokenEvent;
use crate::recording::PendingTurn;
use crate::reply::{Detokenizer, PartialReply, Reply};

/// The responses to one request. Dropping the stream cancels those that have not finished.
pub struct ResponseStream {
    pub(crate) prompt: Vec<u32>,
    /// How many of the prompt's tokens were found in the prefix cache.
    pub(crate) cached_tokens: usize,
    /// The tokens of each response so far.
    pub(crate) responses: Vec<PartialReply>,
    /// An entry for each prompt token after the first, if they were requested. It is empty until the first update.
    pub(crate) prompt_log_probs: PromptLogProbs,
    pending_prompt_log_probs: Option<oneshot::Receiver<PromptLogProbs>>,
    detokenizer: Detokenizer,
    unfinished: usize,
    events: UnboundedReceiver<TokenEvent>,
    /// The turn of an episode that the reply is recorded as.
    turn: Option<PendingTurn>,
}

/// What one new token adds to one response.
pub struct ResponseDelta {
    /// Which of the request's responses the token belongs to.
    pub index: usize,
    /// The new content. With a response's last token, this is all the content that has not been returned yet.
    pub text: String,
    /// The same for the reasoning, if that is separated from the content.
    pub reasoning: String,
    /// The whole reply, if this token finished it.
    pub reply: Option<Reply>,
}

impl ResponseStream {
    pub(crate) fn new(
        prompt: Vec<u32>,
        response_count: usize,
        detokenizer: Detokenizer,
        events: UnboundedReceiver<TokenEvent>,
        pending_prompt_log_probs: Option<oneshot::Receiver<PromptLogProbs>>,
    ) -> Self {
        Self {
            prompt,
            cached_tokens: 0,
            responses: std::iter::repeat_with(PartialReply::default).take(response_count).collect(),
            prompt_log_probs: Vec::new(),
            pending_prompt_log_probs,
            detokenizer,
            unfinished: response_count,
            events,
            turn: None,
        }
    }

    pub(crate) fn recorded_as(self, turn: PendingTurn) -> Self {
        Self { turn: Some(turn), ..self }
    }

    /// Returns about how many tokens a part of a reply had, by tokenizing it again.
    pub(crate) fn count_tokens(&self, text: &str) -> usize {
        self.detokenizer.tokenizer.encode(text).map_or(0, |tokens| tokens.len())
    }

    /// Waits for the next token of any response. Returns `None` once every response has finished.
    pub async fn next(&mut self) -> Result<Option<ResponseDelta>, ApiError> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let engine_stopped = || ApiError::new(503, "unavailable", "the model has stopped");
        if let Some(receiver) = self.pending_prompt_log_probs.take() {
            self.prompt_log_probs = receiver.await.map_err(|_| engine_stopped())?;
        }
        let TokenEvent { event, finish, failure } = self.events.recv().await.ok_or_else(engine_stopped)?;
        if let Some(reason) = failure {
            return Err(ApiError::new(
                400,
                "invalid_value",
                format!("the reply cannot be held to its schema: {reason}"),
            ));
        }
        let (_, index) = event.id;
        let response = &mut self.responses[index];
        response.tokens.push(event.sampled);
        response.top_log_probs.push(event.alternatives);
        if index == 0 {
            self.cached_tokens = event.cached_tokens;
        }
        let Some(finish) = finish else {
            let settled = self.detokenizer.settled_text(response);
            let (reasoning, text) = response.take_unsent(&settled);
            return Ok(Some(ResponseDelta { index, text, reasoning, reply: None }));
        };

        let reply = self.detokenizer.finish(response, finish);
        let reply = reply.map_err(|error| ApiError::new(500, "server_error", error))?;
        let (reasoning, text) = response.take_unsent(&reply.parsed);
        if let Some(turn) = self.turn.take() {
            turn.wait_for_concurrent_requests(reply.tokens.len()).await;
            turn.deliver(reply.clone());
        }
        self.unfinished -= 1;
        Ok(Some(ResponseDelta { index, text, reasoning, reply: Some(reply) }))
    }

    /// Waits until every response has finished, and returns the replies in order.
    pub async fn replies(&mut self) -> Result<Vec<Reply>, ApiError> {
        let mut replies = vec![None; self.responses.len()];
        while let Some(update) = self.next().await? {
            replies[update.index] = update.reply;
        }
        Ok(replies.into_iter().flatten().collect())
    }
}
