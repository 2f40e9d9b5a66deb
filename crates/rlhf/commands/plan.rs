//! `rlhf plan`: each rank's memory, traffic and time, on a cluster that is only described.

use std::num::NonZeroU16;

use anyhow::{Result, ensure};
use clap::Args;
use rlhf_model::{DType, Footprint, Head, ModelOptions, Training};
use rlhf_run::estimate::{self, Ledger, MemoryEstimate, Rates};
use rlhf_run::resolve::{PlannedRun, Recommendation};
use rlhf_run::{Layout, RunSpec};
use rlhf_settings::Inputs;
use rlhf_track::console;
use rlhf_track::statistics::GB;
use serde_json::{Value, json};

#[derive(Args)]
pub struct Arguments {
    /// The number of ranks on each node [default: all of them]
    #[arg(long, value_name = "N")]
    ranks_per_node: Option<NonZeroU16>,
    /// The GEMM throughput that a rank sustains [default: 500 on a GPU]
    #[arg(long, value_name = "TFLOP/S", value_parser = rate)]
    tflops: Option<f64>,
    /// A rank's memory bandwidth [default: 2500 on a GPU]
    #[arg(long, value_name = "GB/S", value_parser = rate)]
    memory_rate: Option<f64>,
    /// A rank's bandwidth within its node [default: 300 on a GPU]
    #[arg(long, value_name = "GB/S", value_parser = rate)]
    link_rate: Option<f64>,
    /// A rank's bandwidth to other nodes [default: 40 on a GPU]
    #[arg(long, value_name = "GB/S", value_parser = rate)]
    network_rate: Option<f64>,
    /// A collective's latency for each doubling of its ranks [default: 5 on a GPU]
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
    fn rates(&self, typical: Rates) -> Rates {
        Rates {
            tflops: self.tflops.unwrap_or(typical.tflops),
            memory: self.memory_rate.unwrap_or(typical.memory),
            link: self.link_rate.unwrap_or(typical.link),
            network: self.network_rate.unwrap_or(typical.network),
            latency: self.latency.unwrap_or(typical.latency),
        }
    }
}

/// One figure of the prediction.
struct Figure {
    json_key: &'static str,
    label: &'static str,
    value: f64,
}

struct Prediction {
    spec: RunSpec,
    rates: Rates,
    memory: MemoryEstimate,
    ledger: Ledger,
    /// `None` on one rank, and if no layout fits.
    recommendation: Option<Recommendation>,
}

pub fn predict(inputs: &Inputs, ranks: Option<NonZeroU16>, arguments: &Arguments) -> Result<()> {
    let to_usize = |count: NonZeroU16| usize::from(count.get());
    let planned = PlannedRun::new(inputs, ranks.map(to_usize), arguments.ranks_per_node.map(to_usize))?;
    let rates = arguments.rates(Rates::typical(planned.topology().hardware));
    let (spec, ledger) = planned.predict(rates)?;
    let memory = estimate::memory(&spec)?;
    let recommendation = if planned.topology().world_size > 1 { planned.recommend(rates) } else { None };
    let prediction = Prediction { spec, rates, memory, ledger, recommendation };
    if arguments.json {
        console::result(prediction.to_json());
        return Ok(());
    }
    prediction.print_setup()?;
    prediction.print_figures();
    prediction.print_verdict();
    Ok(())
}

impl Prediction {
    fn to_json(&self) -> Value {
        let object =
            |figures: Vec<Figure>| figures.iter().map(|figure| (figure.json_key, figure.value)).collect::<Value>();
        let recommended = self.recommendation.as_ref().map(|best| {
            json!({"plugins": best.plugins, "seconds": best.ledger.seconds(), "peak_gb": best.peak_bytes as f64 / GB})
        });
        json!({
            "ranks": self.spec.layout.topology.world_size,
            "memory_gb": object(memory_figures(&self.memory, self.spec.layout)),
            "traffic_gb": object(traffic_figures(&self.ledger)),
            "between_nodes_gb": self.ledger.between_nodes / GB,
            "seconds": object(time_figures(&self.ledger)),
            "rates": self.rates,
            "fits": self.memory.fits(),
            "recommended": recommended,
        })
    }

