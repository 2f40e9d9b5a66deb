//! The C functions that [`export_plugins!`](crate::export_plugins) exports. Plugins do not use this module directly.
//!
//! Every `unsafe` block here relies on the host contract in `rlhf.h`: pointers are valid for the stated lengths until
//! the call returns, text is UTF-8, masks are 0 or 1, and calls on one instance do not overlap. The host's structs may
//! be shorter or longer than ours, so they are accessed only through [`Growing`].

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::offset_of;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use crate::abi::Growing;
use crate::{
    Advantage, AdvantageBatch, Cluster, Curriculum, Group, Kl, KlControl, LossBatch, Needs, Pair, Parallel, Params,
    Plan, Plugin, PolicyLoss, PreferenceLoss, Progress, Report, Response, Result, Reward, Selection, Shaper, Side,
    Work, abi,
};

/// A library's descriptors, built on first use and never freed.
#[derive(Default)]
pub struct Table(OnceLock<SharedLibrary>);

struct SharedLibrary(abi::Library);

// SAFETY: the pointers lead to leaked data that is never changed.
unsafe impl Send for SharedLibrary {}
// SAFETY: the data is never changed, so threads can share it.
unsafe impl Sync for SharedLibrary {}

impl Table {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn get(&'static self, version: &str, describe: fn() -> Vec<abi::Plugin>) -> *const abi::Library {
        let build = || {
            let version = leak(version);
            let leak_plugin = |plugin| &raw const *Box::leak(Box::new(abi::Plugin { version, ..plugin }));
            let plugins = describe().into_iter().map(leak_plugin).collect::<Vec<_>>().leak();
            SharedLibrary(abi::Library {
                abi_major: abi::MAJOR,
                abi_minor: abi::MINOR,
                plugin_count: plugins.len(),
                plugins: plugins.as_ptr(),
                ..Default::default()
            })
        };
        &self.0.get_or_init(build).0
    }
}

pub fn reward<P: Reward>() -> abi::Plugin {
    let data_sources = leak(&P::DATA_SOURCES.join(","));
    let common = common_fields::<P>(abi::KIND_REWARD, false);
    abi::Plugin { check_truth: Some(check_truth::<P>), score: Some(score::<P>), data_sources, ..common }
}

pub fn shaper<P: Shaper>() -> abi::Plugin {
    abi::Plugin { shape: Some(shape::<P>), ..common_fields::<P>(abi::KIND_SHAPER, false) }
}

pub fn advantage<P: Advantage>() -> abi::Plugin {
    abi::Plugin { estimate: Some(estimate::<P>), ..common_fields::<P>(abi::KIND_ADVANTAGE, false) }
}

pub fn kl<P: Kl>() -> abi::Plugin {
    abi::Plugin { divergence: Some(divergence::<P>), ..common_fields::<P>(abi::KIND_KL, P::SURROGATE) }
}

pub fn kl_control<P: KlControl>() -> abi::Plugin {
    let common = common_fields::<P>(abi::KIND_KL_CONTROL, false);
    abi::Plugin { coefficient: Some(coefficient::<P>), observe: Some(observe::<P>), ..common }
}

pub fn policy_loss<P: PolicyLoss>() -> abi::Plugin {
    let common = common_fields::<P>(abi::KIND_POLICY_LOSS, P::SURROGATE);
    abi::Plugin { prepare: Some(prepare::<P>), loss: Some(loss::<P>), ..common }
}

pub fn preference_loss<P: PreferenceLoss>() -> abi::Plugin {
    abi::Plugin { compare: Some(compare::<P>), ..common_fields::<P>(abi::KIND_PREFERENCE_LOSS, P::SURROGATE) }
}

pub fn curriculum<P: Curriculum>() -> abi::Plugin {
    let common = common_fields::<P>(abi::KIND_CURRICULUM, false);
    abi::Plugin { select: Some(select::<P>), record: Some(record::<P>), replay: Some(replay::<P>), ..common }
}

pub fn parallel<P: Parallel>() -> abi::Plugin {
    abi::Plugin { plan: Some(plan::<P>), balance: Some(balance::<P>), ..common_fields::<P>(abi::KIND_PARALLEL, false) }
}

