//! An episode's requests for the frozen starting model. They are counted and made deterministic, but not recorded.

use rlhf_data::stable_hash;
use rlhf_model::StreamKey;

use super::{MAX_EXTRA_REQUESTS, Recording, RecordingState};
use crate::error::ApiError;

pub struct UntrainedRequest {
    prompt_hash: u64,
    /// How many of the policy's turns had begun before this request.
    pub earlier_turns: usize,
}

impl Recording {
    /// Returns the key of the reply's random stream, and the reply's maximum length.
    pub(crate) fn begin_untrained_request(
        &self,
        prompt: &[u32],
        max_sequence_length: usize,
    ) -> Result<(StreamKey, usize), ApiError> {
        let RecordingState { turns, untrained_requests, limit_reached, .. } = &mut *self.state();
        let mut reject = |limit: String| Err(ApiError::too_long(limit_reached.get_or_insert(limit)));
        if untrained_requests.len() >= MAX_EXTRA_REQUESTS {
            return reject(format!("the episode has made its {MAX_EXTRA_REQUESTS} requests for the reference model"));
        }
        if prompt.len() >= max_sequence_length {
            return reject(format!("a prompt for the reference model fills its {max_sequence_length} tokens"));
        }
        let prompt_hash = stable_hash(prompt.iter().copied());
        let repeats = untrained_requests.iter().filter(|earlier| earlier.prompt_hash == prompt_hash).count();
        untrained_requests.push(UntrainedRequest { prompt_hash, earlier_turns: turns.len() });

        // The complement keeps this stream apart from that of the policy's reply to the same prompt.
        let mut key = self.key;
        key[3] ^= !prompt_hash.wrapping_add(repeats as u64);
        Ok((key, self.limits.max_response_length.min(max_sequence_length - prompt.len())))
    }
}
