//! The few MPI calls that rlhf makes, through a library that is loaded at run time, with no header.
//!
//! Every collective is non-blocking, and waiting yields the core, so that ranks can outnumber cores.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use libloading::os::unix::Library;

/// A communicator, request, type or operation: an `int` in MPICH's ABI, and a pointer in the others.
type Handle = usize;

pub(crate) struct Mpi {
    library: Library,
    has_int_handles: bool,
    world: Handle,
    float: Handle,
    byte: Handle,
    sum: Handle,
    /// MPI is promised that calls never overlap.
    turn: Mutex<()>,
}

/// Calls a function of the library, with `H` in its arguments' types standing for the ABI's handle.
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
        let _turn = mpi.turn.lock();
        let status = if mpi.has_int_handles { with!(c_int) } else { with!(usize) };
        status.map_err(anyhow::Error::from).and_then(|status| {
            ensure!(status == 0, "{} failed with code {status}; another rank may have died", $name);
            Ok(())
        })
    }};
}

// A handle that MPI writes goes into a zeroed `usize`, of which an `int` is the low half only in this byte order.
const _: () = assert!(cfg!(target_endian = "little"));

impl Mpi {
    /// Starts MPI, and gives all the ranks.
    pub fn start(library: Library) -> Result<Communicator> {
        // SAFETY: only the symbols' addresses are taken.
        let address =
            |name: &str| unsafe { library.get::<*const c_void>(name) }.ok().map(|symbol| symbol.into_raw() as Handle);
        let open_mpi = ["ompi_mpi_comm_world", "ompi_mpi_float", "ompi_mpi_byte", "ompi_mpi_op_sum"].map(address);
        let (has_int_handles, [world, float, byte, sum], serialized) = match open_mpi {
            [Some(world), Some(float), Some(byte), Some(sum)] => (false, [world, float, byte, sum], 2),
            _ if has_standard_abi(&library) => (false, [0x101, 0x210, 0x247, 0x21], 2048),
            _ => (true, [0x4400_0000, 0x4c00_040a, 0x4c00_010d, 0x5800_0003], 2),
        };
        let mpi: &Self =
            Box::leak(Box::new(Self { library, has_int_handles, world, float, byte, sum, turn: Mutex::new(()) }));
        let none = std::ptr::null_mut::<c_void>();
        let mut provided = 0;
        // SAFETY: MPI takes null for `argc` and `argv`, and writes one `int`.
        unsafe {
            call!(mpi, "MPI_Init_thread"(
                none => *mut c_void, none => *mut c_void, serialized => c_int, &raw mut provided => *mut c_int
            ))?;
        }
        ensure!(
            provided >= serialized,
            "this MPI cannot be called from more than one thread; use one built with threads"
        );
        Communicator::of(mpi, mpi.world)
    }
}

/// MPI 5 libraries have this function whichever ABI they use, and give a negative version for their own.
fn has_standard_abi(library: &Library) -> bool {
    let mut major = -1;
    let mut minor = -1;
    // SAFETY: the standard gives this signature, and allows the call before MPI is started.
    unsafe {
        let version = library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("MPI_Abi_get_version");
        version.is_ok_and(|version| version(&mut major, &mut minor) == 0) && major > 0
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operation {
    AllReduce,
    ReduceScatter,
    AllGather,
    AllToAll,
}

/// The collective that this rank is waiting in, if there is one.
static AWAITED: Mutex<Option<Operation>> = Mutex::new(None);

pub(crate) fn awaited() -> Option<&'static str> {
    AWAITED.lock().unwrap_or_else(PoisonError::into_inner).map(Operation::name)
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllGather => "all_gather",
            Self::AllToAll => "all_to_all",
        }
    }

    /// The blocks, all of one length, that a rank sends and receives.
    pub fn blocks(self, ranks: usize) -> [usize; 2] {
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
    /// Among all the ranks of the job.
    pub world_rank: usize,
}