/// Returns a descriptor with the fields that are the same for every kind of plugin.
fn common_fields<P: Plugin>(kind: u32, surrogate: bool) -> abi::Plugin {
    let params = P::PARAMS.iter().map(|param| abi::Param {
        name: leak(param.name),
        default_value: leak(param.default),
        about: leak(param.about),
    });
    abi::Plugin {
        kind,
        needs: P::NEEDS.bits(),
        flags: if surrogate { abi::FLAG_SURROGATE } else { 0 },
        name: leak(P::NAME),
        about: leak(P::ABOUT),
        aliases: leak(&P::ALIASES.join(",")),
        param_count: P::PARAMS.len(),
        params: params.collect::<Vec<_>>().leak().as_ptr(),
        create: Some(create::<P>),
        destroy: Some(destroy::<P>),
        save: Some(save::<P>),
        load: Some(load::<P>),
        ..Default::default()
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

fn leak(text: &str) -> *const c_char {
    c_string(text).into_raw()
}

/// Runs a plugin's code, and passes its metrics and any error to the host. A panic becomes an error, because unwinding
/// out of a C function would abort the process.
unsafe fn run_guarded(host: *const abi::Host, body: impl FnOnce(&mut Report) -> Result<()>) -> i32 {
    let mut report = Report::default();
    let outcome = catch_unwind(AssertUnwindSafe(|| body(&mut report))).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(format!("it panicked: {}", message.unwrap_or("no message")).into())
    });
    // SAFETY: the host contract holds; the host copies the strings.
    unsafe {
        let services = abi::Host::read_from(host);
        if let Some(metric) = services.metric {
            for (name, value) in report.iter() {
                metric(host, c_string(name).as_ptr(), value);
            }
        }
        if let (Err(cause), Some(error)) = (&outcome, services.error) {
            error(host, c_string(&cause.to_string()).as_ptr());
        }
    }
    if outcome.is_ok() { abi::OK } else { abi::ERROR }
}

/// Copies one of the host's structs. It fails unless the struct includes the field at offset `last_needed`. Later
/// fields that the host lacks are zero.
unsafe fn read<T: Growing>(raw: *const T, last_needed: usize) -> Result<T> {
    // SAFETY: the host contract holds.
    if unsafe { T::shared_bytes(raw) } <= last_needed {
        return Err(format!("the host's `{}` is too short; upgrade the host", std::any::type_name::<T>()).into());
    }
    // SAFETY: the host contract holds.
    Ok(unsafe { T::read_from(raw) })
}

/// Borrows an input array. The slice is empty if the host passed NULL.
unsafe fn input<'a, T>(data: *const T, count: usize) -> &'a [T] {
    // SAFETY: the host contract holds.
    if data.is_null() || count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, count) } }
}

unsafe fn output<'a, T>(data: *mut T, count: usize) -> &'a mut [T] {
    // SAFETY: the host contract holds; outputs overlap nothing.
    if count == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(data, count) } }
}

unsafe fn text<'a>(raw: abi::Text) -> Option<&'a str> {
    // SAFETY: the host contract holds.
    (!raw.data.is_null()).then(|| unsafe { std::str::from_utf8_unchecked(input(raw.data.cast(), raw.length)) })
}

unsafe fn response<'a>(raw: *const abi::Response) -> Result<Response<'a>> {
    // SAFETY: the host contract holds.
    unsafe {
        let raw = read(raw, offset_of!(abi::Response, mask))?;
        Ok(Response {
            prompt: text(raw.prompt).unwrap_or_default(),
            text: text(raw.text).unwrap_or_default(),
            ground_truth: text(raw.ground_truth),
            data_source: text(raw.data_source).unwrap_or_default(),
            extra_json: text(raw.extra_json).unwrap_or_default(),
            tokens: input(raw.tokens, raw.token_count),
            mask: input(raw.mask.cast(), raw.token_count),
            max_tokens: raw.max_tokens,
            truncated: raw.truncated != 0,
        })
    }
}

unsafe fn loss_batch<'a>(raw: *const abi::LossBatch) -> Result<LossBatch<'a>> {
    // SAFETY: the host contract holds.
    unsafe {
        let raw = read(raw, offset_of!(abi::LossBatch, total_sequences))?;
        let offsets = input(raw.offsets, raw.sequences + 1);
        let tokens = offsets[raw.sequences];
        Ok(LossBatch {
            offsets,
            log_probs: input(raw.log_probs, tokens),
            old_log_probs: input(raw.old_log_probs, tokens),
            advantages: input(raw.advantages, tokens),
            mask: input(raw.mask.cast(), tokens),
            importance: input(raw.importance, tokens),
            weights: input(raw.weights, tokens),
            keys: input(raw.keys, raw.sequences),
            total_tokens: raw.total_tokens,
            total_sequences: raw.total_sequences,
            ref_log_probs: input(raw.ref_log_probs, tokens),
            entropy: input(raw.entropy, tokens),
            tokens: input(raw.tokens, tokens),
        })
    }
}

unsafe fn selection(raw: *const abi::Selection) -> Result<Selection> {
    // SAFETY: the host contract holds.
    let abi::Selection { batch, seed, batch_size, row_count, .. } =
        unsafe { read(raw, offset_of!(abi::Selection, row_count))? };
    Ok(Selection { batch, seed, batch_size, row_count })
}