    fn print_setup(&self) -> Result<()> {
        let layout = self.spec.layout;
        let actor = &self.spec.models.actor;
        let float32_bytes = Footprint::of(actor, &ModelOptions::new(Head::Language, Training::Full))?.all.total();
        console::result(format!(
            "model: {:.3} billion parameters, in {} on {}, and sequences of up to {} tokens",
            float32_bytes as f64 / 4e9,
            if layout.hardware().precision == DType::F32 { "float32" } else { "bfloat16" },
            if layout.is_gpu() { "GPUs" } else { "CPUs" },
            self.spec.data.longest_sequence
        ));
        console::result(layout.describe(actor));
        console::result(estimate::describe_sizes(&self.spec)?);
        Ok(())
    }

    fn print_figures(&self) {
        let print_row =
            |label: &str, value: f64, unit: &str| console::result(format!("  {label:<40}{value:>10.2} {unit}"));
        let print_table = |title: &str, figures: Vec<Figure>, unit: &str| {
            console::result(format!("\n{title}"));
            for figure in figures {
                print_row(figure.label, figure.value, unit);
            }
        };
        print_table("Predicted memory of each rank", memory_figures(&self.memory, self.spec.layout), "GB");
        print_table("Predicted traffic from each rank in a step", traffic_figures(&self.ledger), "GB");
        print_row("of all that, to other nodes", self.ledger.between_nodes / GB, "GB");
        print_table("Predicted time of a step", time_figures(&self.ledger), "s");

        let Rates { tflops, memory, link, network, latency } = self.rates;
        console::result(format!(
            "Communication is {:.0}% of that, with no overlap. This assumes that each rank sustains {tflops} TFLOP/s, \
             {memory} GB/s\n\
             from its memory, {link} GB/s within its node and {network} GB/s to other nodes, with a latency of \
             {latency} µs.",
            100.0 * self.ledger.communicating / self.ledger.seconds()
        ));
    }

    fn print_verdict(&self) {
        match estimate::check_fits(&self.spec) {
            Ok(()) => console::result("\nIt fits."),
            Err(error) => console::result(format!("\nIt does not fit: {error}")),
        }
        if let Some(best) = &self.recommendation {
            let plugins = if best.plugins.is_empty() { "ddp".into() } else { best.plugins.join(" --plugin ") };
            console::result(format!(
                "Recommended layout, at {:.2} s a step in {:.2} GB:\n  --plugin {plugins}",
                best.ledger.seconds(),
                best.peak_bytes as f64 / GB
            ));
        } else if self.spec.layout.topology.world_size > 1 {
            let has_lag = self.spec.settings.rollout.lag > 0;
            let without_lag = if has_lag { ", or with rollout.lag=0, which allows more layouts" } else { "" };
            console::result(format!("No layout of the built-in strategies fits. Plan with more ranks{without_lag}."));
        }
    }
}

fn memory_figures(memory: &MemoryEstimate, layout: Layout) -> Vec<Figure> {
    let in_gb = |json_key, label, bytes: u64| Figure { json_key, label, value: bytes as f64 / GB };
    let batch_label = if layout.is_gpu() { "and the batch, on the host" } else { "the batch, within the peak" };
    let mut figures = vec![
        in_gb("state", "weights, gradients and optimizer states", memory.state()),
        in_gb("working", "activations, caches and the batch", memory.peak() - memory.state()),
        in_gb("peak", "peak", memory.peak()),
        in_gb("available", "available", layout.topology.memory),
        in_gb("batch", batch_label, memory.batch),
    ];
    if memory.offloaded > 0 {
        figures.push(in_gb("offloaded", "and offloaded to the host", memory.offloaded));
    }
    figures
}

fn traffic_figures(ledger: &Ledger) -> Vec<Figure> {
    let sent = |json_key, label| Figure { json_key, label, value: ledger.sent.get(json_key).unwrap_or(&0.0) / GB };
    vec![
        sent("weights", "all-gather of weights"),
        sent("gradients", "reduction of gradients"),
        sent("attention", "sequence-parallel all-to-all"),
        sent("tensor", "tensor-parallel all-reduce"),
        sent("experts", "expert-parallel all-to-all"),
        sent("batch", "all-gather of the batch's results"),
    ]
}

fn time_figures(ledger: &Ledger) -> Vec<Figure> {
    let phase = |name| Figure { json_key: name, label: name, value: *ledger.computing.get(name).unwrap_or(&0.0) };
    vec![
        phase("sampling"),
        phase("scoring"),
        phase("training"),
        Figure { json_key: "communication", label: "communication", value: ledger.communicating },
        Figure { json_key: "step", label: "total", value: ledger.seconds() },
    ]
}
