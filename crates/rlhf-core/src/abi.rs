//! The C ABI, field for field as in `include/rlhf.h`, which is the specification.
//!
//! These structs grow with the ABI's minor version. Start from `Default::default()`, which sets `size` and zeroes
//! the rest, and assign the fields.

#![allow(missing_docs)]

use std::ffi::{c_char, c_void};

pub const MAJOR: u32 = 1;
pub const MINOR: u32 = 3;

pub const OK: i32 = 0;
pub const ERROR: i32 = 1;

pub const KIND_REWARD: u32 = 1;
pub const KIND_SHAPER: u32 = 2;
pub const KIND_ADVANTAGE: u32 = 3;
pub const KIND_KL: u32 = 4;
pub const KIND_KL_CONTROL: u32 = 5;
pub const KIND_POLICY_LOSS: u32 = 6;
pub const KIND_PARALLEL: u32 = 7;
pub const KIND_PREFERENCE_LOSS: u32 = 8;

pub const FLAG_SURROGATE: u32 = 0x01;

pub type Entry = unsafe extern "C" fn() -> *const Library;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Text {
    pub data: *const c_char,
    pub length: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Param {
    pub name: *const c_char,
    pub default_value: *const c_char,
    pub about: *const c_char,
}

/// A struct that begins with its size. The other side's may be shorter or longer than ours, so it is copied, and never
/// borrowed.
///
/// # Safety
/// The struct's first field is its size, its default is zero in the rest, and any bytes are valid in each field.
#[doc(hidden)]
pub unsafe trait Growing: Default {
    /// Where each field after `size` ends.
    const ENDS: &[usize];

    /// The length of the whole fields that both sides have.
    ///
    /// # Safety
    /// `raw` is valid for as many bytes as its first field says.
    unsafe fn shared_bytes(raw: *const Self) -> usize {
        // SAFETY: the caller's promise.
        let size = unsafe { raw.cast::<usize>().read() };
        Self::ENDS.iter().copied().rfind(|&end| end <= size).unwrap_or(0)
    }

    /// A copy in which the fields that the other side lacks are zero.
    ///
    /// # Safety
    /// As for [`shared_bytes`](Self::shared_bytes).
    unsafe fn read_from(raw: *const Self) -> Self {
        let mut copy = Self::default();
        // SAFETY: both structs are that long.
        unsafe { raw.cast::<u8>().copy_to_nonoverlapping((&raw mut copy).cast(), Self::shared_bytes(raw)) };
        copy
    }

    /// Gives a copy back, without the fields that the other side lacks.
    ///
    /// # Safety
    /// `self` was read from `raw`, which may be written, and has the same `size` still.
    unsafe fn write_back(&self, raw: *mut Self) {
        // SAFETY: both structs are that long.
        unsafe { raw.cast::<u8>().copy_from_nonoverlapping((&raw const *self).cast(), Self::shared_bytes(raw)) }
    }
}

/// Declares structs that begin with their size and for which all zeros is a valid value.
macro_rules! growing {
    ($(struct $name:ident { $($field:ident: $type:ty,)+ })+) => {$(
        #[repr(C)]
        #[derive(Clone, Copy)]
        #[non_exhaustive]
        pub struct $name {
            pub size: usize,
            $(pub $field: $type,)+
        }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: every field is an integer, a raw pointer or an optional function pointer.
                Self { size: size_of::<Self>(), ..unsafe { std::mem::zeroed() } }
            }
        }

        // SAFETY: as for `default`.
        unsafe impl Growing for $name {
            const ENDS: &[usize] = &[$(std::mem::offset_of!($name, $field) + size_of::<$type>()),+];
        }
    )+};
}

