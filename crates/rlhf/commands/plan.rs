//! `rlhf plan`: each rank's memory, traffic and time, on a cluster that is only described.

use std::num::NonZeroU16;

use anyhow::{Result, ensure};
use clap::Args;
use rlhf_model::{DType, Footprint, Head, Options, Training};
use rlhf_settings::{Inputs, Settings};
use rlhf_track::console;
use rlhf_track::statistics::GB;
use serde_json::{Value, json};

use crate::plan::described::describe;
use crate::plan::recommend::Recommendation;
use crate::plan::sizing::{Budget, Layout, Ledger, Rates, Rehearsal, Sizing};

#[derive(Args)]
pub struct Arguments {
    /// The ranks on each host [default: all of them]
    #[arg(long, value_name = "N")]
    ranks_per_node: Option<NonZeroU16>,
    /// The rate that a rank sustains in products [default: 500 on a GPU]
    #[arg(long, value_name = "TFLOP/S", value_parser = rate)]
    tflops: Option<f64>,
    /// The rate at which it reads its own memory [default: 2500 on a GPU]
    #[arg(long, value_name = "GB/S", value_parser = rate)]
    memory_rate: Option<f64>,
    /// The rate at which it sends within its host [default: 300 on a GPU]
    #[arg(long, value_name = "GB/S", value_parser = rate)]
    link_rate: Option<f64>,
    /// The rate at which it sends to other hosts [default: 40 on a GPU]
    #[arg(long, value_name = "GB/S", value_parser = rate)]
    network_rate: Option<f64>,
    /// What a collective takes for each doubling of its ranks [default: 5 on a GPU]
    #[arg(long, value_name = "MICROSECONDS", value_parser = rate)]
    latency: Option<f64>,
    /// Print the prediction as one JSON object
    #[arg(long)]
    json: bool,
}

fn rate(text: &str) -> Result<f64> {
    let rate: f64 = text.parse()?;
    ensure!(rate > 0.0 && rate.is_finite(), "it must be above 0");
    Ok(rate)
}

impl Arguments {
    fn rates(&self, usual: Rates) -> Rates {
        Rates {
            tflops: self.tflops.unwrap_or(usual.tflops),
            memory: self.memory_rate.unwrap_or(usual.memory),
            link: self.link_rate.unwrap_or(usual.link),
            network: self.network_rate.unwrap_or(usual.network),
            latency: self.latency.unwrap_or(usual.latency),
        }
    }
}

/// A key for JSON, a label for people, and a figure.
type Row = (&'static str, &'static str, f64);

