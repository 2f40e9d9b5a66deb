//! The C ABI. It mirrors `include/rlhf.h` field for field, and that header documents each field.
//!
//! These structs gain fields with each minor version of the ABI. To build one, start from `Default::default()`, which
//! sets `size` and zeroes everything else, and then assign the fields.

#![allow(missing_docs)]

use std::ffi::{c_char, c_void};

pub const MAJOR: u32 = 1;
pub const MINOR: u32 = 4;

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
pub const KIND_CURRICULUM: u32 = 9;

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

/// An ABI struct whose first field is its size. The host and the plugin may have been built with different versions of
/// it, so the other side's struct may be shorter or longer than ours. It is therefore always copied, and never
/// borrowed.
///
/// # Safety
/// The struct's first field must be its size, its default must be zero in all other fields, and any bit pattern must be
/// valid for each field.
#[doc(hidden)]
pub unsafe trait Growing: Default {
    /// The byte offset at which each field after `size` ends.
    const ENDS: &[usize];

    /// Returns the length in bytes of the complete fields that both sides have.
    ///
    /// # Safety
    /// `raw` must be valid for as many bytes as its first field says.
    unsafe fn shared_bytes(raw: *const Self) -> usize {
        // SAFETY: the caller guarantees that `raw` is valid, and its first field is a `usize`.
        let size = unsafe { raw.cast::<usize>().read() };
        Self::ENDS.iter().copied().rfind(|&end| end <= size).unwrap_or(0)
    }

    /// Copies the other side's struct. Fields that it lacks are zero in the copy.
    ///
    /// # Safety
    /// `raw` must be valid for as many bytes as its first field says.
    unsafe fn read_from(raw: *const Self) -> Self {
        let mut copy = Self::default();
        // SAFETY: both structs are at least `shared_bytes` long.
        unsafe { raw.cast::<u8>().copy_to_nonoverlapping((&raw mut copy).cast(), Self::shared_bytes(raw)) };
        copy
    }

    /// Writes a copy back to the other side's struct, skipping the fields that it lacks.
    ///
    /// # Safety
    /// `self` must have been read from `raw` and must still have the same `size`, and `raw` must be writable.
    unsafe fn write_back(&self, raw: *mut Self) {
        // SAFETY: both structs are at least `shared_bytes` long.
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

        // SAFETY: `size` is the first field, and the others are integers or pointers that default to zero.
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
        turn_ids: *const u32,
        roles: *const *const c_char,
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

    struct Selection {
        batch: u64,
        seed: u64,
        batch_size: usize,
        row_count: u64,
    }

    struct Group {
        batch: u64,
        row: u64,
        count: usize,
        scores: *const f64,
        episode_bytes: usize,
        episodes: *const u8,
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
        select: Option<unsafe extern "C" fn(*mut c_void, *const Host, *const Selection, *mut u64) -> i32>,
        record: Option<unsafe extern "C" fn(*mut c_void, *const Host, *const Group) -> i32>,
        replay: Option<unsafe extern "C" fn(*mut c_void, *const Host, *const Selection) -> i32>,
    }

    struct Library {
        abi_major: u32,
        abi_minor: u32,
        plugin_count: usize,
        plugins: *const *const Plugin,
    }
}