unsafe fn write(host: *const abi::Host, bytes: &[u8]) -> Result<()> {
    // SAFETY: the host contract holds; the host copies the bytes.
    unsafe {
        let write = abi::Host::read_from(host).write.ok_or("the host cannot take saved state")?;
        write(host, bytes.as_ptr(), bytes.len());
    }
    Ok(())
}

unsafe extern "C" fn create<P: Plugin>(
    host: *const abi::Host,
    values: *const *const c_char,
    this: *mut *mut c_void,
) -> i32 {
    // SAFETY: the host contract holds.
    unsafe {
        run_guarded(host, |_| {
            let mut params = Params(Vec::new());
            for (param, &value) in P::PARAMS.iter().zip(input(values, P::PARAMS.len())) {
                params.0.push((param.name, CStr::from_ptr(value).to_str()?));
            }
            *this = Box::into_raw(Box::new(P::new(&params)?)).cast();
            Ok(())
        })
    }
}

unsafe extern "C" fn destroy<P: Plugin>(this: *mut c_void) {
    // SAFETY: `this` is the box that `create` made, and this is its last use.
    let plugin = unsafe { Box::from_raw(this.cast::<P>()) };
    // The panic hook has already printed a panic in `drop`, and the ABI has no way to return it.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(plugin)));
}

/// Declares the ABI functions that act on an instance. Each body sees the instance as `&mut P`.
macro_rules! methods {
    ($(
        fn $name:ident<P: $kind:ident>($this:ident, $host:ident, $report:pat $(, $arg:ident: $type:ty)*) $body:block
    )+) => {$(
        unsafe extern "C" fn $name<P: $kind>(this: *mut c_void, $host: *const abi::Host $(, $arg: $type)*) -> i32 {
            // SAFETY: the host contract holds; `this` is the box that `create` made.
            unsafe {
                let $this = &mut *this.cast::<P>();
                run_guarded($host, |$report| $body)
            }
        }
    )+};
}

