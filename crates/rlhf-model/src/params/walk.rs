//! The loops over blocks and over micro-batches, which keep the ranks in lockstep.
//!
//! Ranks that all-gather each other's weights, or that hold each other's experts, must run the same collectives in the
//! same order. So a rank that has run out of work runs dummy micro-batches for as long as any other has real ones.

use anyhow::Result;
use rlhf_core::Sharded;

use crate::params::ParamStore;
use crate::params::gradients::Gradients;
use crate::params::working::UnitGuard;
use crate::precedence::yield_to_sampler;

/// What a rank keeps unsharded from one micro-batch to the next, to trade memory for communication. Each variant
/// includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Hold {
    Nothing,
    /// The gradients, which are then reduced once for each optimizer step.
    Gradients,
    /// The weights too, which are then all-gathered once for each optimizer step, and once to score a batch.
    Weights,
}

/// What a rank is about to do. Ranks in lockstep all follow the one whose activity comes last in this list.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Activity {
    /// The rank has finished its work.
    Done,
    /// The rank has no work now, but may get some.
    Waiting,
    /// A decode step with this many rows, which it all-gathers for the experts. A dummy micro-batch cannot match its
    /// collectives.
    Decoding(usize),
    /// A forward pass over a micro-batch.
    Forward,
}

impl Activity {
    /// Encodes the activity as a number, so that the maximum over the ranks is the one to follow.
    fn code(self) -> usize {
        match self {
            Self::Done => 0,
            Self::Waiting => 1,
            Self::Decoding(rows) => 2 + rows,
            Self::Forward => usize::MAX,
        }
    }

    fn from_code(code: usize) -> Self {
        match code {
            0 => Self::Done,
            1 => Self::Waiting,
            usize::MAX => Self::Forward,
            _ => Self::Decoding(code - 2),
        }
    }
}

/// Runs a dummy micro-batch. It includes the backward pass if it is given gradients to add to.
pub(crate) type DummyPass<'a> = &'a dyn Fn(Option<&Gradients>) -> Result<()>;

impl ParamStore {
    /// Runs `work`, and then runs dummy micro-batches until every other rank has finished too.
    pub fn in_lockstep<T>(&self, work: impl FnOnce() -> Result<T>, dummy_pass: DummyPass) -> Result<T> {
        let _held = self.hold_across_micro_batches()?;
        let result = work()?;
        while self.sync_activity(Activity::Done, dummy_pass)? != Activity::Done {}
        Ok(result)
    }

    /// Tells the other ranks that a forward pass follows. Call it before each one within
    /// [`in_lockstep`](Self::in_lockstep).
    pub fn announce_pass(&self) -> Result<()> {
        self.sync_activity(Activity::Forward, &|_| Ok(()))?;
        Ok(())
    }

    /// Returns the activity of the busiest rank that depends on this one. If that is a forward pass and this rank has
    /// none to run, it first runs a dummy one.
    pub fn sync_activity(&self, activity: Activity, dummy_pass: DummyPass) -> Result<Activity> {
        if !self.needs_lockstep(false) {
            return Ok(activity);
        }
        let busiest = Activity::from_code(self.ranks.lockstep.all_reduce_max(activity.code())?);
        if busiest == Activity::Forward && activity != Activity::Forward {
            dummy_pass(None)?;
        }
        Ok(busiest)
    }

    /// Calls `backward` for each of this rank's micro-batches, and returns the gradients summed over all ranks.
    pub fn accumulate(
        &self,
        micro_batches: usize,
        mut backward: impl FnMut(usize, &Gradients) -> Result<()>,
        dummy_pass: DummyPass,
    ) -> Result<Gradients> {
        let mut grads = Gradients::for_ranks(self)?;
        let held = self.hold_across_micro_batches()?;
        grads.begin_unit(self, self.outer_unit())?;
        let count =
            if self.needs_lockstep(true) { self.ranks.lockstep.all_reduce_max(micro_batches)? } else { micro_batches };
        // The last micro-batch starts the reduction, so there must be at least one.
        let count = count.max(1);
        for index in 0..count {
            grads.is_last_micro_batch.set(index + 1 == count);
            if index < micro_batches {
                backward(index, &grads)?;
            } else {
                dummy_pass(Some(&grads))?;
            }
        }
        drop(held);
        grads.finish(self)?;
        Ok(grads)
    }

    fn hold_across_micro_batches(&self) -> Result<Vec<UnitGuard<'_>>> {
        let mut held = self.hold_blocks(self.hold == Hold::Weights && self.is_sharded(Sharded::Parameters))?;
        held.push(self.hold(self.outer_unit(), None)?);
        Ok(held)
    }

    pub fn has_expert_parallelism(&self) -> bool {
        self.places.iter().any(|place| place.split.experts.is_some())
    }

    /// Whether a decode step all-gathers every rank's rows for the experts. Its sizes are then fixed, so a GPU can
    /// replay it as one CUDA graph. The CPU uses an all-to-all instead, which keeps each token's result bit-identical
    /// to the trainer's.
    pub fn gathers_rows_for_experts(&self) -> bool {
        self.kernels.gpu().is_some() && self.ranks.experts.size() > 1 && self.has_expert_parallelism()
    }

    /// Whether a forward pass, or a forward and backward pass, has collectives with ranks that have other
    /// micro-batches.
    fn needs_lockstep(&self, with_backward: bool) -> bool {
        let gathers = self.is_sharded(Sharded::Parameters) && !self.holds_blocks();
        let scatters = with_backward && self.is_sharded(Sharded::Gradients) && self.hold == Hold::Nothing;
        gathers || scatters || (self.ranks.experts.size() > 1 && self.has_expert_parallelism())
    }

    /// Visits each block while its weights are unsharded and on the device. With `grads`, it is a backward pass: the
    /// order is reversed, and each block's gradients are reduced after its visit.
    pub fn for_each_block(&self, grads: Option<&Gradients>, mut visit: impl FnMut(usize) -> Result<()>) -> Result<()> {
        let layers = self.outer_unit();
        let layer_at = |turn: usize| if grads.is_some() { layers - 1 - turn } else { turn };
        for turn in 0..layers {
            if !self.is_replica {
                yield_to_sampler();
            }
            let layer = layer_at(turn);
            let next = (turn + 1 < layers).then(|| layer_at(turn + 1));
            let _held = self.hold(layer, next)?;
            if let Some(grads) = grads {
                grads.begin_unit(self, layer)?;
            }
            visit(layer)?;
            if let Some(grads) = grads {
                grads.end_unit(self, layer)?;
            }
        }
        Ok(())
    }
}
