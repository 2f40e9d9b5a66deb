//! The host's side of a parallelism strategy's calls. Each result is validated before any rank acts on it.

use anyhow::{Result, ensure};
use rlhf_core::{Cluster, Plan, Work, abi};

use crate::Instance;
use crate::canary::CanaryBuffer;

impl Instance {
    /// Returns `plan` as edited by this strategy.
    pub fn plan(&mut self, cluster: &Cluster, plan: Plan) -> Result<Plan> {
        let Some(function) = self.descriptor().table.plan else { return Ok(plan) };
        let mut raw = abi::Cluster::default();
        let mut refined = abi::Plan::default();
        raw.ranks = cluster.ranks;
        raw.ranks_per_node = cluster.ranks_per_node;
        raw.memory_bytes = cluster.memory_bytes;
        raw.query_heads = cluster.query_heads;
        raw.key_heads = cluster.key_heads;
        raw.experts = cluster.experts;
        raw.block_count = cluster.block_bytes.len();
        raw.block_bytes = cluster.block_bytes.as_ptr();
        plan.write_to(&mut refined);
        // SAFETY: both pointers are to locals, and `block_bytes` has its stated length.
        self.call(|this, host| unsafe { function(this, host, &raw, &mut refined) })?;

        let plan = Plan::from_raw(&refined)
            .ok_or_else(|| self.failure("it chose a sharding stage that this version of rlhf does not know"))?;
        let ranks = cluster.ranks;
        for (what, size) in [
            ("shards", plan.shard_ranks),
            ("splits sequences", plan.sequence_ranks),
            ("splits matrices", plan.tensor_ranks),
            ("spreads experts", plan.expert_ranks),
        ] {
            let cause = || format!("it {what} over groups of {size} ranks, which does not divide the {ranks} ranks");
            ensure!(size > 0 && ranks.is_multiple_of(size), self.failure(cause()));
        }
        let cause = format!("it splits sequences over more ranks than the model's {} heads", cluster.query_heads);
        ensure!(plan.sequence_ranks <= cluster.query_heads, self.failure(cause));
        Ok(plan)
    }

    /// Returns `owners`, `[sequences]`, as edited by this strategy. Each element is the worker that gets that sequence.
    pub fn balance(&mut self, work: &Work, owners: Vec<u32>) -> Result<Vec<u32>> {
        let Some(function) = self.descriptor().table.balance else { return Ok(owners) };
        let lengths = [work.prompts.len(), work.prompt_lengths.len(), work.response_lengths.len()];
        ensure!(lengths == [owners.len(); 3] && work.workers > 0, "the work's arrays differ in length");
        let mut raw = abi::Work::default();
        raw.workers = work.workers;
        raw.token_budget = work.token_budget;
        raw.sequences = owners.len();
        raw.prompts = work.prompts.as_ptr();
        raw.prompt_lengths = work.prompt_lengths.as_ptr();
        raw.response_lengths = work.response_lengths.as_ptr();
        // The canary buffer holds floats, so the worker indices travel as their bit patterns.
        let mut buffer = CanaryBuffer::new(&owners.into_iter().map(f32::from_bits).collect::<Vec<_>>());
        // SAFETY: every array has an entry for each sequence, and a `u32` is laid out as an `f32` is.
        self.call(|this, host| unsafe { function(this, host, &raw, buffer.as_mut_ptr().cast()) })?;

        let owners = buffer.finish().ok_or_else(|| self.failure("it wrote out of the bounds of its owners"))?;
        let owners: Vec<u32> = owners.into_iter().map(f32::to_bits).collect();
        match owners.iter().find(|&&owner| owner as usize >= work.workers) {
            Some(owner) => {
                Err(self.failure(format!("it gave a sequence to worker {owner}, and there are {}", work.workers)))
            }
            None => Ok(owners),
        }
    }
}
