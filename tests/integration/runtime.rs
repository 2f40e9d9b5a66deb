//! Packing, sharing, recomputation, chunking and batching must change nothing but the cost.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use proptest::prelude::*;
use rlhf_kernels::Reference;
use rlhf_model::{
    Config, Gradients, Head, Limits, Lora, Model, Options, Pack, Request, SamplerConfig, Sampling, Sequence, Training,
    micro_batches,
};

use crate::common::{Sandbox, distance, norm, read_json, repository};
use crate::seeded;

type Rows = Vec<(Vec<u32>, Vec<u32>)>;

fn load(name: &str, head: Head, recompute: bool) -> Model {
    let folder = repository("tests/data/reference/models").join(name);
    Model::load(&folder, Options { recompute, ..Options::new(head, Training::Full) }).unwrap()
}

fn sequences(rows: &[(Vec<u32>, Vec<u32>)]) -> Vec<Sequence<'_>> {
    rows.iter().map(|(prompt, response)| Sequence { prompt, response }).collect()
}

/// Sequences that branch from one another at random places, in prompts and responses alike. Some are equal, and some
/// are the start of others.
fn prefix_trees() -> impl Strategy<Value = Rows> {
    let branch = (any::<prop::sample::Index>(), any::<prop::sample::Index>(), any::<prop::sample::Index>());
    prop::collection::vec((branch, prop::collection::vec(3..6u32, 0..45)), 1..9).prop_map(|branches| {
        let mut rows: Rows = Vec::new();
        for ((parent, keep, split), tail) in branches {
            let (prompt, response) = rows.get(parent.index(rows.len() + 1)).cloned().unwrap_or_default();
            let mut tokens = [&prompt[..], &response].concat();
            tokens.truncate(keep.index(tokens.len() + 1));
            tokens.extend(tail);
            // Within GPT-2's context, with room to sample.
            tokens.resize(tokens.len().clamp(2, 200), 7);
            let at = if tokens.starts_with(&prompt) && (1..tokens.len()).contains(&prompt.len()) {
                prompt.len()
            } else {
                1 + split.index(tokens.len() - 1)
            };
            rows.push((tokens[..at].into(), tokens[at..].into()));
        }
        rows
    })
}

/// The outputs, and the gradients of a loss that weighs each token by its id, over packs of `size` sequences.
fn train(model: &Model, head: Head, rows: &Rows, size: usize, share: bool) -> (Vec<f32>, Vec<Tensor>) {
    let (mut outputs, gradients) = (Vec::new(), Gradients::zeros(model.parameters()).unwrap());
    for part in rows.chunks(size) {
        let pack = Pack::new(&sequences(part), share).unwrap();
        let slopes: Vec<f32> =
            part.iter().flat_map(|(_, response)| response).map(|&id| (id % 8) as f32 - 4.5).collect();
        if head == Head::Value {
            let pass = model.value_pass(&pack).unwrap();
            outputs.extend(&pass.values);
            pass.backward(&slopes, &gradients).unwrap();
        } else {
            let pass = model.policy_pass(&pack, 0.8).unwrap();
            outputs.extend(pass.stats.iter().map(|stats| stats.log_prob));
            pass.backward(&slopes, &vec![0.3; slopes.len()], &gradients).unwrap();
        }
    }
    (outputs, gradients.of(model.parameters()).map(|(_, gradient)| gradient.clone()).collect())
}

#[track_caller]
fn assert_same((got, got_gradients): &(Vec<f32>, Vec<Tensor>), (want, want_gradients): &(Vec<f32>, Vec<Tensor>)) {
    assert_eq!(got, want);
    // A gradient that is zero in theory, such as a lone token's by its query, is only rounding.
    let floor = 1e-6 * want_gradients.iter().map(norm).fold(0.0, f64::max);
    got_gradients
        .iter()
        .zip(want_gradients)
        .for_each(|(got, want)| assert!(distance(got, want) <= 1e-4 * norm(want) + floor));
}

fn sampler(temperature: f32, sequences: usize, cache_bytes: usize) -> SamplerConfig {
    SamplerConfig {
        sampling: Sampling { temperature, top_k: None, top_p: 1.0 },
        max_new_tokens: 40,
        // Enough that responses end at all sorts of lengths.
        end_tokens: (100..120).collect(),
        limits: Limits { tokens: 100, sequences, share_prefixes: true },
        cache_bytes,
        graphs: false,
    }
}

