//! Tries layouts of the built-in strategies on a described cluster, and finds the one with the shortest predicted step.

use anyhow::Result;
use rlhf_settings::Settings;

use super::described::Described;
use super::sizing::{Layout, Ledger, Rates, Rehearsal, Sizing};

/// How much faster a layout must be than a simpler one.
const WORTHWHILE: f64 = 1.02;

pub struct Recommendation {
    /// As `--plugin` takes them.
    pub plugins: Vec<String>,
    pub ledger: Ledger,
    pub peak: u64,
}

impl Described {
    /// With the sizes that a run would choose.
    pub fn fitted(&self, sizing: &Sizing) -> Result<Settings> {
        let mut settings = self.config.settings.clone();
        sizing.fit(&mut settings).map(|()| settings)
    }

    /// `None` if none fits. Gradients travel as they do in the given layout, since that changes what is learned.
    pub fn recommend(&self, rates: Rates) -> Option<Recommendation> {
        let (Layout { machines, plan }, mut best) = (self.sizing.layout, None::<Recommendation>);
        let sizes = |most: usize| (0..usize::BITS).map(|power| 1 << power).take_while(move |&size| size <= most.max(1));
        let spreads =
            |tensor| sizes(self.sizing.actor.experts.min(machines.ranks / tensor)).map(move |it| [tensor, it]);
        for [tensor, experts] in sizes(machines.ranks_per_node.min(self.sizing.actor.heads.query)).flat_map(spreads) {
            for sharding in [None, Some("fsdp"), Some("fsdp:size=node")] {
                let sized = |name: &str, size: usize| (size > 1).then(|| format!("{name}:size={size}"));
                let narrow = plan.bfloat16_gradients.then(|| "ddp:reduce_dtype=bfloat16".into());
                let plugins = [
                    narrow,
                    sized("tensor_parallel", tensor),
                    sized("expert_parallel", experts),
                    sharding.map(Into::into),
                ];
                // A layout that is refused is no candidate.
                let tried = self.attempt(plugins.into_iter().flatten().collect(), rates).ok().flatten();
                let is_better = |it: &Recommendation| {
                    best.as_ref().is_none_or(|best| it.ledger.seconds() * WORTHWHILE < best.ledger.seconds())
                };
                best = tried.filter(is_better).or(best);
            }
        }
        best
    }

    fn attempt(&self, plugins: Vec<String>, rates: Rates) -> Result<Option<Recommendation>> {
        let (mut config, machines) = (self.config.clone(), self.sizing.layout.machines);
        let slot = config.settings.plugins.slot("parallel")?;
        (slot.specs, slot.params) = (plugins.iter().map(|it| it.parse()).collect::<Result<_>>()?, Vec::new());
        let (strategies, plan) = machines.plan_as_named(&mut config, &self.registry, &self.sizing.actor)?;
        let sizing = Sizing { layout: Layout { machines, plan }, ..self.sizing.clone() };
        let settings = self.fitted(&sizing)?;
        let peak = sizing.budget(&settings)?.peak();
        let ledger = (peak <= machines.memory)
            .then(|| sizing.predict(&settings, Rehearsal { sample: &self.sample, strategies: &strategies }, rates))
            .transpose()?;
        Ok(ledger.map(|ledger| Recommendation { plugins, ledger, peak }))
    }
}
