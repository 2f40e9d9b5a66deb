//! Tensors as slices, and slices shared among threads.

use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;
use std::ops::{Deref, Range};

use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Result, Shape, Storage, Tensor, bail};
use half::{bf16, f16};
use rayon::prelude::*;

use super::dispatch::{Site, vectorized};

/// Elements in a task: enough work to be worth handing to another thread.
pub const GRAIN: usize = 1 << 13;

/// A type that weights are stored in.
pub trait Element: Copy + Send + Sync + 'static {
    fn widen(self) -> f32;

    /// The slice itself, if it needs no widening.
    fn as_floats(_: &[Self]) -> Option<&[f32]> {
        None
    }
}

impl Element for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    fn as_floats(values: &[f32]) -> Option<&[f32]> {
        Some(values)
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

impl Element for f16 {
    /// Without branches, so that it vectorises: scaling by 2¹¹² rebases the exponent, subnormals included.
    #[inline(always)]
    fn widen(self) -> f32 {
        let (sign, rest) = (u32::from(self.to_bits() & 0x8000) << 16, u32::from(self.to_bits() & 0x7fff) << 13);
        let magnitude = (f32::from_bits(rest) * f32::from_bits((127 + 112) << 23)).to_bits();
        let not_finite = if rest >= 0x1f << 23 { 0xff << 23 } else { 0 };
        f32::from_bits(sign | magnitude | not_finite)
    }
}

/// As many as both have room for.
#[inline(always)]
pub fn widen<T: Element>(values: &[T], out: &mut [f32]) {
    for (out, value) in out.iter_mut().zip(values) {
        *out = value.widen();
    }
}

/// Evaluates `$body` with `$data` bound to a tensor's elements from its first on, in whichever [`Element`] type.
macro_rules! with_elements {
    ($tensor:expr, |$data:ident| $body:expr) => {{
        use candle_core::{CpuStorage, Storage};
        let (storage, layout) = $tensor.storage_and_layout();
        let start = layout.start_offset();
        match &*storage {
            Storage::Cpu(CpuStorage::F32(all)) => {
                let $data = &all[start..];
                $body
            }
            Storage::Cpu(CpuStorage::BF16(all)) => {
                let $data = &all[start..];
                $body
            }
            Storage::Cpu(CpuStorage::F16(all)) => {
                let $data = &all[start..];
                $body
            }
            _ => candle_core::bail!("the CPU kernels cannot read {:?}", $tensor),
        }
    }};
}
pub(super) use with_elements;

/// A read lock on a float32 tensor's elements.
pub struct Floats<Guard> {
    storage: Guard,
    range: Range<usize>,
}

impl<Guard: Deref<Target = Storage>> Deref for Floats<Guard> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match &*self.storage {
            Storage::Cpu(CpuStorage::F32(all)) => &all[self.range.clone()],
            _ => unreachable!("checked by `read_strided`"),
        }
    }
}

pub fn read(tensor: &Tensor) -> Result<Floats<impl Deref<Target = Storage>>> {
    crate::require!(tensor.is_contiguous());
    let mut floats = read_strided(tensor)?;
    floats.range.end = floats.range.start + tensor.elem_count();
    Ok(floats)
}

/// The storage from the tensor's first element on.
pub fn read_strided(tensor: &Tensor) -> Result<Floats<impl Deref<Target = Storage>>> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(CpuStorage::F32(all)) = &*storage else { bail!("expected float32 on the CPU, not {tensor:?}") };
    let range = layout.start_offset()..all.len();
    Ok(Floats { storage, range })
}

/// Lends a tensor's elements to be changed. No lock on the same storage may be held meanwhile.
pub fn write(tensor: &Tensor, change: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<()> {
    struct Once<F>(Cell<Option<F>>);
    impl<F: FnOnce(&mut [f32]) -> Result<()>> InplaceOp1 for Once<F> {
        fn name(&self) -> &'static str {
            "rlhf-write"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            match (storage, layout.contiguous_offsets(), self.0.take()) {
                (CpuStorage::F32(all), Some((start, end)), Some(change)) => change(&mut all[start..end]),
                _ => bail!("only a contiguous float32 tensor can be changed in place"),
            }
        }
    }
    tensor.inplace_op1(&Once(Cell::new(Some(change))))
}