fn requests(rows: &Rows, n: u64) -> Vec<Request<'_>> {
    rows.iter()
        .zip(0..)
        .map(|((prompt, _), row)| Request { prompt, streams: (0..n).map(|sample| [1, 2, row, sample]).collect() })
        .collect()
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn shared_prefixes_and_recomputation_equal_separate_sequences(
        rows in prefix_trees(),
        name in prop::sample::select(&["llama3", "qwen2", "qwen3", "gpt2", "llama_critic"][..]),
    ) {
        let head = if name == "llama_critic" { Head::Value } else { Head::Language };
        let model = load(name, head, false);
        let (separate, shared) = (train(&model, head, &rows, 1, false), train(&model, head, &rows, rows.len(), true));
        assert_same(&shared, &separate);
        assert_same(&train(&model, head, &rows, rows.len(), false), &separate);
        let recomputed = train(&load(name, head, true), head, &rows, rows.len(), true);
        assert!(recomputed.1.iter().zip(&shared.1).all(|(a, b)| distance(a, b) == 0.0));
    }

    #[test]
    fn a_pack_holds_each_distinct_prefix_once(rows in prefix_trees()) {
        let whole: Vec<Vec<u32>> = rows.iter().map(|(prompt, response)| [&prompt[..], response].concat()).collect();
        let prefixes: std::collections::HashSet<&[u32]> = whole.iter().flat_map(|ids| (1..ids.len()).map(|end| &ids[..end])).collect();
        assert_eq!(Pack::new(&sequences(&rows), true).unwrap().token_count(), prefixes.len());
    }

    #[test]
    fn micro_batches_keep_their_limits_and_their_groups(rows in prefix_trees(), tokens in 1..150usize, count in 1..9usize) {
        let all = sequences(&rows);
        let cost = |members: &[usize]| Pack::new(&members.iter().map(|&at| all[at]).collect::<Vec<_>>(), true).unwrap().token_count();
        let batches = micro_batches(&all, Limits { tokens, sequences: count, share_prefixes: true });
        let mut members = batches.concat();
        members.sort_unstable();
        assert!(members.into_iter().eq(0..all.len()));
        for batch in &batches {
            assert!(batch.len() <= count && (batch.len() == 1 || cost(batch) <= tokens));
            let group: Vec<usize> = (0..all.len()).filter(|&at| all[at].prompt == all[batch[0]].prompt).collect();
            assert!(group.len() > count || cost(&group) > tokens || group.iter().all(|member| batch.contains(member)));
        }
    }

    #[test]
    fn sampling_does_not_depend_on_batching_and_agrees_with_scoring(
        rows in prefix_trees(),
        name in prop::sample::select(&["llama", "qwen3", "gpt2"][..]),
        temperature in prop::sample::select(&[1.0f32, 0.6][..]),
        at_once in 1..6usize,
        spare_tokens in 0..200usize,
    ) {
        let (model, requests) = (load(name, Head::Language, false), requests(&rows, 3));
        let roomy = sampler(temperature, 100, 1 << 30);
        let per_token = rlhf_model::Footprint::of(model.config(), &Options::new(Head::Language, Training::Full)).unwrap().cached_token;
        let least = rows.iter().map(|(prompt, _)| roomy.tokens_for_one(prompt.len())).max().unwrap();
        let tight = sampler(temperature, at_once, (least + spare_tokens) * per_token as usize);
        let [roomy, tight] = [roomy, tight].map(|config| model.sample(&requests, &config, &|_| Ok(())).unwrap());
        assert_eq!((roomy.len(), tight.len()), (3 * rows.len(), 3 * rows.len()));

        for (index, (roomy, tight)) in roomy.iter().zip(&tight).enumerate() {
            let [response, other]: [Vec<u32>; 2] = [roomy, tight].map(|c| c.tokens.iter().map(|drawn| drawn.token).collect());
            assert_eq!(response, other);
            let end = response.iter().position(|token| (100..120).contains(token));
            assert_eq!((response.len(), tight.truncated), (end.map_or(40, |end| end + 1), end.is_none()));
            let pack = Pack::new(&[Sequence { prompt: &rows[index / 3].0, response: &response }], false).unwrap();
            for (scored, drawn) in model.token_stats(&pack, temperature).unwrap().iter().zip(&tight.tokens) {
                assert_eq!((*scored, scored.log_prob), (drawn.stats, drawn.drawn_log_prob));
            }
        }
    }
}

