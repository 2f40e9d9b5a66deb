//! How a prefill reads and writes the KV cache.
//!
//! A prefill computes only the *fresh* rows, which the cache lacks. Attention also sees the cached rows, and a
//! recurrent layer starts from the state that follows them. Each layer reads from the cache before it writes to it.

use anyhow::{Context, Result};
use candle_core::Tensor;
use rlhf_kernels::{CacheKind, Indices, Kernels, Predecessor, Qkv, Scan};

use crate::pass::pack::PackedBatch;

/// Where the keys and values of one token are cached.
#[derive(Clone, Copy, Default)]
pub struct TokenSlots {
    pub main: u32,
    /// The token's slot in the sliding-window layers, unless it has been evicted.
    pub window: Option<u32>,
}

/// The cached prefix of one sequence. It is always shorter than the sequence.
#[derive(Default)]
pub struct CacheReads {
    /// The slots of each token of the prefix.
    pub slots: Vec<TokenSlots>,
    /// The slot of the recurrent state after the prefix.
    pub state: Option<u32>,
}

/// Stores consecutive tokens of a sequence, starting at `position`, in `slots`. For a recurrent layer there is one
/// slot, which receives the state after the token at `position`.
pub struct CacheWrite {
    pub sequence: usize,
    pub position: usize,
    pub slots: Vec<u32>,
}

/// All the reads and writes of one prefill.
#[derive(Default)]
pub struct CacheAccess {
    /// The cached prefix of each sequence.
    pub reads: Vec<CacheReads>,
    pub pages: Vec<CacheWrite>,
    pub window_pages: Vec<CacheWrite>,
    pub states: Vec<CacheWrite>,
}

/// The transfers between a prefill's tensors and one pool of the cache.
struct CacheTransfers {
    /// The slots to read.
    read_slots: Indices,
    /// The rows to store, and the slot for each.
    write_rows: Indices,
    write_slots: Indices,
}

/// A [`CacheAccess`] translated into indices for one packed batch.
pub(crate) struct PrefillCache<'a> {
    kernels: &'a dyn Kernels,
    /// The two tables of each cache.
    tables: &'a [[Tensor; 2]],
    /// The rows of the packed batch that are computed.
    pub fresh_rows: Indices,
    /// The rows of the packed batch that are read from the cache.
    cached_rows: Indices,
    pages: CacheTransfers,
    window_pages: CacheTransfers,
    /// The rows here are those of the scan's table of states, whose first rows are the states that it starts from.
    states: CacheTransfers,
}

impl<'a> PrefillCache<'a> {
    /// For a model with recurrent layers, this also returns the scan over the fresh rows.
    pub fn new(
        kernels: &'a dyn Kernels,
        tables: &'a [[Tensor; 2]],
        pack: &PackedBatch,
        access: &CacheAccess,
        is_recurrent: bool,
    ) -> Result<(Self, Option<Scan>)> {
        let sources = row_sources(pack, &access.reads);
        let (fresh_rows, cached_rows): (Vec<usize>, Vec<usize>) =
            (0..sources.len()).partition(|&row| sources[row].is_fresh);
        let index_among_fresh = |row: usize| fresh_rows.partition_point(|&fresh| fresh < row);
        let saved_rows = Vec::from_iter(written_rows(pack, &access.states).map(|row| index_among_fresh(row as usize)));

        let mut initial_states = Vec::new();
        let mut scan = None;
        if is_recurrent {
            let predecessors = pack.predecessors();
            let mut before = Vec::with_capacity(fresh_rows.len());
            for &row in &fresh_rows {
                before.push(match predecessors[row] {
                    Predecessor::Row(parent) if sources[parent].is_fresh => Predecessor::Row(index_among_fresh(parent)),
                    Predecessor::Row(_) => {
                        let slot = sources[row].initial_state;
                        initial_states.push(slot.context("the cache has tokens, and not the state after them")?);
                        Predecessor::State(initial_states.len() - 1)
                    }
                    other => other,
                });
            }
            scan = Some(Scan::new(before, &saved_rows));
        }
        let saved_states = saved_rows.iter().map(|&row| scan.as_ref()?.state_after(row)).collect::<Option<Indices>>();

        let cached_slots = cached_rows.iter().map(|&row| sources[row].slots);
        let cache = Self {
            kernels,
            tables,
            pages: CacheTransfers {
                read_slots: cached_slots.clone().map(|slots| slots.main).collect(),
                write_rows: written_rows(pack, &access.pages).collect(),
                write_slots: written_slots(&access.pages),
            },
            window_pages: CacheTransfers {
                // No fresh row attends to a token whose window slot is gone, so any slot can stand in for it.
                read_slots: cached_slots.map(|slots| slots.window.unwrap_or(0)).collect(),
                write_rows: written_rows(pack, &access.window_pages).collect(),
                write_slots: written_slots(&access.window_pages),
            },
            states: CacheTransfers {
                read_slots: initial_states.into_iter().collect(),
                write_rows: saved_states.context("a state that the cache wants is not computed")?,
                write_slots: written_slots(&access.states),
            },
            fresh_rows: fresh_rows.into_iter().collect(),
            cached_rows: cached_rows.into_iter().collect(),
        };
        Ok((cache, scan))
    }

