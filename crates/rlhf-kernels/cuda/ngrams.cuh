// Hashed n-gram embeddings in a decode step, where the host may not know a row's token yet. `NgramHash` in
// src/ngrams.rs defines the hash.
#pragma once

#include "decode.cuh"

constexpr uint32_t MAX_NGRAM = 5;

struct NgramHash {
    uint64_t multipliers[MAX_NGRAM];
    const uint32_t* head_starts;
    uint32_t end_token;
    // The number of tokens in the longest n-gram.
    uint32_t longest;
};

// `out` is `[rows × heads, width]`. `table` holds `height` rows starting at `first`, which under tensor parallelism is
// this rank's partition.
KERNEL embed_ngrams(Buffer out, Buffer table, uint32_t first, uint32_t height, NgramHash ngrams, Batch batch,
                    const uint32_t* previous, const SampledToken* sampled, uint32_t rows, uint32_t heads,
                    uint32_t width) {
    ChunkIndex p = thread_chunk(width);
    if (p.row >= rows * heads) return;
    uint32_t row = p.row / heads;
    uint32_t head = p.row % heads;
    uint32_t length = 2 + head / (heads / (ngrams.longest - 1));
    uint64_t hash = input_token(batch, sampled, row) * ngrams.multipliers[0];
    bool has_ended = false;
    UNROLL for (uint32_t back = 0; back < MAX_NGRAM - 1; back++) {
        uint32_t earlier = previous[row * (MAX_NGRAM - 1) + back];
        has_ended |= back >= batch.positions[row] || earlier == ngrams.end_token;
        if (back + 1 < length) hash ^= (has_ended ? ngrams.end_token : earlier) * ngrams.multipliers[back + 1];
    }
    uint32_t start = ngrams.head_starts[head];
    uint32_t entry = start + uint32_t(hash % (ngrams.head_starts[head + 1] - start));
    Chunk x = {};
    if (entry - first < height) x = load(table, size_t(entry - first) * width + p.column, p.count);
    store(out, p.offset, p.count, x);
}