impl Communicator {
    fn of(mpi: &'static Mpi, handle: Handle) -> Result<Self> {
        let mut rank = 0;
        let mut size = 0;
        // SAFETY: `handle` is a live communicator, and each call writes one `int`.
        unsafe {
            call!(mpi, "MPI_Comm_rank"(handle => H, &raw mut rank => *mut c_int))?;
            call!(mpi, "MPI_Comm_size"(handle => H, &raw mut size => *mut c_int))?;
        }
        Ok(Self { mpi, handle, rank: rank as usize, size: size as usize, world_rank: rank as usize })
    }

    pub fn split(self, colour: usize) -> Result<Self> {
        let mut part: Handle = 0;
        // SAFETY: it writes one handle.
        unsafe {
            call!(self.mpi, "MPI_Comm_split"(
                self.handle => H, colour => c_int, self.rank => c_int, &raw mut part => *mut H
            ))?
        };
        Ok(Self { world_rank: self.world_rank, ..Self::of(self.mpi, part)? })
    }

    /// The reduction takes `f32`.
    pub fn start<T: Pod>(self, operation: Operation, sent: Vec<T>) -> Result<Pending<T>> {
        let Self { mpi, handle, .. } = self;
        let [sent_blocks, received_blocks] = operation.blocks(self.size);
        let (block, mut request): (_, Handle) = (sent.len() / sent_blocks, 0);
        let bytes = c_int::try_from(block * size_of::<T>()).context("a message is too large")?;
        ensure!(block * sent_blocks == sent.len(), "a message does not divide among the ranks");
        let mut received = vec![T::zeroed(); block * received_blocks];
        let from = sent.as_ptr();
        let to = received.as_mut_ptr();
        macro_rules! copy {
            ($name:literal) => {
                call!(mpi, $name(
                    from => *const c_void, bytes => c_int, mpi.byte => H,
                    to => *mut c_void, bytes => c_int, mpi.byte => H,
                    handle => H, &raw mut request => *mut H
                ))
            };
        }
        // SAFETY: both buffers have the blocks that the operation calls for, any bytes are a `T`, and `Pending` keeps
        // the buffers alive and untouched until the request is done.
        unsafe {
            match operation {
                Operation::AllReduce => call!(mpi, "MPI_Iallreduce"(
                    from => *const c_void, to => *mut c_void, bytes / 4 => c_int, mpi.float => H, mpi.sum => H,
                    handle => H, &raw mut request => *mut H
                )),
                Operation::ReduceScatter => bail!("on the host, sums are scattered by an all-to-all"),
                Operation::AllGather => copy!("MPI_Iallgather"),
                Operation::AllToAll => copy!("MPI_Ialltoall"),
            }?;
        }
        Ok(Pending { request: Some((mpi, request)), operation: Some(operation), sent, received })
    }

    /// One byte to one rank.
    pub fn start_sending(self, to: usize, byte: u8) -> Result<Pending<u8>> {
        let sent = vec![byte];
        let mut request: Handle = 0;
        // SAFETY: `Pending` keeps the byte until the request is done.
        unsafe {
            call!(self.mpi, "MPI_Isend"(
                sent.as_ptr() => *const c_void, 1 => c_int, self.mpi.byte => H, to => c_int, 0 => c_int,
                self.handle => H, &raw mut request => *mut H
            ))?;
        }
        Ok(Pending { request: Some((self.mpi, request)), operation: None, sent, received: Vec::new() })
    }

    /// One byte from one rank.
    pub fn start_receiving(self, from: usize) -> Result<Pending<u8>> {
        let mut received = vec![0];
        let mut request: Handle = 0;
        // SAFETY: `Pending` keeps the room until the request is done.
        unsafe {
            call!(self.mpi, "MPI_Irecv"(
                received.as_mut_ptr() => *mut c_void, 1 => c_int, self.mpi.byte => H, from => c_int, 0 => c_int,
                self.handle => H, &raw mut request => *mut H
            ))?;
        }
        Ok(Pending { request: Some((self.mpi, request)), operation: None, sent: Vec::new(), received })
    }

