//! `rlhf plan`: each rank's memory and traffic, on a cluster that is only described.

use anyhow::Result;
use rlhf_model::{DType, Footprint, Head, Options, Training};
use rlhf_settings::Inputs;
use rlhf_track::console;
use rlhf_track::statistics::GB;
use serde_json::json;

use crate::plan::described::plan_described;
use crate::plan::machines::Machines;
use crate::plan::sizing::Traffic;

pub fn predict(inputs: &Inputs, ranks: Option<usize>, ranks_per_node: Option<usize>, as_json: bool) -> Result<()> {
    let (sizing, config) = plan_described(inputs, ranks, ranks_per_node)?;
    let Machines { ranks, memory, hardware, .. } = sizing.machines;
    let settings = &config.settings;
    let (budget, Traffic { weights, gradients, attention }) = (sizing.budget(settings)?, sizing.traffic(settings)?);
    let memory_rows = [
        ("state", "weights, gradients and moments", budget.state()),
        ("working", "activations, caches and the batch", budget.peak() - budget.state()),
        ("peak", "peak", budget.peak()),
        ("available", "available", memory),
    ];
    let offloaded = (budget.offloaded > 0).then_some(("offloaded", "and offloaded to the host", budget.offloaded));
    let batch = (
        "batch",
        if hardware.is_gpu() { "and the batch, on the host" } else { "the batch, within the peak" },
        budget.batch,
    );
    let memory_rows: Vec<_> = memory_rows
        .into_iter()
        .chain([batch])
        .chain(offloaded)
        .map(|(key, label, bytes)| (key, label, bytes as f64))
        .collect();
    let traffic_rows = [
        ("weights", "gathering weights", weights),
        ("gradients", "reducing gradients", gradients),
        ("attention", "trading tokens for heads", attention),
    ];
    let fits = budget.peak() <= memory;
    if as_json {
        let in_gb = |rows: &[(&str, &str, f64)]| {
            rows.iter().map(|(key, _, bytes)| (*key, bytes / GB)).collect::<serde_json::Value>()
        };
        console::result(
            json!({"ranks": ranks, "memory_gb": in_gb(&memory_rows), "traffic_gb": in_gb(&traffic_rows), "fits": fits}),
        );
        return Ok(());
    }
    let parameters =
        Footprint::of(&sizing.actor, &Options::new(Head::Language, Training::Full))?.all.total() as f64 / 4.0;
    console::result(format!(
        "model: {:.3} billion parameters, {}, and sequences of up to {} tokens",
        parameters / 1e9,
        format_args!(
            "in {} on {}",
            if hardware.precision == DType::F32 { "float32" } else { "bfloat16" },
            if hardware.is_gpu() { "GPUs" } else { "CPUs" }
        ),
        sizing.lengths.sequence
    ));
    console::result(sizing.machines.describe(sizing.plan));
    console::result(sizing.describe(settings)?);
    for (title, rows) in [
        ("Predicted memory of each rank", &memory_rows[..]),
        ("Predicted traffic from each rank in a step", &traffic_rows),
    ] {
        console::result(format!("\n{title}"));
        rows.iter().for_each(|(_, label, bytes)| console::result(format!("  {label:<34}{:>10.2} GB", bytes / GB)));
    }
    console::result(
        sizing
            .check_memory(settings)
            .map_or_else(|error| format!("\nIt does not fit: {error}"), |()| "\nIt fits.".into()),
    );
    Ok(())
}
