//! A prompt pass's dealings with the cache. It computes only the *fresh* rows, which the cache lacks. Attention sees
//! the others too, and a recurrent layer starts from the state after them. Each layer reads before it writes.

use anyhow::{Context, Result};
use candle_core::Tensor;
use rlhf_kernels::{Before, Cache, Indices, Kernels, Qkv, Scan};

use crate::pass::pack::Pack;

/// What the cache has of a sequence's start, which is less than all of it.
#[derive(Default)]
pub struct Reads {
    /// For each token: its slot, and its slot in the layers with a window if it still has one.
    pub slots: Vec<(u32, Option<u32>)>,
    /// After the last of them, in the recurrent layers.
    pub state: Option<u32>,
}

/// Some tokens of a sequence, from a position on, go to these slots; or the state after that position goes to one.
pub struct Write {
    pub sequence: usize,
    pub position: usize,
    pub slots: Vec<u32>,
}

#[derive(Default)]
pub struct Traffic {
    /// For each sequence.
    pub reads: Vec<Reads>,
    pub pages: Vec<Write>,
    pub window_pages: Vec<Write>,
    pub states: Vec<Write>,
}

/// Rows, and the slot of each.
type Places = [Indices; 2];

pub(crate) struct Cached<'a> {
    kernels: &'a dyn Kernels,
    tables: &'a [[Tensor; 2]],
    /// Rows of the pack.
    pub fresh: Indices,
    cached: Indices,
    /// Each without a window, and with one.
    reads: [Indices; 2],
    writes: [Places; 2],
    /// The slots of the states that the scan starts from; and those that it leaves, as rows of its table.
    given: Indices,
    kept: Places,
}

impl<'a> Cached<'a> {
    /// Also gives the order of the fresh rows, for recurrent layers.
    pub fn new(
        kernels: &'a dyn Kernels,
        tables: &'a [[Tensor; 2]],
        pack: &Pack,
        traffic: &Traffic,
        recurs: bool,
    ) -> Result<(Self, Option<Scan>)> {
        // A row is fresh if any of its sequences lacks it, since that one may lack its window or its state too.
        let mut slots = vec![(0, None); pack.token_count()];
        let mut is_fresh = vec![false; pack.token_count()];
        let mut starts = vec![None; pack.token_count()];
        for (sequence, reads) in traffic.reads.iter().enumerate() {
            for (at, row) in pack.rows_of(sequence).map(|row| row as usize).enumerate() {
                match reads.slots.get(at) {
                    Some(&(slot, windowed)) => slots[row] = (slot, windowed.or(slots[row].1)),
                    None => is_fresh[row] = true,
                }
                starts[row] = starts[row].or(reads.state.filter(|_| at == reads.slots.len()));
            }
        }
        let (fresh, cached): (Vec<usize>, Vec<usize>) = (0..slots.len()).partition(|&row| is_fresh[row]);
        let places = |writes: &[Write]| -> (Vec<u32>, Indices) {
            let rows = writes.iter().flat_map(|it| pack.rows_of(it.sequence).skip(it.position).take(it.slots.len()));
            (rows.collect(), writes.iter().flat_map(|it| &it.slots).copied().collect())
        };
        let mut given = Vec::new();
        let (ends, kept) = places(&traffic.states);
        let among_fresh = |row: usize| fresh.partition_point(|&other| other < row);
        let ends: Vec<usize> = ends.into_iter().map(|row| among_fresh(row as usize)).collect();
        let mut scan = None;
        if recurs {
            let predecessors = pack.predecessors();
            let before = |&row: &usize| match predecessors[row] {
                Before::Row(parent) if is_fresh[parent] => Ok(Before::Row(among_fresh(parent))),
                Before::Row(_) => {
                    given.push(starts[row].context("the cache has tokens, and not the state after them")?);
                    Ok(Before::State(given.len() - 1))
                }
                other => Ok(other),
            };
            scan = Some(Scan::new(fresh.iter().map(before).collect::<Result<_>>()?, &ends));
        }
        let states = ends.iter().map(|&row| scan.as_ref()?.state_after(row)).collect::<Option<Indices>>();
        let this = Self {
            kernels,
            tables,
            reads: [
                cached.iter().map(|&row| slots[row].0).collect(),
                cached.iter().map(|&row| slots[row].1.unwrap_or(0)).collect(),
            ],
            writes: [&traffic.pages, &traffic.window_pages]
                .map(|it| places(it))
                .map(|(rows, slots)| [rows.into_iter().collect(), slots]),
            given: given.into_iter().collect(),
            kept: [states.context("a state that the cache wants is not computed")?, kept],
            fresh: fresh.into_iter().collect(),
            cached: cached.into_iter().collect(),
        };
        Ok((this, scan))
    }

    pub fn has_past(&self) -> bool {
        !self.cached.is_empty()
    }

    /// From `[fresh, _]` to `[tokens, _]`. The cached rows' queries are zeros, whose results are dropped.
    pub fn exchange(&self, layer: usize, kind: Cache, Qkv { query, key, value }: Qkv) -> Result<Qkv> {
        let kernels = self.kernels;
        let which = usize::from(matches!(kind, Cache::Window(_)));
        let exchange = |mut x: Tensor, table: Option<&Tensor>| {
            if self.has_past() {
                let whole = kernels.zeros(&(self.cached.len() + self.fresh.len(), x.dim(1)?).into(), x.dtype())?;
                kernels.scatter(&whole, &self.fresh, &x)?;
                if let Some(table) = table {
                    kernels.scatter(&whole, &self.cached, &kernels.gather(table, &self.reads[which])?)?;
                }
                x = whole;
            }
            let [rows, slots] = &self.writes[which];
            if let Some(table) = table.filter(|_| !rows.is_empty()) {
                kernels.scatter(table, slots, &kernels.gather(&x, rows)?)?;
            }
            anyhow::Ok(x)
        };
        let [keys, values] = &self.tables[layer];
        let query = exchange(query, None)?;
        let key = exchange(key, Some(keys))?;
        Ok(Qkv { query, value: if kind == Cache::Latent { key.clone() } else { exchange(value, Some(values))? }, key })
    }

    /// Runs a recurrent kernel on the scan's table of `states`, which it first fills from one of a layer's two.
    pub fn scan(
        &self,
        (layer, which): (usize, usize),
        states: &Tensor,
        kernel: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        // The kernels' own would round to their precision.
        let gather = |table: &Tensor, rows: &Indices| table.index_select(rows.tensor(table.device())?, 0);
        let table = &self.tables[layer][which];
        let [rows, slots] = &self.kept;
        if !self.given.is_empty() {
            self.kernels.copy(&states.narrow(0, 0, self.given.len())?, &gather(table, &self.given)?)?;
        }
        let result = kernel()?;
        if !rows.is_empty() {
            self.kernels.scatter(table, slots, &gather(states, rows)?)?;
        }
        Ok(result)
    }
}