    /// Sends each rank its span of the first buffer, receives into its span of the second, and gives both back.
    pub fn trade(self, [mut sent, mut received]: [Vec<u8>; 2], spans: [&[Range<usize>]; 2]) -> Result<[Vec<u8>; 2]> {
        let fits = |spans: &[Range<usize>], bytes: &[u8]| {
            spans.len() == self.size
                && c_int::try_from(bytes.len()).is_ok()
                && spans.iter().all(|it| it.end <= bytes.len())
        };
        ensure!(fits(spans[0], &sent) && fits(spans[1], &received), "a message is too large; lower actor.max_tokens");
        let [[sent_counts, sent_starts], [counts, starts]] = spans.map(|spans| {
            let each = |field: fn(&Range<usize>) -> usize| Vec::from_iter(spans.iter().map(|it| field(it) as c_int));
            [each(Range::len), each(|span| span.start)]
        });
        // A vector with no memory has the address 1, which Open MPI takes for `MPI_IN_PLACE`.
        [&mut sent, &mut received].into_iter().filter(|it| it.is_empty()).for_each(|it| it.reserve(1));
        let (Self { mpi, handle, .. }, mut request): (_, Handle) = (self, 0);
        // SAFETY: there is a span for each rank, within its buffer. The counts outlive the request, unless that fails,
        // and `Pending` keeps the buffers.
        unsafe {
            call!(mpi, "MPI_Ialltoallv"(
                sent.as_ptr() => *const c_void, sent_counts.as_ptr() => *const c_int,
                sent_starts.as_ptr() => *const c_int, mpi.byte => H,
                received.as_mut_ptr() => *mut c_void, counts.as_ptr() => *const c_int,
                starts.as_ptr() => *const c_int, mpi.byte => H,
                handle => H, &raw mut request => *mut H
            ))?;
        }
        let mut pending =
            Pending { request: Some((mpi, request)), operation: Some(Operation::AllToAll), sent, received };
        pending.is_done_within(Duration::MAX)?;
        Ok([std::mem::take(&mut pending.sent), std::mem::take(&mut pending.received)])
    }

    pub fn finalize(self) -> Result<()> {
        // SAFETY: it takes nothing.
        unsafe { call!(self.mpi, "MPI_Finalize"()) }
    }

    pub fn abort(self, code: u8) {
        // SAFETY: it takes a live communicator. If it fails, the caller exits, which the launcher notices.
        let _ = unsafe { call!(self.mpi, "MPI_Abort"(self.handle => H, code => c_int)) };
    }
}

/// A collective that is under way.
pub(crate) struct Pending<T> {
    request: Option<(&'static Mpi, Handle)>,
    /// `None` for a message between two ranks.
    operation: Option<Operation>,
    sent: Vec<T>,
    received: Vec<T>,
}

impl<T> Pending<T> {
    pub(crate) fn ready(received: Vec<T>) -> Self {
        Self { request: None, operation: None, sent: Vec::new(), received }
    }

    pub fn is_done(&mut self) -> Result<bool> {
        let Some((mpi, request)) = &mut self.request else { return Ok(true) };
        // Larger than any ABI's status.
        let mut is_done = 0;
        let mut status = [0_u64; 16];
        // SAFETY: the request is live, and the call writes it, one `int` and a status.
        unsafe {
            call!(mpi, "MPI_Test"(
                &raw mut *request => *mut H, &raw mut is_done => *mut c_int, &raw mut status => *mut c_void
            ))?
        };
        self.request = self.request.filter(|_| is_done == 0);
        Ok(is_done != 0)
    }

    pub fn wait(mut self) -> Result<Vec<T>> {
        self.is_done_within(Duration::MAX)?;
        Ok(std::mem::take(&mut self.received))
    }

    pub(crate) fn is_done_within(&mut self, patience: Duration) -> Result<bool> {
        let started = Instant::now();
        let note = |operation| *AWAITED.lock().unwrap_or_else(PoisonError::into_inner) = operation;
        while !self.is_done()? {
            note(self.operation);
            match started.elapsed() {
                waited if waited > patience => return Ok(false),
                // No transfer takes this long, so another rank is still computing.
                waited if waited > Duration::from_secs(2) => std::thread::sleep(Duration::from_micros(100)),
                _ => std::thread::yield_now(),
            }
        }
        note(None);
        Ok(true)
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        if self.request.is_some() {
            // MPI may still use them, and waiting could be for ever. It happens only on the way to an abort.
            std::mem::forget((std::mem::take(&mut self.sent), std::mem::take(&mut self.received)));
        }
    }
}