    pub fn has_cached_rows(&self) -> bool {
        !self.cached_rows.is_empty()
    }

    /// Stores a layer's new keys and values, and expands the three tensors from `[fresh rows, _]` to `[all rows, _]`.
    /// The queries of the cached rows are zeros, and their results are dropped later.
    pub fn update(&self, cache: usize, kind: CacheKind, fresh: Qkv) -> Result<Qkv> {
        let transfers = if kind.window().is_some() { &self.window_pages } else { &self.pages };
        let [key_table, value_table] = &self.tables[cache];
        let query = self.expand(fresh.query)?;
        let key = self.update_table(key_table, transfers, fresh.key)?;
        let value = if let CacheKind::Keys(_) = kind {
            key.clone()
        } else {
            self.update_table(value_table, transfers, fresh.value)?
        };
        Ok(Qkv { query, key, value })
    }

    /// Inserts zeros for the cached rows.
    pub fn expand(&self, fresh: Tensor) -> Result<Tensor> {
        if !self.has_cached_rows() {
            return Ok(fresh);
        }
        let shape = (self.cached_rows.len() + self.fresh_rows.len(), fresh.dim(1)?);
        let all = self.kernels.zeros(&shape.into(), fresh.dtype())?;
        self.kernels.scatter(&all, &self.fresh_rows, &fresh)?;
        Ok(all)
    }

    /// Returns the fresh rows merged with the cached rows from `table`, and then stores rows in `table`.
    fn update_table(&self, table: &Tensor, transfers: &CacheTransfers, fresh: Tensor) -> Result<Tensor> {
        let kernels = self.kernels;
        let all = self.expand(fresh)?;
        if self.has_cached_rows() {
            kernels.scatter(&all, &self.cached_rows, &kernels.gather(table, &transfers.read_slots)?)?;
        }
        if !transfers.write_rows.is_empty() {
            kernels.scatter(table, &transfers.write_slots, &kernels.gather(&all, &transfers.write_rows)?)?;
        }
        Ok(all)
    }

    /// Runs a recurrent `kernel` that works on the scan's table of `states`. The initial states are loaded from one of
    /// the cache's two tables first, and the final states are stored there afterwards.
    pub fn with_states(
        &self,
        cache: usize,
        table_index: usize,
        states: &Tensor,
        kernel: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        // `Kernels::gather` would round the float32 states to the compute precision.
        let gather = |table: &Tensor, rows: &Indices| table.index_select(rows.tensor(table.device())?, 0);
        let table = &self.tables[cache][table_index];
        let CacheTransfers { read_slots, write_rows, write_slots } = &self.states;
        if !read_slots.is_empty() {
            self.kernels.copy(&states.narrow(0, 0, read_slots.len())?, &gather(table, read_slots)?)?;
        }
        let result = kernel()?;
        if !write_rows.is_empty() {
            self.kernels.scatter(table, write_slots, &gather(states, write_rows)?)?;
        }
        Ok(result)
    }
}

/// Where one row of a packed batch gets its activations.
#[derive(Clone, Default)]
struct RowSource {
    /// A shared row is fresh if any of its sequences lacks it, since that one may also lack its window or its state.
    is_fresh: bool,
    slots: TokenSlots,
    /// The slot of the recurrent state before this row, if it is the first fresh row of a sequence.
    initial_state: Option<u32>,
}

fn row_sources(pack: &PackedBatch, reads: &[CacheReads]) -> Vec<RowSource> {
    let mut sources = vec![RowSource::default(); pack.token_count()];
    for (sequence, reads) in reads.iter().enumerate() {
        for (position, row) in pack.rows_of(sequence).enumerate() {
            let source = &mut sources[row as usize];
            match reads.slots.get(position) {
                Some(slots) => {
                    source.slots = TokenSlots { main: slots.main, window: slots.window.or(source.slots.window) }
                }
                None => source.is_fresh = true,
            }
            if position == reads.slots.len() && source.initial_state.is_none() {
                source.initial_state = reads.state;
            }
        }
    }
    sources
}

fn written_rows(pack: &PackedBatch, writes: &[CacheWrite]) -> impl Iterator<Item = u32> {
    writes.iter().flat_map(|write| pack.rows_of(write.sequence).skip(write.position).take(write.slots.len()))
}

fn written_slots(writes: &[CacheWrite]) -> Indices {
    writes.iter().flat_map(|write| &write.slots).copied().collect()
}
