//! Tests block-sparse attention on every CPU backend.

use super::*;

fn all_kernels() -> Vec<Box<dyn Kernels>> {
    let mut all: Vec<Box<dyn Kernels>> = vec![Box::new(Cpu)];
    all.extend(CpuBf16::all().into_iter().map(|kernels| Box::new(kernels) as Box<dyn Kernels>));
    all
}

fn one_segment(tokens: usize) -> Segments {
    [Segment { rows: 0..tokens, context: vec![] }].into_iter().collect()
}

/// The inputs of the indexer and of attention for some tokens.
struct Layer {
    indexer: IndexerInput,
    input: Qkv,
    heads: Heads,
}

impl Layer {
    fn new(kernels: &dyn Kernels, tokens: usize, heads: Heads, sparsity: BlockSparsity) -> Self {
        let rng = &mut StdRng::seed_from_u64(1);
        let mut rows = |width| (random(rng, &[tokens, width]) * 2.0).unwrap().to_dtype(kernels.precision()).unwrap();
        let indexer = IndexerInput { query: rows(3 * 20), key: rows(20), sparsity };
        let [query, key, value] = heads.widths().map(rows);
        Self { indexer, input: Qkv { query, key, value }, heads }
    }

    /// Returns a layer with the queries in `query_rows`, and the keys and values in `key_rows`.
    fn gather(&self, kernels: &dyn Kernels, query_rows: &Indices, key_rows: &Indices) -> Self {
        let queries = |x| kernels.gather(x, query_rows).unwrap();
        let keys = |x| kernels.gather(x, key_rows).unwrap();
        let Self { indexer, input, heads } = self;
        Self {
            indexer: IndexerInput { query: queries(&indexer.query), key: keys(&indexer.key), ..*indexer },
            input: Qkv { query: queries(&input.query), key: keys(&input.key), value: keys(&input.value) },
            heads: *heads,
        }
    }

    fn packed(&self, kernels: &dyn Kernels, segments: &Segments) -> Vec<Vec<f32>> {
        let selection = kernels.select_blocks(&self.indexer, segments).unwrap();
        output_rows(kernels.attend_sparse(&self.input, self.heads, &selection, segments).unwrap())
    }

    fn paged(&self, kernels: &dyn Kernels, pages: &PageTables) -> Vec<Vec<f32>> {
        let selection = kernels.select_blocks_paged(&self.indexer, pages).unwrap();
        output_rows(kernels.attend_sparse_paged(&self.input, self.heads, &selection, pages).unwrap())
    }
}

fn output_rows(attended: AttentionOutput) -> Vec<Vec<f32>> {
    attended.output.to_dtype(DType::F32).unwrap().to_vec2().unwrap()
}

/// The largest budget is longer than a block of keys in either precision.
#[test]
fn a_token_has_the_same_bits_in_any_packed_batch_and_in_a_decode_step() {
    let tokens = 11 * PAGE_SIZE;
    let variants = [(Heads::new(6, 2, 40), 4, 70), (Heads::new(18, 1, 8), 7, 3), (Heads::new(2, 1, 512), 1, 20)];
    for kernels in all_kernels() {
        let kernels = &*kernels;
        for (heads, block_size, blocks) in variants {
            let layer = Layer::new(kernels, tokens, heads, BlockSparsity { block_size, blocks });
            let want = on_threads(1, None, || layer.packed(kernels, &one_segment(tokens)));

            // The sequence is cut into segments, and a sibling of other tokens comes before each.
            let mut rows = Vec::new();
            let mut own_rows = Vec::new();
            let mut context = Vec::new();
            let mut segments = Vec::new();
            for cut in [0, 1, 10, 45, 281, 290, tokens].windows(2) {
                segments.push(Segment { rows: rows.len()..rows.len() + 9, context: context.clone() });
                rows.extend(100..109);
                let own = rows.len()..rows.len() + cut[1] - cut[0];
                segments.push(Segment { rows: own.clone(), context: context.clone() });
                rows.extend(cut[0]..cut[1]);
                own_rows.extend(own.clone());
                context.push(own);
            }
            let rows = rows.into_iter().collect();
            let segments = segments.into_iter().collect();
            let tree = on_threads(3, None, || layer.gather(kernels, &rows, &rows).packed(kernels, &segments));
            assert!(own_rows.iter().map(|&row| &tree[row]).eq(&want), "{heads:?} in a tree");

            // The cache holds the pages in reverse order.
            let table: Vec<u32> = (0..11).rev().collect();
            let cached = (0..tokens).map(|position| slot(&table, position)).collect();
            let positions: Indices = (0..tokens).filter(|position| position % 5 < 2).collect();
            let sequences = positions.iter().map(|&position| (&table[..], position as usize + 1)).collect();
            let pages = PageTables { size: PAGE_SIZE, sequences };
            let decoded = layer.gather(kernels, &positions, &cached).paged(kernels, &pages);
            assert!(positions.iter().map(|&position| &want[position as usize]).eq(&decoded), "{heads:?} decoded");
        }
    }
}

