//! Walks over the blocks. Ranks that share weights must walk in step, so they agree on each walk's direction, and a
//! rank that has run out of work follows the others' walks.

use anyhow::Result;
use rlhf_core::Sharded;

use crate::params::Params;
use crate::params::gradients::Gradients;

impl Params {
    pub fn together<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _outer = self.hold(self.outer_unit(), None)?;
        let result = work()?;
        self.follow_others(None)?;
        Ok(result)
    }

    pub fn accumulate(
        &self,
        passes: usize,
        mut pass: impl FnMut(usize, &Gradients) -> Result<()>,
    ) -> Result<Gradients> {
        let (sums, held) = (Gradients::for_ranks(self)?, self.hold(self.outer_unit(), None)?);
        sums.open(self, self.outer_unit())?;
        for at in 0..passes {
            sums.is_last_pass.set(at + 1 == passes);
            pass(at, &sums)?;
        }
        sums.is_last_pass.set(true);
        if passes == 0 && !self.ranks.divides(Sharded::Gradients) {
            self.walk(Some(&sums), |_| Ok(()))?;
        }
        self.follow_others(Some(&sums))?;
        drop(held);
        sums.finish(self).map(|()| sums)
    }

    /// Visits each block with its weights whole: forwards, or with `sums` to add to, backwards.
    pub fn walk(&self, sums: Option<&Gradients>, visit: impl FnMut(usize) -> Result<()>) -> Result<()> {
        self.agree_direction(sums, if sums.is_some() { BACKWARDS } else { FORWARDS })?;
        self.visit_blocks(sums, visit)
    }

    fn follow_others(&self, sums: Option<&Gradients>) -> Result<()> {
        while let direction @ (FORWARDS | BACKWARDS) = self.agree_direction(sums, DONE)? {
            self.visit_blocks(sums.filter(|_| direction == BACKWARDS), |_| Ok(()))?;
        }
        Ok(())
    }

    /// The direction in which any rank is about to walk, if a walk involves the others.
    fn agree_direction(&self, sums: Option<&Gradients>, direction: usize) -> Result<usize> {
        let gathers = self.ranks.divides(Sharded::Parameters) && !self.holds_blocks();
        let scatters = sums.is_some() && self.ranks.divides(Sharded::Gradients);
        if gathers || scatters { self.ranks.shards.max(direction) } else { Ok(direction) }
    }

    fn visit_blocks(&self, sums: Option<&Gradients>, mut visit: impl FnMut(usize) -> Result<()>) -> Result<()> {
        let layers = self.outer_unit();
        let layer_at = |turn: usize| (turn < layers).then(|| if sums.is_some() { layers - 1 - turn } else { turn });
        for (turn, layer) in (0..).map_while(layer_at).enumerate() {
            let _held = self.hold(layer, layer_at(turn + 1))?;
            sums.map_or(Ok(()), |sums| sums.open(self, layer))?;
            visit(layer)?;
            sums.map_or(Ok(()), |sums| sums.close(self, layer))?;
        }
        Ok(())
    }
}

const DONE: usize = 0;
const FORWARDS: usize = 1;
const BACKWARDS: usize = 2;
