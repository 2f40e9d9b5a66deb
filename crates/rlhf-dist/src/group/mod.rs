//! Some ranks, and what they do together.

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

pub use self::transfer::Transfer;
use crate::mpi::{Communicator, Operation, Pending};

/// In one call. MPI counts in `int`, so a larger exchange goes in rounds.
static MOST_BYTES: LazyLock<usize> = LazyLock::new(|| {
    let asked = std::env::var("RLHF_MPI_MAX_BYTES").ok().and_then(|bytes| bytes.parse().ok());
    asked.unwrap_or(usize::MAX).min(1 << 30)
});

/// The most rounds of a [pool](Group::pool), and the fewest items of all ranks together in one.
const POOL_ROUNDS: usize = 16;
const FEWEST_POOLED: usize = 32;

/// By default, this rank alone.
#[derive(Clone, Copy, Default)]
pub struct Group {
    pub(crate) mpi: Option<Communicator>,
    #[cfg(feature = "cuda")]
    nccl: Option<&'static nccl::Link>,
}

impl Group {
    pub(crate) fn of(mpi: Option<Communicator>) -> Self {
        Self {
            mpi,
            #[cfg(feature = "cuda")]
            nccl: None,
        }
    }

    pub fn rank(self) -> usize {
        self.mpi.map_or(0, |communicator| communicator.rank)
    }

    pub fn size(self) -> usize {
        self.mpi.map_or(1, |communicator| communicator.size)
    }

    pub fn is_leader(self) -> bool {
        self.rank() == 0
    }

    /// The ranks that give the same `colour`, in their order here.
    pub fn split(self, colour: usize) -> Result<Self> {
        // The split blocks every other MPI call of this rank, the heartbeat's too, so no rank may be late for it.
        self.barrier()?;
        let part = self.mpi.map(|communicator| communicator.split(colour)).transpose()?;
        Ok(Self::of(part.filter(|part| part.size > 1)))
    }

    /// The same ranks for another thread, whose calls need be in no order with these. That thread must not use NCCL,
    /// which can deadlock unless every rank launches all its collectives in one order.
    pub fn duplicate(self) -> Result<Self> {
        self.split(0)
    }

    /// The same ranks, able to exchange tensors that are on this device, which is each rank's own.
    pub fn on(self, device: &Device) -> Result<Self> {
        if self.size() > 1 { self.connect(device) } else { Ok(self) }
    }

    /// The same even for one rank, so that a machine with one GPU can test NCCL.
    pub fn connect(self, device: &Device) -> Result<Self> {
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) => Ok(Self { nccl: Some(nccl::connect(self, gpu)?), ..self }),
            _ => Ok(self),
        }
    }

    pub(crate) fn start<T: Pod>(self, operation: Operation, values: Vec<T>) -> Result<Pending<T>> {
        let Some(communicator) = self.mpi.filter(|_| !values.is_empty()) else { return Ok(Pending::ready(values)) };
        let [sent, received] = operation.blocks(self.size());
        let block = values.len() / sent;
        let most = (*MOST_BYTES / size_of::<T>() / sent.max(received)).max(1);
        if block <= most {
            return communicator.start(operation, values);
        }
        let mut result = vec![T::zeroed(); block * received];
        for start in (0..block).step_by(most) {
            let round = start..block.min(start + most);
            let parts = values.chunks(block).flat_map(|block| &block[round.clone()]).copied().collect();
            let parts = communicator.start(operation, parts)?.wait()?;
            result
                .chunks_mut(block)
                .zip(parts.chunks(round.len()))
                .for_each(|(block, part)| block[round.clone()].copy_from_slice(part));
        }
        Ok(Pending::ready(result))
    }

    /// Sends each rank its span of `bytes`, and gives what came from each, end to end. `lengths` are those of that, and
    /// `longest` is of any message between any two ranks.
    fn trade(self, bytes: Vec<u8>, spans: &[Range<usize>], lengths: &[usize], longest: usize) -> Result<Vec<u8>> {
        let communicator = self.mpi.context("one rank has no other to trade with")?;
        let places = end_to_end(lengths);
        let most = (*MOST_BYTES / self.size()).max(1);
        let mut buffers = [bytes, vec![0; lengths.iter().sum()]];
        for done in (0..longest).step_by(most) {
            let round = |span: &Range<usize>| span.end.min(span.start + done)..span.end.min(span.start + done + most);
            let [sent, received] = [spans, &places].map(|spans| Vec::from_iter(spans.iter().map(round)));
            buffers = communicator.trade(buffers, [&sent, &received])?;
        }
        let [_, received] = buffers;
        Ok(received)
    }

    /// Every rank's `value`, in order.
    pub fn exchange<T: Serialize + DeserializeOwned>(self, value: T) -> Result<Vec<T>> {
        if self.size() == 1 {
            return Ok(vec![value]);
        }
        let mut bytes = Vec::new();
        ciborium::into_writer(&value, &mut bytes)?;
        drop(value);
        let longest = self.max(bytes.len())?;
        bytes.resize(longest, 0);
        self.start(Operation::AllGather, bytes)?
            .wait()?
            .chunks(longest)
            .map(|bytes| Ok(ciborium::from_reader(bytes)?))
            .collect()
    }

    /// Every rank's `items`, end to end. They travel some at a time, so that their bytes take little room beside them.
    pub fn pool<T: Serialize + DeserializeOwned>(self, items: Vec<T>) -> Result<Vec<T>> {
        if self.size() == 1 {
            return Ok(items);
        }
        let most = self.max(items.len())?;
        let each = most.div_ceil(POOL_ROUNDS).max(FEWEST_POOLED.div_ceil(self.size()));
        let mut items = items.into_iter();
        let mut all = Vec::from_iter(std::iter::repeat_with(Vec::new).take(self.size()));
        for _ in 0..most.div_ceil(each) {
            let round = self.exchange(Vec::from_iter(items.by_ref().take(each)))?;
            all.iter_mut().zip(round).for_each(|(own, more)| own.extend(more));
        }
        Ok(all.into_iter().flatten().collect())
    }

    /// Every rank's `own`, which are of one length, end to end.
    pub fn counts(self, own: Vec<usize>) -> Result<Vec<usize>> {
        self.start(Operation::AllGather, own)?.wait()
    }

    pub fn max(self, value: usize) -> Result<usize> {
        Ok(self.counts(vec![value])?.into_iter().max().unwrap_or(value))
    }

    pub fn min(self, value: usize) -> Result<usize> {
        Ok(self.counts(vec![value])?.into_iter().min().unwrap_or(value))
    }

    pub fn barrier(self) -> Result<()> {
        self.max(0).map(drop)
    }

    /// Has the first rank alone do `work`, and gives its result or its error to all.
    pub fn lead<T: Serialize + DeserializeOwned>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.size() == 1 {
            return work();
        }
        let outcome = self.is_leader().then(|| work().map_err(|error| format!("{error:#}")));
        self.exchange(outcome)?.swap_remove(0).context("the first rank gave no result")?.map_err(|error| anyhow!(error))
    }
}

/// The spans of parts of these lengths.
fn end_to_end(lengths: &[usize]) -> Vec<Range<usize>> {
    lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end)).collect()
}