#[test]
fn exactly_the_tokens_within_the_budget_have_the_bits_of_dense_attention() {
    for kernels in all_kernels() {
        let layer = Layer::new(&*kernels, 60, Heads::new(4, 2, 16), BlockSparsity { block_size: 4, blocks: 5 });
        let sparse = layer.packed(&*kernels, &one_segment(60));
        let dense = output_rows(kernels.attend(&layer.input, layer.heads, &one_segment(60)).unwrap());
        let equal = Vec::from_iter((0..60).filter(|&row| sparse[row] == dense[row]));
        assert_eq!(equal, Vec::from_iter(0..23));
    }
}

#[test]
fn ties_go_to_the_lower_block_and_a_nan_scores_zero() {
    // The blocks' keys are in the odd rows. With the heads 1 and -1, a block's score is its key's magnitude.
    let keys = [f32::NAN, 1.0, -3.0, 2.0, -2.0, 2.0].map(|key| [9.0, key]);
    let key = Tensor::new(&keys, &Device::Cpu).unwrap().reshape((12, 1)).unwrap();
    let query = Tensor::new(&[[1.0_f32, -1.0]; 12], &Device::Cpu).unwrap();
    let input = IndexerInput { query, key, sparsity: BlockSparsity { block_size: 2, blocks: 2 } };
    for kernels in [&Cpu as &dyn Kernels, &Reference::matching(&Cpu)] {
        let rows = kernels.select_blocks(&input, &one_segment(12)).unwrap().to_rows().unwrap();
        assert_eq!(rows, [&[[0, 1]; 5][..], &[[1, 2]; 2], &[[2, 3]; 5]].concat());
    }
}

/// A masked key would still spread its NaN, since its weight of 0 multiplies it.
#[test]
fn keys_that_are_left_out_are_not_read() {
    let sparsity = BlockSparsity { block_size: 4, blocks: 2 };
    for kernels in all_kernels() {
        let Layer { input, heads, .. } = Layer::new(&*kernels, 40, Heads::new(4, 2, 16), sparsity);
        let nans = (input.value.narrow(0, 0, 20).unwrap() * f64::NAN).unwrap();
        input.value.slice_set(&nans, 0, 12).unwrap();
        let selection = BlockSelection { sparsity, blocks: Tensor::new(&[[0_u32, 1]; 40], &Device::Cpu).unwrap() };
        let output = output_rows(kernels.attend_sparse(&input, heads, &selection, &one_segment(40)).unwrap());
        assert!(output[31..].iter().flatten().all(|value| value.is_finite()));
    }
}

#[test]
fn a_selection_of_a_future_block_is_an_error() {
    let sparsity = BlockSparsity { block_size: 4, blocks: 2 };
    let Layer { input, heads, .. } = Layer::new(&Cpu, 40, Heads::new(4, 2, 16), sparsity);
    let selection = BlockSelection { sparsity, blocks: Tensor::new(&[[0_u32, 3]; 40], &Device::Cpu).unwrap() };
    assert!(Cpu.attend_sparse(&input, heads, &selection, &one_segment(40)).is_err());
}
