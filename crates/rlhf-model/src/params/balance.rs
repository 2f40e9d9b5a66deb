//! What backward passes find out about a model's routers.

use anyhow::Result;
use rlhf_dist::Group;

#[derive(Default)]
pub(crate) struct Balance {
    /// Of each sequence's balancing loss at each router.
    pub weight: f32,
    /// The weighted sum so far.
    pub loss: f64,
    /// For each router and expert, the outputs that went there.
    load: Vec<Vec<u64>>,
}

/// Over an optimizer step's response tokens, on all ranks.
#[derive(Clone, Copy, Debug)]
pub struct ExpertLoad {
    /// The busiest expert's tokens over the mean, in the mean over the routers; 1 is even.
    pub imbalance: f64,
    /// The share of experts that had none.
    pub unused: f64,
    /// The balancing loss, times its coefficient.
    pub loss: f64,
}

impl Balance {
    pub fn count(&mut self, router: usize, counts: &[u64]) {
        self.load.resize(self.load.len().max(router + 1), Vec::new());
        self.load[router].resize(counts.len(), 0);
        self.load[router].iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
    }

    /// Every rank calls it at once.
    pub fn total(&self, world: Group) -> Result<Option<ExpertLoad>> {
        let mut all = Self::default();
        for (loss, load) in world.exchange((self.loss, self.load.clone()))? {
            all.loss += loss;
            load.iter().enumerate().for_each(|(router, counts)| all.count(router, counts));
        }
        let mean =
            |of: fn(&[u64]) -> f64| all.load.iter().map(|counts| of(counts)).sum::<f64>() / all.load.len() as f64;
        let imbalance =
            mean(|it| (it.iter().max().unwrap_or(&0) * it.len() as u64) as f64 / it.iter().sum::<u64>() as f64);
        let unused = mean(|it| it.iter().filter(|&&count| count == 0).count() as f64 / it.len() as f64);
        Ok((!all.load.is_empty()).then_some(ExpertLoad { imbalance, unused, loss: all.loss }))
    }
}
