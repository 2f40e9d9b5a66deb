//! Tensors as slices, and slices shared among threads.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::{Deref, Range};

use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Result, Shape, Storage, Tensor, bail};
use rayon::prelude::*;

use super::dispatch::{Site, vectorized};
use super::element::Precision;

/// Elements in a task: enough work to be worth handing to another thread.
pub const GRAIN: usize = 1 << 13;

/// A read lock on a tensor's elements.
pub struct Elements<T, Guard> {
    storage: Guard,
    range: Range<usize>,
    element: PhantomData<T>,
}

fn all_elements<T: Precision>(storage: &Storage) -> Option<&[T]> {
    if let Storage::Cpu(storage) = storage { T::cpu_storage_as_slice(storage).ok() } else { None }
}

impl<T: Precision, Guard: Deref<Target = Storage>> Deref for Elements<T, Guard> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &all_elements(&self.storage).expect("checked by `read_strided`")[self.range.clone()]
    }
}

pub fn read<T: Precision>(tensor: &Tensor) -> Result<Elements<T, impl Deref<Target = Storage>>> {
    crate::require!(tensor.is_contiguous());
    let mut elements = read_strided(tensor)?;
    elements.range.end = elements.range.start + tensor.elem_count();
    Ok(elements)
}

/// The storage from the tensor's first element on.
pub fn read_strided<T: Precision>(tensor: &Tensor) -> Result<Elements<T, impl Deref<Target = Storage>>> {
    let (storage, layout) = tensor.storage_and_layout();
    let Some(all) = all_elements::<T>(&storage) else { bail!("expected {:?} on the CPU, not {tensor:?}", T::DTYPE) };
    let range = layout.start_offset()..all.len();
    Ok(Elements { storage, range, element: PhantomData })
}

/// Lends a tensor's elements to be changed. No lock on the same storage may be held meanwhile.
pub fn write<T: Precision>(tensor: &Tensor, change: impl FnOnce(&mut [T]) -> Result<()>) -> Result<()> {
    struct Once<T, F>(Cell<Option<F>>, PhantomData<T>);
    impl<T: Precision, F: FnOnce(&mut [T]) -> Result<()>> InplaceOp1 for Once<T, F> {
        fn name(&self) -> &'static str {
            "rlhf-write"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            match (T::elements_mut(storage), layout.contiguous_offsets(), self.0.take()) {
                (Some(all), Some((start, end)), Some(change)) => change(&mut all[start..end]),
                _ => bail!("only a contiguous tensor of {:?} can be changed in place here", T::DTYPE),
            }
        }
    }
    tensor.inplace_op1(&Once(Cell::new(Some(change)), PhantomData))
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
pub fn from_rows<T: Precision>(
    site: impl Site,
    shape: impl Into<Shape>,
    width: usize,
    work: impl Fn(usize, &mut [T]) + Sync,
) -> Result<Tensor> {
    let mut output = Output::new(shape);
    for_rows(
        site,
        output.room(),
        width,
        #[inline(always)]
        |row, room| {
            room.fill(MaybeUninit::new(T::round(0.0)));
            // SAFETY: filled on the line above.
            work(row, unsafe { room.assume_init_mut() });
        },
    );
    // SAFETY: `for_rows` visited every element.
    unsafe { output.finish() }
}

/// Room for a tensor that has not been written yet.
pub struct Output<T = f32> {
    values: Vec<T>,
    shape: Shape,
}

impl<T: Precision> Output<T> {
    pub fn new(shape: impl Into<Shape>) -> Self {
        let shape = shape.into();
        Self { values: Vec::with_capacity(shape.elem_count()), shape }
    }

    fn room(&mut self) -> &mut [MaybeUninit<T>] {
        &mut self.values.spare_capacity_mut()[..self.shape.elem_count()]
    }

    pub fn shared(&mut self) -> Shared<T> {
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
pub struct Shared<T = f32>(pub *mut T);

// SAFETY: writing through the pointer is unsafe, and each writer states why its part is its own.
unsafe impl<T: Send> Send for Shared<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send> Sync for Shared<T> {}

impl<T> Shared<T> {
    #[inline(always)]
    pub fn at(self, index: usize) -> *mut T {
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