#[test]
fn tokens_are_drawn_as_often_as_their_probabilities_say() {
    let (model, rows) = (load("llama", Head::Language, false), vec![(vec![5, 9, 11], vec![0])]);
    let logits =
        model.outputs(&Pack::new(&sequences(&rows), true).unwrap()).unwrap().to_vec2::<f32>().unwrap().remove(0);
    let mut ranked: Vec<(u32, f64)> = (0..).zip(logits.iter().map(|&logit| f64::from(logit / 0.7).exp())).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let mass = |count: usize| ranked[..count].iter().map(|(_, weight)| weight).sum::<f64>();
    let nucleus = (1..).find(|&count| mass(count) > 0.6 * mass(ranked.len())).unwrap();

    for (top_k, top_p, kept) in [(None, 1.0, ranked.len()), (Some(3), 1.0, 3), (None, 0.6, nucleus)] {
        let config = SamplerConfig {
            sampling: Sampling { temperature: 0.7, top_k, top_p },
            max_new_tokens: 1,
            ..sampler(0.7, 64, 1 << 30)
        };
        let drawn = model.sample(&requests(&rows, 20_000), &config, &|_| Ok(())).unwrap();
        for (rank, &(token, weight)) in ranked.iter().enumerate() {
            let count = drawn.iter().filter(|completion| completion.tokens[0].token == token).count() as f64;
            let expected = 20_000.0 * weight / mass(kept);
            assert!(
                if rank < kept { (count - expected).abs() < 5.0 * expected.sqrt() + 2.0 } else { count == 0.0 },
                "{count} for {expected}"
            );
        }
    }
}

/// 600 outputs over this vocabulary are six chunks, of which the last two are computed again in the backward pass.
#[test]
fn chunked_logits_equal_whole_ones() {
    let mut config = read_json(&repository("tests/data/reference/models/llama/config.json"));
    config["vocab_size"] = 150_000.into();
    let config = Config::parse(serde_json::from_value(config).unwrap()).unwrap();
    let model = Model::random(config, Options::new(Head::Language, Training::Full), 0).unwrap();
    let rows: Rows = (0..6).map(|row| (vec![row], (0..100).map(|at| row * 20_011 + at * 131).collect())).collect();
    assert_same(&train(&model, Head::Language, &rows, 6, true), &train(&model, Head::Language, &rows, 1, true));
}

#[test]
fn lora_shares_one_frozen_base_in_its_stored_precision() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "half");
    sandbox.edit_weights("half", |weights| weights.values_mut().for_each(|w| *w = w.to_dtype(DType::BF16).unwrap()));
    let lora = Training::Lora(Lora { rank: 2, alpha: 4.0, targets: vec!["q_proj".into()], seed: 0 });
    let actor = Model::load(&sandbox.path("half"), Options::new(Head::Language, lora.clone())).unwrap();
    let critic =
        Model::load(&sandbox.path("half"), Options { share: Some(&actor), ..Options::new(Head::Value, lora) }).unwrap();

    let trained: Vec<&str> = critic.parameters().iter().filter(|p| p.trainable).map(|p| p.name.as_str()).collect();
    assert!(
        trained.len() == 6 && trained.iter().all(|name| name.contains("q_proj.lora_") || name.starts_with("score."))
    );
    for parameter in critic.parameters().iter().filter(|parameter| !parameter.trainable) {
        assert!(
            actor.parameters().iter().any(|theirs| theirs.value.id() == parameter.value.id()),
            "{}",
            parameter.name
        );
        assert_eq!(parameter.value.dtype(), if parameter.value.rank() == 2 { DType::BF16 } else { DType::F32 });
    }
}

#[test]
fn gradients_in_bfloat16_are_close_to_those_in_float32() {
    let row = |start: u32| ((3..30).collect(), (0..20).map(|at| 3 + (start + 7 * at) % 200).collect());
    let rows: Rows = (0..4).map(row).collect();
    for name in ["llama3", "qwen2", "qwen3", "gpt2", "llama_critic"] {
        let head = if name == "llama_critic" { Head::Value } else { Head::Language };
        let kernels = Arc::new(Reference { device: Device::Cpu, precision: DType::BF16 });
        let folder = repository("tests/data/reference/models").join(name);
        let rounding = Model::load(&folder, Options { kernels, ..Options::new(head, Training::Full) }).unwrap();
        let [(_, got), (_, want)] =
            [rounding, load(name, head, false)].map(|model| train(&model, head, &rows, 4, true));
        let floor = 1e-3 * want.iter().map(norm).fold(0.0, f64::max);
        for (got, want) in got.iter().zip(&want) {
            assert_eq!(got.dtype(), DType::F32);
            assert!(
                distance(got, want) <= 0.05 * norm(want) + floor,
                "{name}: {} of {}",
                distance(got, want),
                norm(want)
            );
        }
        assert!(
            got.iter().zip(&want).any(|(got, want)| distance(got, want) > 1e-3 * norm(want)),
            "{name} was not rounded"
        );
    }
}
