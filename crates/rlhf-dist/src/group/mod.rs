//! Process groups, and collectives on ordinary Rust values. The collectives on tensors are in `transfer.rs`.

#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod nccl;
mod transfer;

use std::ops::Range;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};
use bytemuck::Pod;
use candle_core::Device;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::transfer::PendingCollective;
use crate::mpi::{Buffers, Collective, Communicator, Request};

/// The most bytes that one MPI call may carry. MPI's counts are `int`s, so a larger message is sent in rounds.
static MAX_BYTES_PER_CALL: LazyLock<usize> = LazyLock::new(|| {
    let requested = std::env::var("RLHF_MPI_MAX_BYTES").ok().and_then(|bytes| bytes.parse().ok());
    requested.unwrap_or(usize::MAX).min(1 << 30)
});

/// [`ProcessGroup::all_gather_items`] takes at most this many rounds.
const MAX_GATHER_ROUNDS: usize = 16;
/// Each of those rounds has room for at least this many items, counted over all ranks.
const MIN_ITEMS_PER_ROUND: usize = 32;

/// A set of ranks that run collectives together. The default group contains only this process.
#[derive(Clone, Copy, Default)]
pub struct ProcessGroup {
    /// The group's MPI communicator, or `None` in a group of one rank.
    pub(crate) mpi: Option<Communicator>,
    #[cfg(feature = "cuda")]
    nccl: Option<&'static nccl::NcclCommunicator>,
}

impl ProcessGroup {
    pub(crate) fn new(mpi: Option<Communicator>) -> Self {
        Self {
            mpi,
            #[cfg(feature = "cuda")]
            nccl: None,
        }
    }

    /// This process's rank within the group.
    pub fn rank(self) -> usize {
        self.mpi.map_or(0, |communicator| communicator.rank)
    }

    pub fn size(self) -> usize {
        self.mpi.map_or(1, |communicator| communicator.size)
    }

    /// Whether this process is rank 0 of the group.
    pub fn is_leader(self) -> bool {
        self.rank() == 0
    }

    /// Splits the group as `MPI_Comm_split` does: ranks that pass the same `color` form a new group, and keep their
    /// order.
    pub fn split(self, color: usize) -> Result<Self> {
        // The split blocks every other MPI call on this rank, including the heartbeat's. The barrier ensures that it
        // does not have to wait for a late rank.
        self.barrier()?;
        let subgroup = self.mpi.map(|communicator| communicator.split(color)).transpose()?;
        Ok(Self::new(subgroup.filter(|subgroup| subgroup.size > 1)))
    }

    /// Returns a group of the same ranks for use by another thread. Collectives on the two groups need not be ordered
    /// relative to each other.
    ///
    /// The other thread must not use NCCL, which can deadlock unless every rank launches all its collectives in the
    /// same order.
    pub fn duplicate(self) -> Result<Self> {
        self.split(0)
    }

    /// Returns this group, set up for collectives on tensors on `device`. Each rank passes its own device.
    pub fn with_device(self, device: &Device) -> Result<Self> {
        if self.size() > 1 { self.connect_nccl(device) } else { Ok(self) }
    }

