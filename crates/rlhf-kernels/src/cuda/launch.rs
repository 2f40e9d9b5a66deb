//! Launches our CUDA kernels: encodes their arguments, and describes their grids.

use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::sync::PoisonError;

use candle_core::cuda::cudarc::driver::{DevicePtr, result};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{DType, Error, Result, Storage, Tensor, bail};

use super::Cuda;
use crate::require;

pub const WARP: usize = 32;
/// The default number of threads in a block.
pub const THREADS: usize = 256;
pub const MAX_THREADS: usize = 1024;
/// The number of elements that a thread loads at a time. It must match `CHUNK` in `buffer.cuh`.
pub const CHUNK: usize = 8;

/// Returns the device address of a contiguous tensor.
pub fn address(tensor: &Tensor) -> Result<u64> {
    require!(tensor.is_contiguous());
    first_element(tensor)
}

/// Returns the device address of a tensor's first element. The tensor may have any strides.
pub fn first_element(tensor: &Tensor) -> Result<u64> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { bail!("expected a tensor on the GPU, not {tensor:?}") };
    let start = match &storage.slice {
        CudaStorageSlice::F32(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::BF16(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::U8(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::U32(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::F64(slice) => slice.device_ptr(slice.stream()).0,
        _ => bail!("the CUDA kernels cannot read {tensor:?}"),
    };
    Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
}

/// Whether the tensor has the type `dtype`, and starts at an address that allows 16-byte loads.
pub fn is_aligned(tensor: &Tensor, dtype: DType) -> bool {
    tensor.dtype() == dtype && first_element(tensor).is_ok_and(|start| start.is_multiple_of(16))
}

/// A device address, for a kernel parameter that is a typed pointer.
#[derive(Clone, Copy)]
pub struct Pointer(pub u64);

/// Returns a pointer to a contiguous tensor, after checking that it has the type `dtype`.
pub fn pointer(tensor: &Tensor, dtype: DType) -> Result<Pointer> {
    require!(tensor.dtype() == dtype);
    address(tensor).map(Pointer)
}

/// Returns a pointer to `x`, after checking its length and type, or a null pointer if `x` is `None`.
fn optional_pointer(x: Option<&Tensor>, count: usize, dtype: DType) -> Result<Pointer> {
    let Some(x) = x else { return Ok(Pointer(0)) };
    require!(x.elem_count() == count);
    pointer(x, dtype)
}

/// Returns a pointer to exactly `count` float32 elements, or a null pointer.
pub fn f32_pointer(x: Option<&Tensor>, count: usize) -> Result<Pointer> {
    optional_pointer(x, count, DType::F32)
}

/// Returns a pointer to exactly `count` `u32` elements, or a null pointer.
pub fn u32_pointer(x: Option<&Tensor>, count: usize) -> Result<Pointer> {
    optional_pointer(x, count, DType::U32)
}

/// Encodes a range of a matrix's columns as the kernels' `Buffer` struct, and returns it with the row stride.
pub fn strided_buffer(x: &Tensor) -> Result<([u64; 2], usize)> {
    require!(matches!(x.dtype(), DType::F32 | DType::BF16) && x.rank() == 2 && x.stride()[1] == 1);
    Ok(([first_element(x)?, u64::from(x.dtype() == DType::BF16)], x.stride()[0]))
}

/// The bytes of one kernel argument. The driver reads as many of them as the kernel's parameter has.
pub type ArgumentBytes = [u64; 8];

/// A value that can be passed to a kernel.
pub trait Argument {
    fn encode(self) -> Result<ArgumentBytes>;
}

/// An array is passed as a struct whose fields are these 64-bit words.
impl<const N: usize> Argument for [u64; N] {
    fn encode(self) -> Result<ArgumentBytes> {
        let mut words = ArgumentBytes::default();
        words[..N].copy_from_slice(&self);
        Ok(words)
    }
}

impl Argument for Pointer {
    fn encode(self) -> Result<ArgumentBytes> {
        [self.0].encode()
    }
}

/// A `usize` is passed as a `uint32_t`.
impl Argument for usize {
    fn encode(self) -> Result<ArgumentBytes> {
        [u64::from(u32::try_from(self)?)].encode()
    }
}

impl Argument for f32 {
    fn encode(self) -> Result<ArgumentBytes> {
        [u64::from(self.to_bits())].encode()
    }
}

/// A tensor is passed as the `Buffer` struct of `buffer.cuh`.
impl Argument for &Tensor {
    fn encode(self) -> Result<ArgumentBytes> {
        require!(matches!(self.dtype(), DType::F32 | DType::BF16));
        [address(self)?, u64::from(self.dtype() == DType::BF16)].encode()
    }
}

/// `None` is passed as zeros, which kernels read as a null pointer.
impl<T: Argument> Argument for Option<T> {
    fn encode(self) -> Result<ArgumentBytes> {
        match self {
            Some(argument) => argument.encode(),
            None => Ok(ArgumentBytes::default()),
        }
    }
}

/// The dimensions of a launch: `[x, y]` blocks of `threads` threads each.
#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: [usize; 2],
    pub threads: usize,
}

impl Grid {
    /// Returns a one-dimensional grid.
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks: [blocks, 1], threads }
    }

    /// Returns a grid with one thread for each chunk of a `[rows, width]` matrix.
    pub fn chunks(rows: usize, width: usize) -> Self {
        Self::new((rows * width.div_ceil(CHUNK)).div_ceil(THREADS), THREADS)
    }
}