methods! {
    fn save<P: Plugin>(plugin, host, _) {
        write(host, &plugin.save())
    }

    fn load<P: Plugin>(plugin, host, _, bytes: *const u8, count: usize) {
        plugin.load(input(bytes, count))
    }

    fn check_truth<P: Reward>(plugin, host, _, ground_truth: abi::Text) {
        plugin.check_truth(text(ground_truth))
    }

    fn score<P: Reward>(plugin, host, details, raw: *const abi::Response, score: *mut f64) {
        *score = plugin.score(&response(raw)?, details)?;
        Ok(())
    }

    fn shape<P: Shaper>(plugin, host, _, raw: *const abi::Response, rewards: *mut f32) {
        let response = response(raw)?;
        plugin.shape(&response, output(rewards, response.tokens.len()))
    }

    fn estimate<P: Advantage>(plugin, host, _, raw: *const abi::AdvantageBatch) {
        let raw = read(raw, offset_of!(abi::AdvantageBatch, returns))?;
        let offsets = input(raw.offsets, raw.sequences + 1);
        let tokens = offsets[raw.sequences];
        let mut components = Vec::new();
        for (index, &name) in input(raw.component_names, raw.component_count).iter().enumerate() {
            let values = input(raw.components.add(index * raw.sequences), raw.sequences);
            components.push((CStr::from_ptr(name).to_str()?, values));
        }
        let mut roles = Vec::new();
        let mut turn_ids = &[][..];
        if P::NEEDS.contains(Needs::TURNS) {
            turn_ids = input(raw.turn_ids, tokens);
            for &role in input(raw.roles, raw.sequences) {
                roles.push(CStr::from_ptr(role).to_str()?);
            }
        }
        let batch = AdvantageBatch {
            offsets,
            rewards: input(raw.rewards, tokens),
            mask: input(raw.mask.cast(), tokens),
            group_ids: input(raw.groups, raw.sequences),
            values: input(raw.values, tokens),
            baselines: input(raw.baselines, raw.sequences),
            old_log_probs: input(raw.old_log_probs, tokens),
            sum_pi_squared: input(raw.sum_pi_squared, tokens),
            components: &components,
            turn_ids,
            roles: &roles,
        };
        plugin.estimate(&batch, output(raw.advantages, tokens), output(raw.returns, tokens))
    }

    fn divergence<P: Kl>(plugin, host, _, raw: *const abi::KlBatch) {
        let raw = read(raw, offset_of!(abi::KlBatch, derivatives))?;
        let policy = input(raw.log_probs, raw.tokens);
        let reference = input(raw.ref_log_probs, raw.tokens);
        let values = output(raw.values, raw.tokens);
        let derivatives = output(raw.derivatives, raw.tokens);
        for token in 0..raw.tokens {
            let (value, derivative) = plugin.divergence(policy[token].into(), reference[token].into());
            values[token] = value as f32;
            derivatives[token] = derivative as f32;
        }
        Ok(())
    }

    fn coefficient<P: KlControl>(plugin, host, _, raw: *const abi::Progress, coefficient: *mut f64) {
        let abi::Progress { step, total_steps, .. } = read(raw, offset_of!(abi::Progress, step))?;
        *coefficient = plugin.coefficient(&Progress { step, total_steps })?;
        Ok(())
    }

    fn observe<P: KlControl>(plugin, host, _, kl: f64, samples: u64) {
        plugin.observe(kl, samples)
    }

    fn prepare<P: PolicyLoss>(plugin, host, _, raw: *const abi::LossBatch) {
        plugin.prepare(&loss_batch(raw)?)
    }

    fn loss<P: PolicyLoss>(plugin, host, metrics, raw: *const abi::LossBatch, loss: *mut f64, gradient: *mut f32) {
        let batch = loss_batch(raw)?;
        *loss = plugin.loss(&batch, output(gradient, batch.mask.len()), metrics)?;
        Ok(())
    }

    fn compare<P: PreferenceLoss>(plugin, host, _, raw: *const abi::PairBatch) {
        let raw = read(raw, offset_of!(abi::PairBatch, rewards))?;
        let sides = 2 * raw.pairs;
        let scores = input(raw.scores, sides);
        let references = input(raw.references, sides);
        let lengths = input(raw.lengths, sides);
        let side = |index: usize| Side { score: scores[index], reference: references[index], length: lengths[index] };
        let derivatives = output(raw.derivatives, sides);
        let rewards = output(raw.rewards, sides);
        for (index, loss) in output(raw.losses, raw.pairs).iter_mut().enumerate() {
            let pair = Pair { chosen: side(2 * index), rejected: side(2 * index + 1), margin: *raw.margins.add(index) };
            let (value, score_derivatives) = plugin.loss(&pair);
            *loss = value as f32;
            for (which, side) in [pair.chosen, pair.rejected].iter().enumerate() {
                derivatives[2 * index + which] = score_derivatives[which] as f32;
                rewards[2 * index + which] = plugin.reward(side) as f32;
            }
        }
        Ok(())
    }

    fn select<P: Curriculum>(plugin, host, _, raw: *const abi::Selection, rows: *mut u64) {
        let selection = selection(raw)?;
        plugin.select(&selection, output(rows, selection.batch_size))
    }

    fn record<P: Curriculum>(plugin, host, _, raw: *const abi::Group) {
        let raw = read(raw, offset_of!(abi::Group, episodes))?;
        let scores = input(raw.scores, raw.count);
        let episodes = input(raw.episodes, raw.episode_bytes);
        plugin.record(&Group { batch: raw.batch, row: raw.row, scores, episodes })
    }

    fn replay<P: Curriculum>(plugin, host, _, raw: *const abi::Selection) {
        write(host, &plugin.replay(&selection(raw)?)?.concat())
    }

    fn plan<P: Parallel>(plugin, host, _, raw: *const abi::Cluster, raw_plan: *mut abi::Plan) {
        let raw = read(raw, offset_of!(abi::Cluster, key_heads))?;
        let abi::Cluster { ranks, ranks_per_node, query_heads, key_heads, memory_bytes, experts, .. } = raw;
        let block_bytes = input(raw.block_bytes, raw.block_count);
        let mut raw_copy = read(raw_plan, offset_of!(abi::Plan, sequence_ranks))?;
        let mut plan = Plan::from_raw(&raw_copy).ok_or("the plan is of a newer kind; rebuild this plugin")?;
        let cluster = Cluster { ranks, ranks_per_node, query_heads, key_heads, memory_bytes, block_bytes, experts };
        plugin.plan(&cluster, &mut plan)?;
        plan.write_to(&mut raw_copy);
        raw_copy.write_back(raw_plan);
        Ok(())
    }

    fn balance<P: Parallel>(plugin, host, _, raw: *const abi::Work, owners: *mut u32) {
        let raw = read(raw, offset_of!(abi::Work, response_lengths))?;
        let work = Work {
            workers: raw.workers,
            token_budget: raw.token_budget,
            prompts: input(raw.prompts, raw.sequences),
            prompt_lengths: input(raw.prompt_lengths, raw.sequences),
            response_lengths: input(raw.response_lengths, raw.sequences),
        };
        plugin.balance(&work, output(owners, raw.sequences))
    }
}
