//! Access to tensors as slices, parallel loops over rows, and scratch buffers.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::{Deref, Range};

use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Result, Shape, Storage, Tensor, bail};
use rayon::prelude::*;

use super::dispatch::{CallSite, vectorized};
use super::element::Precision;

/// The number of elements in one parallel task, which is enough work to be worth sending to another thread.
pub const GRAIN: usize = 1 << 13;

/// A tensor's elements as a slice. It holds a read lock on the tensor's storage.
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

/// Borrows the elements of a contiguous tensor.
pub fn read<T: Precision>(tensor: &Tensor) -> Result<Elements<T, impl Deref<Target = Storage>>> {
    crate::require!(tensor.is_contiguous());
    let mut elements = read_strided(tensor)?;
    elements.range.end = elements.range.start + tensor.elem_count();
    Ok(elements)
}

/// Borrows a tensor's storage, from its first element to the end. The caller applies the strides.
pub fn read_strided<T: Precision>(tensor: &Tensor) -> Result<Elements<T, impl Deref<Target = Storage>>> {
    let (storage, layout) = tensor.storage_and_layout();
    let Some(all) = all_elements::<T>(&storage) else { bail!("expected {:?} on the CPU, not {tensor:?}", T::DTYPE) };
    let range = layout.start_offset()..all.len();
    Ok(Elements { storage, range, element: PhantomData })
}

/// Calls `work` with the bytes of a contiguous `U8` tensor.
pub fn with_bytes<R>(tensor: &Tensor, work: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
    let (storage, layout) = tensor.storage_and_layout();
    match (&*storage, layout.contiguous_offsets()) {
        (Storage::Cpu(CpuStorage::U8(bytes)), Some((start, end))) => work(&bytes[start..end]),
        _ => bail!("expected contiguous bytes on the CPU, not {tensor:?}"),
    }
}

/// Calls `update` with the elements of a contiguous tensor. The caller must hold no other lock on the same storage.
pub fn write<T: Precision>(tensor: &Tensor, update: impl FnOnce(&mut [T]) -> Result<()>) -> Result<()> {
    struct WriteOp<T, F>(Cell<Option<F>>, PhantomData<T>);
    impl<T: Precision, F: FnOnce(&mut [T]) -> Result<()>> InplaceOp1 for WriteOp<T, F> {
        fn name(&self) -> &'static str {
            "rlhf-write"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            match (T::elements_mut(storage), layout.contiguous_offsets(), self.0.take()) {
                (Some(all), Some((start, end)), Some(update)) => update(&mut all[start..end]),
                _ => bail!("only a contiguous tensor of {:?} can be changed in place here", T::DTYPE),
            }
        }
    }
    tensor.inplace_op1(&WriteOp(Cell::new(Some(update)), PhantomData))
}

/// Calls `work(index, row)` for each row of `data`, in parallel and with the selected instruction set. The last row may
/// be shorter than `width`.
#[inline(always)]
pub fn for_rows<T: Send>(site: impl CallSite, data: &mut [T], width: usize, work: impl Fn(usize, &mut [T]) + Sync) {
    let rows_per_task = GRAIN.div_ceil(width);
    let task = |(task, chunk): (usize, &mut [T])| {
        vectorized(
            site,
            #[inline(always)]
            || {
                for (row, values) in chunk.chunks_mut(width).enumerate() {
                    work(task * rows_per_task + row, values);
                }
            },
        );
    };
    if data.len() <= 2 * rows_per_task * width && width <= GRAIN {
        data.chunks_mut(rows_per_task * width).enumerate().for_each(task);
    } else {
        data.par_chunks_mut(rows_per_task * width).enumerate().for_each(task);
    }
}

/// Creates a tensor by calling `work(index, row)` for each row, which starts as zeros. Zeroing a row just before it is
/// used is nearly free.
#[inline(always)]
pub fn from_rows<T: Precision>(
    site: impl CallSite,
    shape: impl Into<Shape>,
    width: usize,
    work: impl Fn(usize, &mut [T]) + Sync,
) -> Result<Tensor> {
    let mut output = UninitTensor::new(shape);
    for_rows(
        site,
        output.spare(),
        width,
        #[inline(always)]
        |row, spare| {
            spare.fill(MaybeUninit::new(T::round(0.0)));
            // SAFETY: the line above initialised the row.
            work(row, unsafe { spare.assume_init_mut() });
        },
    );
    // SAFETY: `for_rows` visited every element.
    unsafe { output.finish() }
}

/// The uninitialised memory of a kernel's output tensor.
pub struct UninitTensor<T = f32> {
    values: Vec<T>,
    shape: Shape,
}

impl<T: Precision> UninitTensor<T> {
    pub fn new(shape: impl Into<Shape>) -> Self {
        let shape = shape.into();
        Self { values: Vec::with_capacity(shape.elem_count()), shape }
    }

    /// Starts with zeros, for a kernel that writes only some of the elements.
    pub fn zeroed(shape: impl Into<Shape>) -> Self {
        let mut tensor = Self::new(shape);
        tensor.spare().par_chunks_mut(GRAIN).for_each(|chunk| chunk.fill(MaybeUninit::new(T::round(0.0))));
        tensor
    }

    fn spare(&mut self) -> &mut [MaybeUninit<T>] {
        &mut self.values.spare_capacity_mut()[..self.shape.elem_count()]
    }

    /// Returns a pointer through which tasks write the elements.
    pub fn shared(&mut self) -> SharedPtr<T> {
        SharedPtr(self.values.as_mut_ptr())
    }

    /// # Safety
    /// Every element must have been written.
    pub unsafe fn finish(mut self) -> Result<Tensor> {
        // SAFETY: the caller guarantees that every element is initialised.
        unsafe { self.values.set_len(self.shape.elem_count()) };
        Tensor::from_vec(self.values, self.shape, &Device::Cpu)
    }
}

/// A pointer to a buffer that several tasks write concurrently, each to its own elements.
#[derive(Clone, Copy)]
pub struct SharedPtr<T = f32>(pub *mut T);

// SAFETY: writing through the pointer is unsafe, and each writer states why no other task accesses its elements.
unsafe impl<T: Send> Send for SharedPtr<T> {}
// SAFETY: the same reasoning as for `Send` applies.
unsafe impl<T: Send> Sync for SharedPtr<T> {}

impl<T> SharedPtr<T> {
    #[inline(always)]
    pub fn at(self, index: usize) -> *mut T {
        self.0.wrapping_add(index)
    }
}

/// A scratch buffer. It is taken from a thread-local pool, and returned there when it is dropped.
pub struct Scratch(Vec<f32>);

thread_local!(static SCRATCH_POOL: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) });

impl Scratch {
    pub fn take() -> Self {
        Self(SCRATCH_POOL.with_borrow_mut(Vec::pop).unwrap_or_default())
    }

    pub fn take_several<const N: usize>() -> [Self; N] {
        std::array::from_fn(|_| Self::take())
    }

    /// Returns `count` floats with arbitrary values. They are aligned to a cache line, so that no vector straddles two.
    pub fn floats(&mut self, count: usize) -> &mut [f32] {
        const CACHE_LINE: usize = 64;
        if self.0.len() < count + CACHE_LINE / 4 {
            self.0 = vec![0.0; count + CACHE_LINE / 4];
        }
        let start = self.0.as_ptr().addr().wrapping_neg() % CACHE_LINE / 4;
        &mut self.0[start..start + count]
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        SCRATCH_POOL.with_borrow_mut(|pool| pool.push(std::mem::take(&mut self.0)));
    }
}
