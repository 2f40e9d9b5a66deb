//! What the engine does with a step's logits besides sampling from them: masks, penalties, and the most likely tokens.

use std::sync::Arc;

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{SampleRequest, SampledToken, TokenMask, TopRequest};

use crate::engine::Engine;
use crate::engine::mirror::Command;
use crate::engine::penalties::Penalties;
use crate::engine::request::{Alternatives, DecodingParams, RequestId, ResponseId};
use crate::model::Model;

impl Engine {
    pub(super) fn set_penalties(&mut self, request: RequestId, penalties: &Arc<Penalties>) {
        for (_, response) in self.scheduler.waiting.range_mut((request, 0)..(request + 1, 0)) {
            response.penalties = Some(penalties.clone());
        }
    }

    /// Restricts a response's next token. Once a response has a mask, it needs a new one after every token.
    pub(super) fn set_mask(&mut self, id: ResponseId, mask: TokenMask) {
        self.queue_command(|| Command::SetMask(id, mask.clone()));
        let scheduler = &mut self.scheduler;
        if let Some(response) = scheduler.running.get_mut(&id).or_else(|| scheduler.waiting.get_mut(&id)) {
            response.mask = Some(mask);
        }
    }

    fn mask_of(&self, id: &ResponseId) -> Option<&TokenMask> {
        self.scheduler.running.get(id)?.mask.as_ref()
    }

    pub(super) fn has_masks(&self, ids: &[ResponseId]) -> bool {
        ids.iter().any(|id| self.mask_of(id).is_some())
    }

    /// Masks `logits`, which has a row for each response.
    pub(super) fn apply_masks(&self, model: &Model, logits: &Tensor, ids: &[ResponseId]) -> Result<()> {
        if self.has_masks(ids) {
            model.kernels().mask_logits(logits, &Vec::from_iter(ids.iter().map(|id| self.mask_of(id))))?;
        }
        Ok(())
    }

    /// Replaces the tokens of the responses that have masks, because the decode step sampled them before the masks were
    /// applied.
    pub(super) fn resample_masked(
        &self,
        model: &Model,
        logits: &Tensor,
        ids: &[ResponseId],
        draws: &[SampleRequest],
        tokens: &mut [SampledToken],
    ) -> Result<()> {
        let masked = Vec::from_iter(draws.iter().copied().filter(|draw| self.mask_of(&ids[draw.row]).is_some()));
        if !masked.is_empty() {
            for (draw, token) in masked.iter().zip(model.kernels().sample(logits, &masked)?) {
                tokens[draw.row] = token;
            }
        }
        Ok(())
    }

    /// Replaces the tokens of the responses that have penalties, by sampling them again on the host.
    pub(super) fn apply_penalties(
        &self,
        logits: &Tensor,
        ids: &[ResponseId],
        draws: &[SampleRequest],
        tokens: &mut [SampledToken],
    ) -> Result<()> {
        for ((id, &draw), token) in ids.iter().zip(draws).zip(tokens) {
            if let Some(response) = self.scheduler.running.get(id)
                && let Some(penalties) = &response.penalties
            {
                *token = penalties.sample(logits, draw, &response.prompt, &response.tokens)?;
            }
        }
        Ok(())
    }

    /// The most likely tokens for each response, from its row of `logits`. The host waits for a GPU only if some
    /// response asks for them.
    pub(super) fn alternatives(
        &self,
        model: &Model,
        logits: &Tensor,
        ids: &[ResponseId],
        rows: impl Iterator<Item = usize>,
    ) -> Result<Vec<Alternatives>> {
        let mut requests = Vec::new();
        let mut requesters = Vec::new();
        for (index, (id, row)) in ids.iter().zip(rows).enumerate() {
            let Some(response) = self.scheduler.running.get(id) else { continue };
            let DecodingParams { alternatives: count, sampling, .. } = response.decoding;
            if count > 0 {
                requests.push(TopRequest { row, temperature: sampling.stats_temperature(), count });
                requesters.push(index);
            }
        }
        let mut alternatives = vec![Alternatives::new(); ids.len()];
        for (index, top) in requesters.into_iter().zip(model.kernels().top_tokens(logits, &requests)?) {
            alternatives[index] = top;
        }
        Ok(alternatives)
    }
}