/// Calls `work` on each row of `data` with its index, vectorised and in parallel. The last row may be short.
#[inline(always)]
pub fn for_rows<T: Send>(site: impl Site, data: &mut [T], width: usize, work: impl Fn(usize, &mut [T]) + Sync) {
    let rows = GRAIN.div_ceil(width);
    let task = |(task, chunk): (usize, &mut [T])| {
        vectorized(
            site,
            #[inline(always)]
            || {
                for (row, values) in chunk.chunks_mut(width).enumerate() {
                    work(task * rows + row, values);
                }
            },
        );
    };
    if data.len() <= 2 * rows * width && width <= GRAIN {
        data.chunks_mut(rows * width).enumerate().for_each(task);
    } else {
        data.par_chunks_mut(rows * width).enumerate().for_each(task);
    }
}

/// A new tensor whose rows start at zero and are filled by `work`. Zeroing a row just before its use is nearly free.
#[inline(always)]
pub fn from_rows(
    site: impl Site,
    shape: impl Into<Shape>,
    width: usize,
    work: impl Fn(usize, &mut [f32]) + Sync,
) -> Result<Tensor> {
    let mut output = Output::new(shape);
    for_rows(
        site,
        output.room(),
        width,
        #[inline(always)]
        |row, room| {
            room.fill(MaybeUninit::new(0.0));
            // SAFETY: filled on the line above.
            work(row, unsafe { room.assume_init_mut() });
        },
    );
    // SAFETY: `for_rows` visited every element.
    unsafe { output.finish() }
}

/// Room for a tensor that has not been written yet.
pub struct Output {
    values: Vec<f32>,
    shape: Shape,
}

impl Output {
    pub fn new(shape: impl Into<Shape>) -> Self {
        let shape = shape.into();
        Self { values: Vec::with_capacity(shape.elem_count()), shape }
    }

    fn room(&mut self) -> &mut [MaybeUninit<f32>] {
        &mut self.values.spare_capacity_mut()[..self.shape.elem_count()]
    }

    pub fn shared(&mut self) -> Shared {
        Shared(self.values.as_mut_ptr())
    }

    /// # Safety
    /// Every element has been written.
    pub unsafe fn finish(mut self) -> Result<Tensor> {
        // SAFETY: the caller's promise.
        unsafe { self.values.set_len(self.shape.elem_count()) };
        Tensor::from_vec(self.values, self.shape, &Device::Cpu)
    }
}

/// The start of a buffer of which tasks write interleaved but disjoint parts.
#[derive(Clone, Copy)]
pub struct Shared(pub *mut f32);

// SAFETY: writing through the pointer is unsafe, and each writer states why its part is its own.
unsafe impl Send for Shared {}
// SAFETY: as for `Send`.
unsafe impl Sync for Shared {}

impl Shared {
    #[inline(always)]
    pub fn at(self, index: usize) -> *mut f32 {
        self.0.wrapping_add(index)
    }
}

/// Working space that goes back to its thread's stock when dropped, to be used again.
pub struct Scratch(Vec<f32>);

thread_local!(static STOCK: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) });

impl Scratch {
    pub fn take() -> Self {
        Self(STOCK.with_borrow_mut(Vec::pop).unwrap_or_default())
    }

    /// `count` floats of any value. They start on a cache line, so that no vector straddles two.
    pub fn floats(&mut self, count: usize) -> &mut [f32] {
        const LINE: usize = 64;
        if self.0.len() < count + LINE / 4 {
            self.0 = vec![0.0; count + LINE / 4];
        }
        let start = self.0.as_ptr().addr().wrapping_neg() % LINE / 4;
        &mut self.0[start..start + count]
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        STOCK.with_borrow_mut(|stock| stock.push(std::mem::take(&mut self.0)));
    }
}