growing! {
    struct Host {
        context: *mut c_void,
        error: Option<unsafe extern "C" fn(*const Host, *const c_char)>,
        metric: Option<unsafe extern "C" fn(*const Host, *const c_char, f64)>,
        write: Option<unsafe extern "C" fn(*const Host, *const u8, usize)>,
    }

    struct Response {
        prompt: Text,
        text: Text,
        ground_truth: Text,
        data_source: Text,
        extra_json: Text,
        token_count: usize,
        tokens: *const u32,
        mask: *const u8,
        max_tokens: usize,
        truncated: u32,
    }

    struct AdvantageBatch {
        sequences: usize,
        offsets: *const usize,
        rewards: *const f32,
        mask: *const u8,
        groups: *const u32,
        values: *const f32,
        baselines: *const f32,
        old_log_probs: *const f32,
        sum_pi_squared: *const f32,
        component_count: usize,
        component_names: *const *const c_char,
        components: *const f32,
        advantages: *mut f32,
        returns: *mut f32,
    }

    struct KlBatch {
        tokens: usize,
        log_probs: *const f32,
        ref_log_probs: *const f32,
        values: *mut f32,
        derivatives: *mut f32,
    }

    struct Progress {
        step: u64,
        total_steps: u64,
    }

    struct LossBatch {
        sequences: usize,
        offsets: *const usize,
        log_probs: *const f32,
        old_log_probs: *const f32,
        advantages: *const f32,
        mask: *const u8,
        importance: *const f32,
        weights: *const f32,
        keys: *const u64,
        total_tokens: usize,
        total_sequences: usize,
        ref_log_probs: *const f32,
        entropy: *const f32,
        tokens: *const u32,
    }

    struct PairBatch {
        pairs: usize,
        scores: *const f64,
        references: *const f64,
        lengths: *const usize,
        margins: *const f64,
        losses: *mut f32,
        derivatives: *mut f32,
        rewards: *mut f32,
    }

    struct Cluster {
        ranks: usize,
        ranks_per_node: usize,
        query_heads: usize,
        key_heads: usize,
        memory_bytes: u64,
        block_count: usize,
        block_bytes: *const u64,
        experts: usize,
    }

    struct Plan {
        sharded: u32,
        shard_ranks: usize,
        sequence_ranks: usize,
        prefetch: u32,
        gather_for_sampling: u32,
        tensor_ranks: usize,
        expert_ranks: usize,
        bfloat16_gradients: u32,
    }

    struct Work {
        workers: usize,
        token_budget: usize,
        sequences: usize,
        prompts: *const u32,
        prompt_lengths: *const usize,
        response_lengths: *const usize,
    }

    struct Plugin {
        kind: u32,
        needs: u32,
        flags: u32,
        name: *const c_char,
        version: *const c_char,
        about: *const c_char,
        aliases: *const c_char,
        data_sources: *const c_char,
        param_count: usize,
        params: *const Param,
        create: Option<unsafe extern "C" fn(*const Host, *const *const c_char, *mut *mut c_void) -> i32>,
        destroy: Option<unsafe extern "C" fn(*mut c_void)>,
        save: Option<unsafe extern "C" fn(*mut c_void, *const Host) -> i32>,
        load: Option<unsafe extern "C" fn(*mut c_void, *const Host, *const u8, usize) -> i32>,
        check_truth: Option<unsafe extern "C" fn(*mut c_void, *const Host, Text) -> i32>,
        score: Option<unsafe extern "C" fn(*mut c_void, *const Host, *const Response, *mut f64) -> i32>,
        shape: Option<unsafe extern "C" fn(*mut c_void, *const Host, *const Response, *mut f32) -> i32>,
        estimate: Option<unsafe extern "C" fn(*mut c_void, *const Host, *const AdvantageBatch) -> i32>,
        divergence: Option<unsafe extern "C" fn(*mut c_void, *const Host, *const KlBatch) -> i32>,
        coefficient: Option<unsafe extern "C" fn(*mut c_void, *const Host, *const Progress, *mut f64) -> i32>,
        observe: Option<unsafe extern "C" fn(*mut c_void, *const Host, f64, u64) -> i32>,
        prepare: Option<unsafe extern "C" fn(*mut c_void, *const Host, *const LossBatch) -> i32>,
        loss: Option<unsafe extern "C" fn(*mut c_void, *const Host, *const LossBatch, *mut f64, *mut f32) -> i32>,
        plan: Option<unsafe extern "C" fn(*mut c_void, *const Host, *const Cluster, *mut Plan) -> i32>,
        balance: Option<unsafe extern "C" fn(*mut c_void, *const Host, *const Work, *mut u32) -> i32>,
        compare: Option<unsafe extern "C" fn(*mut c_void, *const Host, *const PairBatch) -> i32>,
    }

    struct Library {
        abi_major: u32,
        abi_minor: u32,
        plugin_count: usize,
        plugins: *const *const Plugin,
    }
}
