//! The MPI calls that rlhf uses. The library is loaded at run time, so building needs no MPI headers.
//!
//! Every collective is non-blocking, and waiting yields the core, so there can be more ranks than cores.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use libloading::os::unix::Library;

/// An MPI communicator, request, datatype or operation. It is an `int` in MPICH's ABI, and a pointer in the others.
type Handle = usize;

/// The constants that differ between MPI's ABIs.
struct Abi {
    has_int_handles: bool,
    comm_world: Handle,
    float: Handle,
    byte: Handle,
    sum: Handle,
    thread_serialized: c_int,
}

impl Abi {
    /// The standard ABI of MPI 5.
    const STANDARD: Self = Self {
        has_int_handles: false,
        comm_world: 0x101,
        float: 0x210,
        byte: 0x247,
        sum: 0x21,
        thread_serialized: 2048,
    };

    const MPICH: Self = Self {
        has_int_handles: true,
        comm_world: 0x4400_0000,
        float: 0x4c00_040a,
        byte: 0x4c00_010d,
        sum: 0x5800_0003,
        thread_serialized: 2,
    };

    fn detect(library: &Library) -> Self {
        match Self::open_mpi(library) {
            Some(abi) => abi,
            None if has_standard_abi(library) => Self::STANDARD,
            None => Self::MPICH,
        }
    }

    /// Open MPI's handles are the addresses of its symbols. Returns `None` for any other library.
    fn open_mpi(library: &Library) -> Option<Self> {
        let address = |name: &str| {
            // SAFETY: only the symbol's address is taken.
            let symbol = unsafe { library.get::<*const c_void>(name) }.ok()?;
            Some(symbol.into_raw() as Handle)
        };
        Some(Self {
            has_int_handles: false,
            comm_world: address("ompi_mpi_comm_world")?,
            float: address("ompi_mpi_float")?,
            byte: address("ompi_mpi_byte")?,
            sum: address("ompi_mpi_op_sum")?,
            thread_serialized: 2,
        })
    }
}

/// A loaded MPI library.
pub(crate) struct Mpi {
    library: Library,
    abi: Abi,
    /// Held during every call, because `MPI_THREAD_SERIALIZED` forbids concurrent calls.
    call_lock: Mutex<()>,
}

/// Calls a function of the library. Each argument is written `value => type`, where the type `H` is the ABI's handle.
macro_rules! call {
    ($mpi:expr, $name:literal($($argument:expr => $type:ty),*)) => {{
        let mpi: &Mpi = $mpi;
        macro_rules! with {
            ($handle:ty) => {{
                #[allow(dead_code)]
                type H = $handle;
                let function = mpi.library.get::<unsafe extern "C" fn($($type),*) -> c_int>($name);
                function.map(|function| function($($argument as $type),*))
            }};
        }
        let _guard = mpi.call_lock.lock();
        let status = if mpi.abi.has_int_handles { with!(c_int) } else { with!(usize) };
        status.map_err(anyhow::Error::from).and_then(|status| {
            ensure!(status == 0, "{} failed with code {status}; another rank may have died", $name);
            Ok(())
        })
    }};
}

// MPI writes each handle into a zeroed `usize`. An `int` handle lands in the low half only on a little-endian target.
const _: () = assert!(cfg!(target_endian = "little"));

impl Mpi {
    /// Initializes MPI, and returns `MPI_COMM_WORLD`.
    pub fn init(library: Library) -> Result<Communicator> {
        let abi = Abi::detect(&library);
        let mpi: &Self = Box::leak(Box::new(Self { library, abi, call_lock: Mutex::new(()) }));
        let serialized = mpi.abi.thread_serialized;
        let null = std::ptr::null_mut::<c_void>();
        let mut provided = 0;
        // SAFETY: MPI takes null for `argc` and `argv`, and writes one `int`.
        unsafe {
            call!(mpi, "MPI_Init_thread"(
                null => *mut c_void, null => *mut c_void, serialized => c_int, &raw mut provided => *mut c_int
            ))?;
        }
        ensure!(
            provided >= serialized,
            "this MPI cannot be called from more than one thread; use one built with threads"
        );
        Communicator::new(mpi, mpi.abi.comm_world)
    }
}

