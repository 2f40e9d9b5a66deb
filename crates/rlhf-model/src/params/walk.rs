//! Walks over the blocks. Ranks that gather weights from each other, or that hold each other's experts, must walk in
//! step. So a rank that has run out of work makes idle passes for as long as any other has real ones.

use anyhow::Result;
use rlhf_core::Sharded;

use crate::params::Params;
use crate::params::gradients::Gradients;
use crate::params::working::Held;
use crate::precedence::give_way;

/// What stays whole on a rank from pass to pass, though it is sharded. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Hold {
    Nothing,
    /// They are then reduced once for each optimizer step.
    Gradients,
    /// They are then gathered once for each, and once to score a batch.
    Weights,
}

/// What a rank is about to do. Ranks that walk in step all follow the greatest.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Activity {
    Done,
    /// It has no work now, and may yet get some.
    Waiting,
    /// A decoding step of so many rows that all-gathers them for the experts, which no other pass can stand in for.
    Decoding(usize),
    Passing,
}

impl Activity {
    fn code(self) -> usize {
        match self {
            Self::Done => 0,
            Self::Waiting => 1,
            Self::Decoding(rows) => 2 + rows,
            Self::Passing => usize::MAX,
        }
    }

    fn of_code(code: usize) -> Self {
        match code {
            0 => Self::Done,
            1 => Self::Waiting,
            usize::MAX => Self::Passing,
            _ => Self::Decoding(code - 2),
        }
    }
}

/// An idle pass, which goes backwards too if there are sums to add to.
pub(crate) type Idle<'a> = &'a dyn Fn(Option<&Gradients>) -> Result<()>;

impl Params {
    pub fn together<T>(&self, work: impl FnOnce() -> Result<T>, idle: Idle) -> Result<T> {
        let _held = self.hold_for_passes()?;
        let result = work()?;
        while self.keep_step(Activity::Done, idle)? != Activity::Done {}
        Ok(result)
    }

    /// Before each pass within [`together`](Self::together).
    pub fn announce_pass(&self) -> Result<()> {
        self.keep_step(Activity::Passing, &|_| Ok(())).map(drop)
    }

    /// Gives the activity of the busiest rank that needs this one. If that is a pass, and this rank has none, it has
    /// made an idle one.
    pub fn keep_step(&self, own: Activity, idle: Idle) -> Result<Activity> {
        if !self.walks_in_step(false) {
            return Ok(own);
        }
        let busiest = Activity::of_code(self.ranks.lockstep.max(own.code())?);
        if busiest == Activity::Passing && own != Activity::Passing {
            idle(None)?;
        }
        Ok(busiest)
    }

    pub fn accumulate(
        &self,
        passes: usize,
        mut pass: impl FnMut(usize, &Gradients) -> Result<()>,
        idle: Idle,
    ) -> Result<Gradients> {
        let mut sums = Gradients::for_ranks(self)?;
        let held = self.hold_for_passes()?;
        sums.open(self, self.outer_unit())?;
        // The last pass sends the gradients, so there must be one.
        let count = if self.walks_in_step(true) { self.ranks.lockstep.max(passes)? } else { passes }.max(1);
        for at in 0..count {
            sums.is_last_pass.set(at + 1 == count);
            if at < passes { pass(at, &sums) } else { idle(Some(&sums)) }?;
        }
        drop(held);
        sums.finish(self).map(|()| sums)
    }

    fn hold_for_passes(&self) -> Result<Vec<Held<'_>>> {
        let mut held = self.hold_blocks(self.hold == Hold::Weights && self.divides(Sharded::Parameters))?;
        held.push(self.hold(self.outer_unit(), None)?);
        Ok(held)
    }

    pub fn spreads_experts(&self) -> bool {
        self.places.iter().any(|place| place.split.experts.is_some())
    }

    /// Whether a decoding step all-gathers every rank's rows for the experts. Its sizes are then fixed, so that a GPU
    /// replays it as one graph. The CPU sends each row only to its experts, which keeps a token's bits.
    pub fn gathers_rows_for_experts(&self) -> bool {
        self.kernels.gpu().is_some() && self.ranks.experts.size() > 1 && self.spreads_experts()
    }

    fn walks_in_step(&self, backwards: bool) -> bool {
        let gathers = self.divides(Sharded::Parameters) && !self.holds_blocks();
        let scatters = backwards && self.divides(Sharded::Gradients) && self.hold == Hold::Nothing;
        gathers || scatters || (self.ranks.experts.size() > 1 && self.spreads_experts())
    }

    /// Visits each block with its weights whole: forwards, or with `sums` to add to, backwards.
    pub fn walk(&self, sums: Option<&Gradients>, mut visit: impl FnMut(usize) -> Result<()>) -> Result<()> {
        let layers = self.outer_unit();
        let layer_at = |turn: usize| (turn < layers).then(|| if sums.is_some() { layers - 1 - turn } else { turn });
        for (turn, layer) in (0..).map_while(layer_at).enumerate() {
            if !self.is_replica {
                give_way();
            }
            let _held = self.hold(layer, layer_at(turn + 1))?;
            sums.map_or(Ok(()), |sums| sums.open(self, layer))?;
            visit(layer)?;
            sums.map_or(Ok(()), |sums| sums.close(self, layer))?;
        }
        Ok(())
    }
}