    /// Like [`with_device`](Self::with_device), but starts NCCL even for one rank, so that a node with one GPU can test
    /// it.
    pub fn connect_nccl(self, device: &Device) -> Result<Self> {
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) => Ok(Self { nccl: Some(nccl::connect(self, gpu)?), ..self }),
            _ => Ok(self),
        }
    }

    /// Starts an MPI collective. A message that is too large for one call is sent in rounds, and has then finished by
    /// the time this returns.
    pub(crate) fn start<T: Pod>(self, collective: Collective, values: Vec<T>) -> Result<Request<T>> {
        let communicator = match self.mpi {
            Some(communicator) if !values.is_empty() => communicator,
            _ => return Ok(Request::ready(values)),
        };
        let [sent_blocks, received_blocks] = collective.block_counts(self.size());
        let block_len = values.len() / sent_blocks;
        let max_block_len = (*MAX_BYTES_PER_CALL / size_of::<T>() / sent_blocks.max(received_blocks)).max(1);
        if block_len <= max_block_len {
            return communicator.start(collective, values);
        }
        let mut result = vec![T::zeroed(); block_len * received_blocks];
        for start in (0..block_len).step_by(max_block_len) {
            let round = start..block_len.min(start + max_block_len);
            let sent = values.chunks(block_len).flat_map(|block| &block[round.clone()]).copied().collect();
            let received = communicator.start(collective, sent)?.wait()?;
            for (block, part) in result.chunks_mut(block_len).zip(received.chunks(round.len())) {
                block[round.clone()].copy_from_slice(part);
            }
        }
        Ok(Request::ready(result))
    }

    /// An all-to-all with uneven splits. Rank `r` is sent `bytes[send_spans[r]]`, and sends `receive_lengths[r]` bytes
    /// back. Returns the received bytes in rank order.
    ///
    /// `max_length` is the longest message between any two ranks, so that all ranks run the same number of rounds.
    fn all_to_all_bytes(
        self,
        bytes: Vec<u8>,
        send_spans: &[Range<usize>],
        receive_lengths: &[usize],
        max_length: usize,
    ) -> Result<Vec<u8>> {
        let communicator = self.mpi.context("an all-to-all needs more than one rank")?;
        let receive_spans = consecutive_spans(receive_lengths);
        let round_bytes = (*MAX_BYTES_PER_CALL / self.size()).max(1);
        let mut buffers = Buffers { sent: bytes, received: vec![0; receive_lengths.iter().sum()] };
        for offset in (0..max_length).step_by(round_bytes) {
            let this_round = |span: &Range<usize>| {
                let start = span.start + offset;
                span.end.min(start)..span.end.min(start + round_bytes)
            };
            let sent: Vec<_> = send_spans.iter().map(this_round).collect();
            let received: Vec<_> = receive_spans.iter().map(this_round).collect();
            buffers = communicator.all_to_all_v(buffers, &sent, &received)?;
        }
        Ok(buffers.received)
    }

    /// Returns every rank's `value`, in rank order.
    pub fn all_gather_object<T: Serialize + DeserializeOwned>(self, value: T) -> Result<Vec<T>> {
        if self.size() == 1 {
            return Ok(vec![value]);
        }
        let mut bytes = Vec::new();
        ciborium::into_writer(&value, &mut bytes)?;
        drop(value);
        let padded_len = self.all_reduce_max(bytes.len())?;
        bytes.resize(padded_len, 0);
        let gathered = self.start(Collective::AllGather, bytes)?.wait()?;
        gathered.chunks(padded_len).map(|bytes| Ok(ciborium::from_reader(bytes)?)).collect()
    }

    /// Returns every rank's `items`, concatenated in rank order. Ranks may have different numbers of items.
    ///
    /// The items are sent in several rounds, so that their serialized form needs little extra memory.
    pub fn all_gather_items<T: Serialize + DeserializeOwned>(self, items: Vec<T>) -> Result<Vec<T>> {
        if self.size() == 1 {
            return Ok(items);
        }
        let max_items = self.all_reduce_max(items.len())?;
        let items_per_round = max_items.div_ceil(MAX_GATHER_ROUNDS).max(MIN_ITEMS_PER_ROUND.div_ceil(self.size()));
        let mut items = items.into_iter();
        let mut by_rank: Vec<Vec<T>> = (0..self.size()).map(|_| Vec::new()).collect();
        for _ in 0..max_items.div_ceil(items_per_round) {
            let sent: Vec<T> = items.by_ref().take(items_per_round).collect();
            for (gathered, received) in by_rank.iter_mut().zip(self.all_gather_object(sent)?) {
                gathered.extend(received);
            }
        }
        Ok(by_rank.into_iter().flatten().collect())
    }

    /// Returns every rank's `counts`, concatenated in rank order. All ranks must pass the same number of them.
    pub fn all_gather_counts(self, counts: Vec<usize>) -> Result<Vec<usize>> {
        self.start(Collective::AllGather, counts)?.wait()
    }

    pub fn all_reduce_max(self, value: usize) -> Result<usize> {
        Ok(self.all_gather_counts(vec![value])?.into_iter().max().unwrap_or(value))
    }

    pub fn all_reduce_min(self, value: usize) -> Result<usize> {
        Ok(self.all_gather_counts(vec![value])?.into_iter().min().unwrap_or(value))
    }

    pub fn barrier(self) -> Result<()> {
        self.all_reduce_max(0).map(drop)
    }

    /// Runs `work` on rank 0 only, and broadcasts its result or its error to every rank.
    pub fn broadcast_from_leader<T: Serialize + DeserializeOwned>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.size() == 1 {
            return work();
        }
        let outcome = self.is_leader().then(|| work().map_err(|error| format!("{error:#}")));
        let leader_outcome = self.all_gather_object(outcome)?.swap_remove(0).context("rank 0 sent no result")?;
        leader_outcome.map_err(|error| anyhow!(error))
    }
}

/// Returns the range that each part occupies when parts of these lengths are concatenated.
fn consecutive_spans(lengths: &[usize]) -> Vec<Range<usize>> {
    let mut spans = Vec::with_capacity(lengths.len());
    let mut start = 0;
    for length in lengths {
        spans.push(start..start + length);
        start += length;
    }
    spans
}
