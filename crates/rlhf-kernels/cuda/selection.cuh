// Finds the keys that a row attends to in block-sparse attention.
//
// A packed batch is described as a `Batch` whose pages have one row each. Its rows within the budget are marked as
// padding, since the dense kernels take them.
#pragma once

#include "decode.cuh"

// All of its fields are zero in dense attention.
struct Selection {
    // [rows, budget]
    uint32_t* blocks;
    // The keys and values of a packed batch. They are null in a decode step, whose batch has the cache's addresses.
    void* tables[2];
    uint32_t block_size;
    uint32_t budget;

    DEVICE bool is_packed() const { return tables[0] != nullptr; }
    DEVICE void* table(const Batch& batch, int which) const { return is_packed() ? tables[which] : batch.cache[which]; }
};

// The keys of one row, numbered from 0 in the order of their positions: its selected blocks, then its unfinished block.
struct RowKeys {
    const Selection& selection;
    const uint32_t* pages;
    const uint32_t* blocks;
    // The number of complete blocks, or 0 if they are within the budget, so that the row attends to every key.
    uint32_t candidates;
    // The number of keys that the row leaves out, and the number that it attends to.
    uint32_t skipped;
    uint32_t count;

    DEVICE RowKeys(const Batch& batch, const Selection& selection, uint32_t row) : selection(selection) {
        uint32_t tokens = batch.positions[row] + 1;
        uint32_t complete = selection.blocks ? tokens / selection.block_size : 0;
        pages = batch.pages + batch.starts[row];
        blocks = selection.blocks + size_t(row) * selection.budget;
        candidates = complete > selection.budget ? complete : 0;
        skipped = candidates ? (candidates - selection.budget) * selection.block_size : 0;
        count = tokens - skipped;
    }

    // Returns the row of the tables that holds a position.
    DEVICE uint32_t slot_at(uint32_t position) const {
        return selection.is_packed() ? pages[position] : pages[position / PAGE] * PAGE + position % PAGE;
    }

    // Returns the row of the tables that holds a key. An index past the end gives the last key.
    DEVICE uint32_t slot(uint32_t index) const {
        index = min(index, count - 1);
        uint32_t size = selection.block_size;
        if (!candidates || index >= selection.budget * size) return slot_at(index + skipped);
        // The bound keeps a wrong selection from reading past the page table.
        return slot_at(min(blocks[index / size], candidates - 1) * size + index % size);
    }

    // Returns the row of the indexer's keys that holds a block's key. A block past the end gives the last candidate.
    DEVICE uint32_t indexer_slot(uint32_t block) const {
        return slot_at((min(block, candidates - 1) + 1) * selection.block_size - 1);
    }
};
