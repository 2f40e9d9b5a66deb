//! Tries layouts of the built-in strategies on a described cluster, and finds the one with the shortest predicted step.

use anyhow::Result;

use super::parallel::plan_with_named_strategies;
use super::planned::PlannedRun;
use super::sizes;
use crate::estimate::{self, Ledger, Rates, SimulatedBatch};
use crate::layout::Layout;
use crate::spec::RunSpec;
use crate::strategies::Strategies;

/// How much faster a layout must be to win over a simpler one.
const MIN_SPEEDUP: f64 = 1.02;

pub struct Recommendation {
    /// The arguments for `--plugin`.
    pub plugins: Vec<String>,
    pub ledger: Ledger,
    pub peak_bytes: u64,
}

impl PlannedRun {
    /// Returns `None` if no layout fits in memory.
    pub fn recommend(&self, rates: Rates) -> Option<Recommendation> {
        // Every built-in strategy leaves the balancing of sequences to ddp, so one packing serves all the layouts.
        let (strategies, _) = self.plan_with(&[]).ok()?;
        let batch = SimulatedBatch::new(&self.batch, &strategies);
        let mut best: Option<Recommendation> = None;
        for plugins in self.candidate_layouts() {
            // A layout that is refused, or does not fit, is simply skipped.
            let Ok(Some(candidate)) = self.try_layout(plugins, &batch, rates) else { continue };
            if best.as_ref().is_none_or(|best| candidate.ledger.seconds() * MIN_SPEEDUP < best.ledger.seconds()) {
                best = Some(candidate);
            }
        }
        best
    }

    /// Lists the plugins of each layout to try, the simplest first.
    fn candidate_layouts(&self) -> Vec<Vec<String>> {
        let Layout { topology, plan } = self.unsized_spec.layout;
        let actor = &self.unsized_spec.models.actor;
        let mut layouts = Vec::new();
        for tensor_size in powers_of_two_up_to(topology.ranks_per_node.min(actor.heads.query)) {
            for expert_size in powers_of_two_up_to(actor.experts.min(topology.world_size / tensor_size)) {
                for fsdp in [None, Some("fsdp"), Some("fsdp:size=node")] {
                    let mut plugins = Vec::new();
                    // The gradients' precision changes what is learned, so it stays as the user chose it.
                    if plan.bfloat16_gradients {
                        plugins.push("ddp:reduce_dtype=bfloat16".into());
                    }
                    if tensor_size > 1 {
                        plugins.push(format!("tensor_parallel:size={tensor_size}"));
                    }
                    if expert_size > 1 {
                        plugins.push(format!("expert_parallel:size={expert_size}"));
                    }
                    plugins.extend(fsdp.map(String::from));
                    layouts.push(plugins);
                }
            }
        }
        layouts
    }

    fn plan_with(&self, plugins: &[String]) -> Result<(Strategies, Layout)> {
        let mut draft = self.draft.clone();
        let specs = plugins.iter().map(|plugin| plugin.parse()).collect::<Result<_>>()?;
        draft.settings.plugins.slot("parallel")?.replace(specs);
        plan_with_named_strategies(self.topology(), &mut draft, &self.registry, &self.unsized_spec.models.actor)
    }

    fn try_layout(&self, plugins: Vec<String>, batch: &SimulatedBatch, rates: Rates) -> Result<Option<Recommendation>> {
        let (_, layout) = self.plan_with(&plugins)?;
        let spec = sizes::choose(&RunSpec { layout, ..self.unsized_spec.clone() }, batch)?;
        let memory = estimate::memory(&spec)?;
        if !memory.fits() {
            return Ok(None);
        }
        let ledger = estimate::step_time(&spec, batch, rates)?;
        Ok(Some(Recommendation { plugins, ledger, peak_bytes: memory.peak() }))
    }
}

/// Always includes 1.
fn powers_of_two_up_to(limit: usize) -> impl Iterator<Item = usize> {
    (0..usize::BITS).map(|power| 1 << power).take_while(move |&size| size <= limit.max(1))
}
