//! In every family, packing, sharing, batching and caching change nothing but the cost.

use std::sync::Arc;

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use rlhf_kernels::{Cpu, CpuBf16, Kernels};
use rlhf_model::{EngineConfig, Footprint, Head, Model, Options, Pack, Sequence, Training};

use crate::common::{Sandbox, distance};
use crate::runtime::{
    Rows, assert_same, check_prefix_cache, fill_adapters, lora, prefix_trees, requests, sampler, sequences,
    short_prompts, train,
};
use crate::seeded;
use crate::tiny::FAMILIES;

pub fn load(family: &str, options: Options) -> Model {
    let sandbox = Sandbox::new();
    let model = Model::load(&sandbox.path(&sandbox.add_family(family)), options).unwrap();
    fill_adapters(&model);
    model
}

fn frozen<'a>() -> Options<'a> {
    Options::new(Head::Language, Training::Frozen)
}

/// So many trees for each family but the control, all different.
fn for_each_family(count: usize, check: impl Fn(&str, &[Rows])) {
    let mut runner = TestRunner::new(seeded(1));
    for family in &FAMILIES[1..] {
        println!("{family}");
        check(family, &Vec::from_iter((0..count).map(|_| prefix_trees().new_tree(&mut runner).unwrap().current())));
    }
}

fn cache_of(model: &Model, tokens: usize, sequences: usize) -> usize {
    Footprint::of(model.config(), &frozen()).unwrap().cache.bytes(tokens, sequences) as usize
}

#[test]
fn shared_prefixes_and_recomputation_equal_separate_sequences() {
    for_each_family(4, |family, trees| {
        let [model, recomputing] = [false, true]
            .map(|recompute| load(family, Options { recompute, ..Options::new(Head::Language, Training::Full) }));
        for rows in trees {
            let shared = train(&model, Head::Language, rows, rows.len(), true);
            assert_same(&shared, &train(&model, Head::Language, rows, 1, false));
            assert_same(&shared, &train(&model, Head::Language, rows, rows.len(), false));
            let recomputed = train(&recomputing, Head::Language, rows, rows.len(), true);
            assert!(recomputed.1.iter().zip(&shared.1).all(|(a, b)| distance(a, b) == 0.0));
        }
    });
}

/// In a cache so small that responses are preempted.
#[test]
fn a_token_has_the_same_bits_in_any_pack_and_in_the_sampler() {
    for_each_family(4, |family, trees| {
        let rounding: Arc<dyn Kernels> = Arc::new(CpuBf16::fastest());
        let ways = [
            frozen(),
            Options { kernels: rounding.clone(), ..Options::new(Head::Language, Training::Full) },
            Options { kernels: rounding, ..Options::new(Head::Language, lora("all-linear")) },
            Options { int8: true, kernels: Arc::new(Cpu), ..frozen() },
        ];
        for (at, (options, rows)) in ways.into_iter().zip(trees).enumerate() {
            let model = load(family, options);
            let roomy = sampler(0.8, 100, 1 << 30);
            let least = rows.iter().map(|(prompt, _)| roomy.tokens_for_one(prompt.len())).max().unwrap();
            let tight = EngineConfig { graphs: at % 2 == 0, ..sampler(0.8, 5, cache_of(&model, least + 64, 3)) };
            let [roomy, drawn] = [roomy, tight].map(|it| model.sample(&requests(rows, 3), &it, &|_| Ok(())).unwrap());
            assert!(roomy == drawn, "way {at}");
            let response = |at: usize| drawn[at].tokens.iter().map(|drawn| drawn.token).collect();
            let sampled: Rows = (0..drawn.len()).map(|at| (rows[at / 3].0.clone(), response(at))).collect();
            let scored = model.token_stats(&Pack::new(&sequences(&sampled), true).unwrap(), 0.8).unwrap();
            assert!(scored.into_iter().eq(drawn.iter().flat_map(|it| &it.tokens).map(|it| it.stats)), "way {at}");
        }
    });
}

#[test]
fn the_prefix_cache_hands_on_windows_and_states() {
    for_each_family(6, |family, trees| {
        let model = load(family, frozen());
        let check = |(at, rows): (usize, &Rows)| check_prefix_cache(&model, rows, at * at, 256 + 80 * at, at % 2 == 1);
        assert!(trees.iter().enumerate().map(check).sum::<usize>() > 200);
    });
}

/// Without freeing, this cache would hold less than one.
#[test]
fn a_sliding_window_frees_its_pages() {
    let model = load("mistral", frozen());
    let rows = short_prompts(4);
    let cache_bytes = 256 * Footprint::of(model.config(), &frozen()).unwrap().cache.token() as usize;
    let config = EngineConfig { max_new_tokens: 600, end_tokens: Vec::new(), ..sampler(1.0, 64, cache_bytes) };
    let (drawn, occupancy) =
        model.sample_until(&requests(&rows, 1), &config, Default::default(), &|_| Ok(()), |_, it| it).unwrap();
    assert_eq!((occupancy.steps, occupancy.preemptions), (599, 0));
    let response: Vec<u32> = drawn[3].tokens.iter().map(|drawn| drawn.token).collect();
    let pack = Pack::new(&[Sequence { prompt: &rows[3].0, response: &response }], false).unwrap();
    assert!(model.token_stats(&pack, 1.0).unwrap().iter().eq(drawn[3].tokens.iter().map(|it| &it.stats)));
}

/// The routers' biases only choose, so a change to them stands for rounding that goes the other way.
#[test]
fn the_trainer_takes_the_samplers_routes_until_it_forgets_them() {
    let sandbox = Sandbox::new();
    let folder = sandbox.add_family("deepseek_v3");
    // The last block routes only the rows that predict, so an earlier one must have experts too.
    sandbox.edit_json(&format!("{folder}/config.json"), |config| config["first_k_dense_replace"] = 0.into());
    let model = Model::random(rlhf_model::Config::read(&sandbox.path(&folder)).unwrap(), frozen(), 0).unwrap();
    let rows = short_prompts(3);
    let config = EngineConfig { graphs: true, ..sampler(1.0, 4, 1 << 30) };
    let (drawn, routes) = model.record_routes(|| model.sample(&requests(&rows, 2), &config, &|_| Ok(()))).unwrap();
    model.replay_routes(routes);
    for bias in model.parameters().iter().filter(|parameter| parameter.name.ends_with("correction_bias")) {
        bias.value.slice_set(&bias.value.neg().unwrap(), 0, 0).unwrap();
    }
    let response = |at: usize| drawn[at].tokens.iter().map(|drawn| drawn.token).collect();
    let sampled: Rows = (0..drawn.len()).map(|at| (rows[at / 2].0.clone(), response(at))).collect();
    let agrees = || {
        let scored = model.token_stats(&Pack::new(&sequences(&sampled), true).unwrap(), 1.0).unwrap();
        scored.into_iter().eq(drawn.iter().flat_map(|it| &it.tokens).map(|it| it.stats))
    };
    assert!(agrees());
    model.forget_routes();
    assert!(!agrees());
}