/// `launch!(cuda, "kernel", grid, arguments...)` encodes the arguments and calls [`Cuda::launch`], which is unsafe.
macro_rules! launch {
    ($cuda:expr, $kernel:expr, $grid:expr, $($argument:expr),* $(,)?) => {
        $cuda.launch($kernel, $grid, &mut [$($crate::cuda::launch::Argument::encode($argument)?),*])
    };
}
pub(super) use launch;

impl Cuda {
    /// Enqueues a kernel on the compute stream, and loads it first if this is its first launch.
    ///
    /// # Safety
    /// The arguments must match the kernel's parameters, and on this grid the kernel must stay within their tensors.
    pub(super) unsafe fn launch(
        &self,
        kernel: &'static str,
        grid: Grid,
        arguments: &mut [ArgumentBytes],
    ) -> Result<()> {
        let Grid { blocks: [x, y], threads } = grid;
        // Kernels compute their global thread index in 32 bits.
        require!(x * y > 0 && u32::try_from(x * threads).is_ok());
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        self.stream.context().bind_to_thread().w()?;
        let function = match functions.entry(kernel) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.module.load_function(kernel).w()?),
        };
        // The list ends with a null pointer, so that a missing argument causes an error rather than a stray read.
        let mut parameters: Vec<*mut c_void> =
            arguments.iter_mut().map(|words| words.as_mut_ptr().cast()).chain([std::ptr::null_mut()]).collect();
        let blocks = (x as u32, y as u32, 1);
        let threads = (threads as u32, 1, 1);
        // SAFETY: the caller guarantees the arguments. The driver copies them before it returns.
        unsafe {
            result::launch_kernel(function.cu_function(), blocks, threads, 0, self.stream.cu_stream(), &mut parameters)
        }
        .map_err(|error| Error::msg(format!("cannot launch `{kernel}`: {error}")))
    }
}

/// The device pointers of attention's forward pass. All but the float32 `log_sum_exp` point to bfloat16.
#[derive(Clone, Copy)]
pub struct AttentionPointers {
    pub query: Pointer,
    pub key: Pointer,
    pub value: Pointer,
    pub output: Pointer,
    /// `[query heads, tokens]`
    pub log_sum_exp: Pointer,
}
