//! Speculative decoding changes only the number of decode steps, never a token.

use rlhf_kernels::SampledToken;
use rlhf_model::{EngineConfig, EngineStats, GenerateOptions, Head, ModelOptions, Training};

use super::invariants::load;
use crate::ONLINE;
use crate::common::{Sandbox, column};
use crate::runtime::{engine_config, generate, requests, short_prompts};
use crate::tiny::{FAMILIES, is_recurrent};
use crate::without_timing;

/// Samples the same prompts in several rounds, with and without speculation, and asserts that the results are equal.
/// The temperature changes a little between rounds, so an earlier round's responses are good drafts but not perfect.
fn compare(family: &str, config: &EngineConfig, options: GenerateOptions) -> Vec<EngineStats> {
    let model = load(family, ModelOptions::new(Head::Language, Training::Frozen));
    let rows = short_prompts(2);
    let mut all_stats = Vec::new();
    for temperature in [0.5, 0.501, 0.501, 0.0] {
        let mut config = EngineConfig { max_new_tokens: 70, end_tokens: vec![100], ..config.clone() };
        config.sampling.temperature = temperature;
        let plain = EngineConfig { speculate: false, ..config.clone() };
        let (want, plain_report) = generate(&model, &requests(&rows, 2), &plain, options);
        let (got, report) = generate(&model, &requests(&rows, 2), &config, options);
        assert!(got == want, "{family} at temperature {temperature}");
        assert_eq!(plain_report.stats.draft_tokens, 0);
        let routes = report.routes.into_table();
        // A step that is read late records one token past the end, so only the synchronous routes are comparable.
        if !config.graphs {
            assert!(
                plain_report.routes.into_table().iter().all(|(prefix, experts)| routes.get(prefix) == Some(experts))
            );
        }
        all_stats.push(report.stats);
    }
    all_stats
}

#[test]
fn every_family_samples_the_same_tokens_and_routes() {
    let mut rejected = 0;
    for (index, family) in FAMILIES.iter().enumerate() {
        let config = EngineConfig { graphs: index % 3 == 1, ..engine_config(1.0, 8, 1 << 30) };
        let stats = compare(family, &config, GenerateOptions { record_routes: true, ..GenerateOptions::default() });
        let accepted: usize = stats.iter().map(|stats| stats.accepted_draft_tokens).sum();
        assert_eq!(accepted == 0, is_recurrent(family), "{family}: {stats:?}");
        rejected += stats.iter().map(|stats| stats.draft_tokens).sum::<usize>() - accepted;
    }
    assert!(rejected > 20, "{rejected}");
}

#[test]
fn accepted_tokens_after_a_stop_string_are_dropped() {
    for length in 20..26 {
        let stop = |tokens: &[SampledToken]| Ok(tokens.len() == length);
        let options = GenerateOptions { stop: Some(&stop), ..GenerateOptions::default() };
        let stats = compare("llama", &engine_config(1.0, 8, 1 << 30), options);
        assert!(stats[2].accepted_draft_tokens > 0);
    }
}

#[test]
fn a_repeated_epoch_takes_fewer_steps_and_a_full_batch_drafts_nothing() {
    let stats = compare("llama", &engine_config(1.0, 8, 1 << 30), GenerateOptions::default());
    assert!(4 * stats[2].steps < 3 * stats[0].steps, "{stats:?}");
    let stats = compare("llama", &engine_config(1.0, 1, 1 << 30), GenerateOptions::default());
    assert!(stats.iter().all(|stats| stats.draft_tokens == 0));
}

#[test]
fn a_run_ends_on_the_same_bytes() {
    let sandbox = Sandbox::new();
    let job = format!(
        "{ONLINE} --plugin gae data.batch_size=2 rollout.n=1 rollout.temperature=0.05 rollout.ignore_eos=true \
         data.max_response_length=60"
    );
    let [auto, off] = ["auto", "off"].map(|mode| sandbox.train(mode, &format!("{job} rollout.speculate={mode}")));
    assert!(column(&auto, "perf/sampling/draft_tokens").iter().sum::<f64>() > 0.0);
    assert_eq!(column(&off, "perf/sampling/draft_tokens"), [0.0; 2]);
    assert_eq!(without_timing(&auto), without_timing(&off));
    assert!(sandbox.has_same_weights("auto/model", "off/model"));
}
