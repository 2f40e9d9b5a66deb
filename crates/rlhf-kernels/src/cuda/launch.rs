//! Launching our kernels: their arguments, and their grids.

use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::sync::PoisonError;

use candle_core::cuda::cudarc::driver::{DevicePtr, result};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{DType, Error, Result, Storage, Tensor, bail};

use super::Cuda;
use crate::require;

pub const WARP: usize = 32;
/// In a block, unless a kernel says otherwise.
pub const THREADS: usize = 256;
pub const MOST_THREADS: usize = 1024;
/// Elements that a thread loads at once, as in `buffer.cuh`.
pub const CHUNK: usize = 8;

/// Of a contiguous tensor's first element.
pub fn address(tensor: &Tensor) -> Result<u64> {
    require!(tensor.is_contiguous());
    first_element(tensor)
}

pub fn first_element(tensor: &Tensor) -> Result<u64> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { bail!("expected a tensor on the GPU, not {tensor:?}") };
    let start = match &storage.slice {
        CudaStorageSlice::F32(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::BF16(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::U32(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::F64(slice) => slice.device_ptr(slice.stream()).0,
        _ => bail!("the CUDA kernels cannot read {tensor:?}"),
    };
    Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
}

/// Whether it has this type, and can be loaded 16 bytes at a time from its start.
pub fn is_aligned(tensor: &Tensor, dtype: DType) -> bool {
    tensor.dtype() == dtype && first_element(tensor).is_ok_and(|start| start.is_multiple_of(16))
}

/// An address that a kernel takes as a pointer to one type.
#[derive(Clone, Copy)]
pub struct Pointer(pub u64);

pub fn pointer(tensor: &Tensor, dtype: DType) -> Result<Pointer> {
    require!(tensor.dtype() == dtype);
    address(tensor).map(Pointer)
}

/// To so many elements of this type, or null.
fn exactly(x: Option<&Tensor>, count: usize, dtype: DType) -> Result<Pointer> {
    require!(x.is_none_or(|x| x.elem_count() == count));
    x.map_or(Ok(Pointer(0)), |x| pointer(x, dtype))
}

pub fn floats(x: Option<&Tensor>, count: usize) -> Result<Pointer> {
    exactly(x, count, DType::F32)
}

pub fn words(x: Option<&Tensor>, count: usize) -> Result<Pointer> {
    exactly(x, count, DType::U32)
}

/// Some of a matrix's columns as a `Buffer`, and the stride from row to row.
pub fn columns(x: &Tensor) -> Result<([u64; 2], usize)> {
    require!(matches!(x.dtype(), DType::F32 | DType::BF16) && x.rank() == 2 && x.stride()[1] == 1);
    Ok(([first_element(x)?, u64::from(x.dtype() == DType::BF16)], x.stride()[0]))
}

/// A parameter's bytes. The driver reads as many as the kernel declares.
pub type Words = [u64; 8];

pub trait Argument {
    fn words(self) -> Result<Words>;
}

/// A struct of these fields.
impl<const N: usize> Argument for [u64; N] {
    fn words(self) -> Result<Words> {
        let mut words = Words::default();
        words[..N].copy_from_slice(&self);
        Ok(words)
    }
}

impl Argument for Pointer {
    fn words(self) -> Result<Words> {
        [self.0].words()
    }
}

/// `uint32_t`
impl Argument for usize {
    fn words(self) -> Result<Words> {
        [u64::from(u32::try_from(self)?)].words()
    }
}

impl Argument for f32 {
    fn words(self) -> Result<Words> {
        [u64::from(self.to_bits())].words()
    }
}

/// `Buffer`
impl Argument for &Tensor {
    fn words(self) -> Result<Words> {
        require!(matches!(self.dtype(), DType::F32 | DType::BF16));
        [address(self)?, u64::from(self.dtype() == DType::BF16)].words()
    }
}

/// Null if it is left out.
impl<T: Argument> Argument for Option<T> {
    fn words(self) -> Result<Words> {
        self.map_or(Ok(Words::default()), T::words)
    }
}

#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: [usize; 2],
    pub threads: usize,
}

impl Grid {
    pub fn of(blocks: usize, threads: usize) -> Self {
        Self { blocks: [blocks, 1], threads }
    }

    /// A thread for each chunk of a `[rows, width]` matrix.
    pub fn chunks(rows: usize, width: usize) -> Self {
        Self::of((rows * width.div_ceil(CHUNK)).div_ceil(THREADS), THREADS)
    }
}

/// `launch!(cuda, "kernel", grid, arguments...)`, which is unsafe as [`Cuda::launch`] is.
macro_rules! launch {
    ($cuda:expr, $kernel:expr, $grid:expr, $($argument:expr),* $(,)?) => {
        $cuda.launch($kernel, $grid, &mut [$($crate::cuda::launch::Argument::words($argument)?),*])
    };
}
pub(super) use launch;

impl Cuda {
    /// # Safety
    /// The arguments are those that the kernel declares, and it stays within their tensors on this grid.
    pub(super) unsafe fn launch(&self, kernel: &'static str, grid: Grid, arguments: &mut [Words]) -> Result<()> {
        let Grid { blocks: [x, y], threads } = grid;
        // Kernels number their threads in 32 bits.
        require!(x * y > 0 && u32::try_from(x * threads).is_ok());
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        self.stream.context().bind_to_thread().w()?;
        let function = match functions.entry(kernel) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.module.load_function(kernel).w()?),
        };
        // With a null at the end, one argument too few is an error, and no stray read.
        let mut parameters: Vec<*mut c_void> =
            arguments.iter_mut().map(|words| words.as_mut_ptr().cast()).chain([std::ptr::null_mut()]).collect();
        let blocks = (x as u32, y as u32, 1);
        let threads = (threads as u32, 1, 1);
        // SAFETY: the caller's promise. The driver copies the parameters before it returns.
        unsafe {
            result::launch_kernel(function.cu_function(), blocks, threads, 0, self.stream.cu_stream(), &mut parameters)
        }
        .map_err(|error| Error::msg(format!("cannot launch `{kernel}`: {error}")))
    }
}
