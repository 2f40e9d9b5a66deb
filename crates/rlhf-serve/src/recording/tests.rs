use std::path::Path;

use rlhf_data::{Conversation, ParsedTurn};
use rlhf_model::SampledToken;
use serde_json::{Map, Value};

use super::*;

const ROW_PROMPT: [u32; 2] = [1, 2];
const EPISODE_KEY: StreamKey = [5, 6, 7, 8];
const LIMITS: EpisodeLimits = EpisodeLimits {
    max_prompt_length: 4,
    max_response_length: 8,
    max_sequence_length: 12,
    max_turns: 4,
    allows_concurrent_requests: false,
};

/// Plays the client and the model of one episode. Prompts are token ids, so the tests do not depend on the tokenizer.
struct TestEpisode {
    recording: Arc<Recording>,
    tokenizer: Tokenizer,
}

impl TestEpisode {
    fn new(limits: EpisodeLimits) -> Self {
        let model = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/reference/models/qwen2");
        let example = Example { prompt: ROW_PROMPT.into(), ..Example::default() };
        Self {
            recording: Recording::new(example.into(), EPISODE_KEY, limits),
            tokenizer: Tokenizer::load(&model, &Map::new()).unwrap(),
        }
    }

    fn request(&self, prompt: &[u32]) -> Result<PendingTurn, ApiError> {
        self.recording
            .begin_turn(&CompletionRequest::new(PromptInput::Ids(prompt.into()), EPISODE_KEY), &self.tokenizer)
    }

    /// Makes a request and delivers `reply` for it. Returns the turn's stream key.
    fn exchange(&self, prompt: &[u32], reply: &[u32]) -> StreamKey {
        let turn = self.request(prompt).unwrap();
        let key = turn.key;
        let sampled = |&token: &u32| SampledToken { token, stats: Default::default(), drawn_log_prob: 0.0 };
        turn.deliver(Reply {
            tokens: reply.iter().map(sampled).collect(),
            finish: FinishReason::EndToken,
            stop_string: None,
            parsed: ParsedTurn::default(),
            message: Value::Null,
        });
        key
    }

    fn sequences(&self) -> Vec<RecordedSequence> {
        self.recording.finish(&mut Conversation::default())
    }
}

fn token_ids(sequence: &RecordedSequence) -> Vec<u32> {
    sequence.tokens.iter().map(|(id, _)| *id).collect()
}

fn trained_ids(sequence: &RecordedSequence) -> Vec<u32> {
    sequence.tokens.iter().filter(|(_, record)| record.is_some()).map(|(id, _)| *id).collect()
}

#[test]
fn a_continued_turn_extends_one_sequence_and_only_replies_are_trained_on() {
    let episode = TestEpisode::new(LIMITS);
    episode.exchange(&[1, 2], &[10, 11]);
    episode.exchange(&[1, 2, 10, 11, 3], &[12]);

    let sequences = episode.sequences();
    assert_eq!(sequences.len(), 1);
    assert_eq!(sequences[0].prompt, [1, 2]);
    assert_eq!(token_ids(&sequences[0]), [10, 11, 3, 12]);
    assert_eq!(trained_ids(&sequences[0]), [10, 11, 12]);
    assert!(!sequences[0].truncated);
}

#[test]
fn a_rewritten_history_starts_a_new_sequence() {
    let episode = TestEpisode::new(LIMITS);
    episode.exchange(&[1, 2], &[10, 11]);
    episode.exchange(&[1, 2, 10, 3], &[12]);

    let sequences = episode.sequences();
    assert_eq!(sequences.len(), 2);
    assert_eq!(sequences[1].prompt, [1, 2, 10, 3]);
    assert_eq!(token_ids(&sequences[1]), [12]);
}

#[test]
fn a_turn_that_two_branches_share_is_trained_on_once() {
    let episode = TestEpisode::new(LIMITS);
    episode.exchange(&[1, 2], &[10]);
    episode.exchange(&[1, 2, 10, 3], &[11]);
    episode.exchange(&[1, 2, 10, 4], &[12]);

    let sequences = episode.sequences();
    assert_eq!(trained_ids(&sequences[0]), [10, 11]);
    assert_eq!(token_ids(&sequences[1]), [10, 4, 12]);
    assert_eq!(trained_ids(&sequences[1]), [12]);
}

#[test]
fn only_the_first_sample_of_the_rows_prompt_uses_the_episodes_key() {
    let episode = TestEpisode::new(LIMITS);
    assert_eq!(episode.exchange(&ROW_PROMPT, &[10]), EPISODE_KEY);
    assert_ne!(episode.exchange(&ROW_PROMPT, &[11]), EPISODE_KEY);
    assert_ne!(episode.exchange(&[3], &[12]), EPISODE_KEY);
}

#[test]
fn stream_keys_do_not_depend_on_the_order_of_requests() {
    let episode = TestEpisode::new(LIMITS);
    let key_when_first = episode.exchange(&[3], &[10]);

    let reordered = TestEpisode::new(LIMITS);
    reordered.exchange(&[4], &[11]);
    assert_eq!(reordered.exchange(&[3], &[10]), key_when_first);
}

#[test]
fn a_retry_replaces_the_earlier_attempt_and_reuses_its_key() {
    let episode = TestEpisode::new(LIMITS);
    let key = episode.exchange(&[3], &[10]);

    let request =
        CompletionRequest { is_retry: true, ..CompletionRequest::new(PromptInput::Ids(vec![3]), EPISODE_KEY) };

    let retry = episode.recording.begin_turn(&request, &episode.tokenizer).unwrap();
    assert_eq!(retry.key, key);
    assert!(episode.sequences().is_empty());
}

#[test]
fn an_abandoned_request_does_not_count_as_a_turn() {
    let episode = TestEpisode::new(EpisodeLimits { max_turns: 1, ..LIMITS });
    drop(episode.request(&[1, 2]).unwrap());
    assert!(episode.request(&[1, 2]).is_ok());
}

#[test]
fn tool_results_count_against_the_response_length() {
    let episode = TestEpisode::new(LIMITS);
    episode.exchange(&[1, 2], &[10, 11]);
    let turn = episode.request(&[1, 2, 10, 11, 3, 4, 5]).unwrap();
    assert_eq!(turn.token_budget, LIMITS.max_response_length - 5);
}

#[test]
fn a_request_past_the_turn_limit_is_rejected_and_truncates_the_episode() {
    let episode = TestEpisode::new(EpisodeLimits { max_turns: 1, ..LIMITS });
    episode.exchange(&[1, 2], &[10]);

    let error = episode.request(&[1, 2, 10, 3]).err().unwrap();
    assert_eq!(error.code, ApiError::CONTEXT_LENGTH_EXCEEDED);
    assert!(error.message.contains("rollout.max_turns"));
    assert!(episode.sequences()[0].truncated);
}
