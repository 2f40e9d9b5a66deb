//! Tries layouts of the built-in strategies on a described cluster, and finds the one with the shortest predicted step.

use anyhow::Result;
use rlhf_core::Plan;
use rlhf_settings::Settings;

use super::described::Described;
use super::machines::Strategies;
use super::options::fastest_pass;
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
    /// With the sizes that a run would choose. A run knows only the usual rates, so those decide here too.
    pub fn fitted(&self, sizing: &Sizing, rehearsal: &Rehearsal) -> Result<Settings> {
        let mut settings = self.config.settings.clone();
        let fastest = fastest_pass(sizing.layout.machines.hardware);
        sizing.fit_below(fastest, &mut settings, rehearsal).map(|()| settings)
    }

    /// `None` if none fits. Gradients travel as they do in the given layout, since that changes what is learned.
    pub fn recommend(&self, rates: Rates) -> Option<Recommendation> {
        let Layout { machines, plan } = self.sizing.layout;
        let mut best = None::<Recommendation>;
        // Every built-in strategy leaves the balancing of sequences to ddp, so one packing serves all the layouts.
        let (strategies, _) = self.plan_with(&[]).ok()?;
        let rehearsal = Rehearsal::new(&self.sample, &strategies);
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
                let tried = self.attempt(plugins.into_iter().flatten().collect(), &rehearsal, rates).ok().flatten();
                let is_better = |it: &Recommendation| {
                    best.as_ref().is_none_or(|best| it.ledger.seconds() * WORTHWHILE < best.ledger.seconds())
                };
                best = tried.filter(is_better).or(best);
            }
        }
        best
    }

    fn plan_with(&self, plugins: &[String]) -> Result<(Strategies, Plan)> {
        let mut config = self.config.clone();
        let slot = config.settings.plugins.slot("parallel")?;
        (slot.specs, slot.params) = (plugins.iter().map(|it| it.parse()).collect::<Result<_>>()?, Vec::new());
        self.sizing.layout.machines.plan_as_named(&mut config, &self.registry, &self.sizing.actor)
    }

    fn attempt(&self, plugins: Vec<String>, rehearsal: &Rehearsal, rates: Rates) -> Result<Option<Recommendation>> {
        let machines = self.sizing.layout.machines;
        let (_, plan) = self.plan_with(&plugins)?;
        let sizing = Sizing { layout: Layout { machines, plan }, ..self.sizing.clone() };
        let settings = self.fitted(&sizing, rehearsal)?;
        let peak = sizing.budget(&settings)?.peak();
        let ledger = (peak <= machines.memory).then(|| sizing.predict(&settings, rehearsal, rates)).transpose()?;
        Ok(ledger.map(|ledger| Recommendation { plugins, ledger, peak }))
    }
}