pub fn predict(inputs: &Inputs, ranks: Option<NonZeroU16>, arguments: &Arguments) -> Result<()> {
    let [ranks, ranks_per_node] = [ranks, arguments.ranks_per_node].map(|count| count.map(|count| count.get().into()));
    let described = describe(inputs, ranks, ranks_per_node)?;
    let sizing = &described.sizing;
    let machines = described.sizing.layout.machines;
    let rehearsal = Rehearsal::new(&described.sample, &described.strategies);
    let settings = &described.fitted(sizing, &rehearsal)?;
    let rates = arguments.rates(Rates::usual(machines.hardware));
    let budget = sizing.budget(settings)?;
    let ledger = sizing.predict(settings, &rehearsal, rates)?;
    let memory = memory_rows(&budget, sizing.layout);
    let traffic = traffic_rows(&ledger);
    let time = time_rows(&ledger);
    let best = (machines.ranks > 1).then(|| described.recommend(rates)).flatten();
    if arguments.json {
        let object = |rows: &[Row]| rows.iter().map(|&(key, _, figure)| (key, figure)).collect::<Value>();
        let recommended = best.map(|Recommendation { plugins, ledger, peak }| {
            json!({"plugins": plugins, "seconds": ledger.seconds(), "peak_gb": peak as f64 / GB})
        });
        console::result(json!({
            "ranks": machines.ranks,
            "memory_gb": object(&memory),
            "traffic_gb": object(&traffic),
            "between_nodes_gb": ledger.between_nodes / GB,
            "seconds": object(&time),
            "rates": rates,
            "fits": budget.peak() <= machines.memory,
            "recommended": recommended,
        }));
        return Ok(());
    }
    introduce(sizing, settings)?;
    let traffic = [&traffic[..], &[("", "of all that, to other nodes", ledger.between_nodes / GB)]].concat();
    for (title, rows, unit) in [
        ("Predicted memory of each rank", &memory, "GB"),
        ("Predicted traffic from each rank in a step", &traffic, "GB"),
        ("Predicted time of a step", &time, "s"),
    ] {
        console::result(format!("\n{title}"));
        rows.iter().for_each(|(_, label, figure)| console::result(format!("  {label:<34}{figure:>10.2} {unit}")));
    }
    let Rates { tflops, memory, link, network, latency } = rates;
    console::result(format!(
        "Communication is {:.0}% of that, if none is hidden. Each rank is taken to sustain {tflops} TFLOP/s, and \
         {memory} GB/s\n\
         from its memory, {link} within its node and {network} to other nodes, with a latency of {latency} µs.",
        100.0 * ledger.communicating / ledger.seconds()
    ));
    let verdict = sizing.check_memory(settings);
    console::result(
        verdict.as_ref().map_or_else(|error| format!("\nIt does not fit: {error}"), |()| "\nIt fits.".into()),
    );
    if let Some(Recommendation { plugins, ledger, peak }) = best {
        let flags = Vec::from_iter(plugins.iter().map(|plugin| format!("--plugin {plugin}"))).join(" ");
        let flags = if flags.is_empty() { "--plugin ddp" } else { &flags };
        console::result(format!(
            "Recommended layout, at {:.2} s a step in {:.2} GB:\n  {flags}",
            ledger.seconds(),
            peak as f64 / GB
        ));
    } else if machines.ranks > 1 {
        let without_lag =
            if settings.rollout.lag > 0 { ", or with rollout.lag=0, which allows more layouts" } else { "" };
        console::result(format!("No layout of the built-in strategies fits. Plan with more ranks{without_lag}."));
    }
    Ok(())
}

fn introduce(sizing: &Sizing, settings: &Settings) -> Result<()> {
    let Layout { machines, plan } = sizing.layout;
    let bytes = Footprint::of(&sizing.actor, &Options::new(Head::Language, Training::Full))?.all.total();
    console::result(format!(
        "model: {:.3} billion parameters, in {} on {}, and sequences of up to {} tokens",
        bytes as f64 / 4e9,
        if machines.hardware.precision == DType::F32 { "float32" } else { "bfloat16" },
        if machines.hardware.is_gpu() { "GPUs" } else { "CPUs" },
        sizing.lengths.sequence
    ));
    console::result(machines.describe(plan, &sizing.actor));
    sizing.describe(settings).map(console::result)
}

fn memory_rows(budget: &Budget, Layout { machines, .. }: Layout) -> Vec<Row> {
    let batch = if machines.hardware.is_gpu() { "and the batch, on the host" } else { "the batch, within the peak" };
    let rows = [
        ("state", "weights, gradients and moments", budget.state()),
        ("working", "activations, caches and the batch", budget.peak() - budget.state()),
        ("peak", "peak", budget.peak()),
        ("available", "available", machines.memory),
        ("batch", batch, budget.batch),
    ];
    let offloaded = (budget.offloaded > 0).then_some(("offloaded", "and offloaded to the host", budget.offloaded));
    rows.into_iter().chain(offloaded).map(|(key, label, bytes)| (key, label, bytes as f64 / GB)).collect()
}

fn traffic_rows(ledger: &Ledger) -> Vec<Row> {
    let rows = [
        ("weights", "gathering weights"),
        ("gradients", "reducing gradients"),
        ("attention", "trading tokens for heads"),
        ("tensor", "adding up split layers"),
        ("experts", "sending tokens to experts"),
        ("batch", "sharing the batch's results"),
    ];
    rows.map(|(key, label)| (key, label, ledger.sent.get(key).unwrap_or(&0.0) / GB)).into()
}

fn time_rows(ledger: &Ledger) -> Vec<Row> {
    let phases = ["sampling", "scoring", "training"].map(|it| (it, it, *ledger.computing.get(it).unwrap_or(&0.0)));
    [&phases[..], &[("communication", "communication", ledger.communicating), ("step", "in all", ledger.seconds())]]
        .concat()
}