/// Whether the library uses the standard ABI. Every MPI 5 library has `MPI_Abi_get_version`, which reports a negative
/// version if the library uses an ABI of its own.
fn has_standard_abi(library: &Library) -> bool {
    let mut major = -1;
    let mut minor = -1;
    // SAFETY: the standard defines this signature, and allows the call before `MPI_Init`.
    unsafe {
        let version = library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("MPI_Abi_get_version");
        version.is_ok_and(|version| version(&mut major, &mut minor) == 0) && major > 0
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Collective {
    AllReduce,
    ReduceScatter,
    AllGather,
    AllToAll,
}

/// The collective that this rank is waiting for, if any. The heartbeat names it when another rank stops answering.
static AWAITED_COLLECTIVE: Mutex<Option<Collective>> = Mutex::new(None);

pub(crate) fn awaited_collective() -> Option<&'static str> {
    AWAITED_COLLECTIVE.lock().unwrap_or_else(PoisonError::into_inner).map(Collective::name)
}

impl Collective {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllGather => "all_gather",
            Self::AllToAll => "all_to_all",
        }
    }

    /// Returns how many equal blocks a rank `[sends, receives]` in a group of `ranks`.
    pub fn block_counts(self, ranks: usize) -> [usize; 2] {
        match self {
            Self::AllReduce => [1, 1],
            Self::ReduceScatter => [ranks, 1],
            Self::AllGather => [1, ranks],
            Self::AllToAll => [ranks, ranks],
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Communicator {
    mpi: &'static Mpi,
    handle: Handle,
    pub rank: usize,
    pub size: usize,
    /// This process's rank in `MPI_COMM_WORLD`.
    pub world_rank: usize,
}

impl Communicator {
    fn new(mpi: &'static Mpi, handle: Handle) -> Result<Self> {
        let mut rank = 0;
        let mut size = 0;
        // SAFETY: `handle` is a live communicator, and each call writes one `int`.
        unsafe {
            call!(mpi, "MPI_Comm_rank"(handle => H, &raw mut rank => *mut c_int))?;
            call!(mpi, "MPI_Comm_size"(handle => H, &raw mut size => *mut c_int))?;
        }
        Ok(Self { mpi, handle, rank: rank as usize, size: size as usize, world_rank: rank as usize })
    }

    pub fn split(self, color: usize) -> Result<Self> {
        let mut subgroup: Handle = 0;
        // SAFETY: the communicator is live, and the call writes one handle.
        unsafe {
            call!(self.mpi, "MPI_Comm_split"(
                self.handle => H, color => c_int, self.rank => c_int, &raw mut subgroup => *mut H
            ))?
        };
        Ok(Self { world_rank: self.world_rank, ..Self::new(self.mpi, subgroup)? })
    }

    /// Starts a non-blocking collective. An all-reduce treats the elements as `f32`.
    pub fn start<T: Pod>(self, collective: Collective, sent: Vec<T>) -> Result<Request<T>> {
        let Self { mpi, handle, .. } = self;
        let [sent_blocks, received_blocks] = collective.block_counts(self.size);
        let block = sent.len() / sent_blocks;
        let mut request: Handle = 0;
        let bytes = c_int::try_from(block * size_of::<T>()).context("a message is too large")?;
        ensure!(block * sent_blocks == sent.len(), "a message does not divide among the ranks");
        let mut received = vec![T::zeroed(); block * received_blocks];
        let source = sent.as_ptr();
        let target = received.as_mut_ptr();
        macro_rules! copy {
            ($name:literal) => {
                call!(mpi, $name(
                    source => *const c_void, bytes => c_int, mpi.abi.byte => H,
                    target => *mut c_void, bytes => c_int, mpi.abi.byte => H,
                    handle => H, &raw mut request => *mut H
                ))
            };
        }
        // SAFETY: both buffers have the sizes that the collective needs, and any bytes are a valid `T`. `Request` keeps
        // the buffers alive and untouched until MPI has finished with them.
        unsafe {
            match collective {
                Collective::AllReduce => call!(mpi, "MPI_Iallreduce"(
                    source => *const c_void, target => *mut c_void, bytes / 4 => c_int,
                    mpi.abi.float => H, mpi.abi.sum => H, handle => H, &raw mut request => *mut H
                )),
                Collective::ReduceScatter => bail!("on the host, a reduce-scatter must be run as an all-to-all"),
                Collective::AllGather => copy!("MPI_Iallgather"),
                Collective::AllToAll => copy!("MPI_Ialltoall"),
            }?;
        }
        Ok(Request { request: Some((mpi, request)), collective: Some(collective), sent, received })
    }

    /// Starts sending one byte to rank `to`.
    pub fn isend(self, to: usize, byte: u8) -> Result<Request<u8>> {
        let sent = vec![byte];
        let mut request: Handle = 0;
        // SAFETY: `Request` keeps the byte alive until the send has finished.
        unsafe {
            call!(self.mpi, "MPI_Isend"(
                sent.as_ptr() => *const c_void, 1 => c_int, self.mpi.abi.byte => H, to => c_int, 0 => c_int,
                self.handle => H, &raw mut request => *mut H
            ))?;
        }
        Ok(Request { request: Some((self.mpi, request)), collective: None, sent, received: Vec::new() })
    }

    /// Starts receiving one byte from rank `from`.
    pub fn irecv(self, from: usize) -> Result<Request<u8>> {
        let mut received = vec![0];
        let mut request: Handle = 0;
        // SAFETY: `Request` keeps the buffer alive until the receive has finished.
        unsafe {
            call!(self.mpi, "MPI_Irecv"(
                received.as_mut_ptr() => *mut c_void, 1 => c_int, self.mpi.abi.byte => H, from => c_int, 0 => c_int,
                self.handle => H, &raw mut request => *mut H
            ))?;
        }
        Ok(Request { request: Some((self.mpi, request)), collective: None, sent: Vec::new(), received })
    }

    /// Runs an all-to-all with uneven splits, and returns the buffers when it has finished. Rank `r` is sent
    /// `send_spans[r]` of `buffers.sent`, and its data arrives in `receive_spans[r]` of `buffers.received`.
    pub fn all_to_all_v(
        self,
        buffers: Buffers,
        send_spans: &[Range<usize>],
        receive_spans: &[Range<usize>],
    ) -> Result<Buffers> {
        let Self { mpi, handle, .. } = self;
        let Buffers { mut sent, mut received } = buffers;
        let fits = |spans: &[Range<usize>], bytes: &[u8]| {
            spans.len() == self.size
                && c_int::try_from(bytes.len()).is_ok()
                && spans.iter().all(|span| span.end <= bytes.len())
        };
        ensure!(
            fits(send_spans, &sent) && fits(receive_spans, &received),
            "a message is too large; lower actor.max_tokens"
        );
        let (sent_counts, sent_starts) = counts_and_starts(send_spans);
        let (counts, starts) = counts_and_starts(receive_spans);
        // An unallocated `Vec<u8>` has the address 1, which Open MPI would take for `MPI_IN_PLACE`.
        for buffer in [&mut sent, &mut received] {
            if buffer.is_empty() {
                buffer.reserve(1);
            }
        }
        let mut request: Handle = 0;
        // SAFETY: each rank has a span, which is within its buffer. The counts outlive the request unless it fails, and
        // `Request` keeps the buffers alive.
        unsafe {
            call!(mpi, "MPI_Ialltoallv"(
                sent.as_ptr() => *const c_void, sent_counts.as_ptr() => *const c_int,
                sent_starts.as_ptr() => *const c_int, mpi.abi.byte => H,
                received.as_mut_ptr() => *mut c_void, counts.as_ptr() => *const c_int,
                starts.as_ptr() => *const c_int, mpi.abi.byte => H,
                handle => H, &raw mut request => *mut H
            ))?;
        }
        let mut request =
            Request { request: Some((mpi, request)), collective: Some(Collective::AllToAll), sent, received };
        request.wait_timeout(Duration::MAX)?;
        Ok(Buffers { sent: std::mem::take(&mut request.sent), received: std::mem::take(&mut request.received) })
    }

    pub fn finalize(self) -> Result<()> {
        // SAFETY: the call has no arguments.
        unsafe { call!(self.mpi, "MPI_Finalize"()) }
    }

    pub fn abort(self, code: u8) {
        // SAFETY: the communicator is live. If the call fails, the caller exits, and the launcher notices that.
        let _ = unsafe { call!(self.mpi, "MPI_Abort"(self.handle => H, code => c_int)) };
    }
}

/// The buffers of [`Communicator::all_to_all_v`].
pub(crate) struct Buffers {
    pub sent: Vec<u8>,
    pub received: Vec<u8>,
}

/// Converts spans to MPI's counts and displacements.
fn counts_and_starts(spans: &[Range<usize>]) -> (Vec<c_int>, Vec<c_int>) {
    spans.iter().map(|span| (span.len() as c_int, span.start as c_int)).unzip()
}

/// A non-blocking MPI operation, with the buffers that it uses.
pub(crate) struct Request<T> {
    /// The library and the `MPI_Request`, or `None` once the operation has finished.
    request: Option<(&'static Mpi, Handle)>,
    /// The kind of collective, or `None` for a point-to-point message.
    collective: Option<Collective>,
    sent: Vec<T>,
    received: Vec<T>,
}

impl<T> Request<T> {
    /// Returns a request that has already finished with this result.
    pub(crate) fn ready(received: Vec<T>) -> Self {
        Self { request: None, collective: None, sent: Vec::new(), received }
    }

    pub fn is_done(&mut self) -> Result<bool> {
        let Some((mpi, request)) = &mut self.request else { return Ok(true) };
        let mut is_done = 0;
        // This is larger than `MPI_Status` in every ABI.
        let mut status = [0_u64; 16];
        // SAFETY: the request is live, and the call writes it, one `int` and a status.
        unsafe {
            call!(mpi, "MPI_Test"(
                &raw mut *request => *mut H, &raw mut is_done => *mut c_int, &raw mut status => *mut c_void
            ))?
        };
        if is_done != 0 {
            self.request = None;
        }
        Ok(is_done != 0)
    }

    pub fn wait(mut self) -> Result<Vec<T>> {
        self.wait_timeout(Duration::MAX)?;
        Ok(std::mem::take(&mut self.received))
    }

    /// Waits for at most `timeout`, and returns whether the operation has finished.
    pub(crate) fn wait_timeout(&mut self, timeout: Duration) -> Result<bool> {
        let started = Instant::now();
        let set_awaited = |collective| *AWAITED_COLLECTIVE.lock().unwrap_or_else(PoisonError::into_inner) = collective;
        while !self.is_done()? {
            set_awaited(self.collective);
            match started.elapsed() {
                waited if waited > timeout => return Ok(false),
                // No transfer takes this long, so another rank is still computing. Sleeping leaves it the core.
                waited if waited > Duration::from_secs(2) => std::thread::sleep(Duration::from_micros(100)),
                _ => std::thread::yield_now(),
            }
        }
        set_awaited(None);
        Ok(true)
    }
}

impl<T> Drop for Request<T> {
    fn drop(&mut self) {
        if self.request.is_some() {
            // MPI may still use the buffers, and waiting could block forever, so they are leaked. This happens only on
            // the way to an abort.
            std::mem::forget(std::mem::take(&mut self.sent));
            std::mem::forget(std::mem::take(&mut self.received));
        }
    }
}
