//! The MoE load statistics and the balancing loss, which backward passes accumulate.

use anyhow::Result;
use rlhf_dist::ProcessGroup;

#[derive(Default)]
pub(crate) struct Balance {
    /// The weight of each sequence's balancing loss at each router.
    pub weight: f32,
    /// The weighted loss so far.
    pub loss: f64,
    /// `[router][expert]`: the number of response tokens that were routed there.
    load: Vec<Vec<u64>>,
}

/// The experts' load over the response tokens of one optimizer step, on all ranks.
#[derive(Clone, Copy, Debug)]
pub struct ExpertLoad {
    /// The busiest expert's tokens divided by the mean, averaged over the routers. 1 is an even load.
    pub imbalance: f64,
    /// The fraction of experts that received no token.
    pub unused: f64,
    /// The balancing loss, multiplied by its coefficient.
    pub loss: f64,
}

impl Balance {
    pub fn count(&mut self, router: usize, counts: &[u64]) {
        self.load.resize(self.load.len().max(router + 1), Vec::new());
        self.load[router].resize(counts.len(), 0);
        for (total, count) in self.load[router].iter_mut().zip(counts) {
            *total += count;
        }
    }

    /// Sums the statistics over all ranks, each of which must call it. Returns `None` if no router was counted.
    pub fn total(&self, world: ProcessGroup) -> Result<Option<ExpertLoad>> {
        let mut total = Self::default();
        for (loss, load) in world.all_gather_object((self.loss, self.load.clone()))? {
            total.loss += loss;
            for (router, counts) in load.iter().enumerate() {
                total.count(router, counts);
            }
        }
        if total.load.is_empty() {
            return Ok(None);
        }
        let mut imbalance = 0.0;
        let mut unused = 0.0;
        for counts in &total.load {
            let busiest = counts.iter().max().unwrap_or(&0);
            imbalance += (busiest * counts.len() as u64) as f64 / counts.iter().sum::<u64>() as f64;
            unused += counts.iter().filter(|&&count| count == 0).count() as f64 / counts.len() as f64;
        }
        let routers = total.load.len() as f64;
        Ok(Some(ExpertLoad { imbalance: imbalance / routers, unused: unused / routers, loss: total.loss }))
    }
}
