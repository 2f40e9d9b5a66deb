// Wrappers of the PTX instructions that C++ cannot express. The emulator has its own version of each.
#pragma once

#include "buffer.cuh"

#ifdef __CUDACC__

// A tensor-core product: `c [16, 8] += a [16, 16] × b [16, 8]`. Each matrix is spread over the warp's registers. With
// `g = lane / 4` and `q = 2 × (lane % 4)`, a lane holds these elements:
// - `c`: columns q and q + 1 of rows g and g + 8.
// - `a`: the same elements, and then those 8 columns further on.
// - `b0`: rows q and q + 1 of column g. `b1` holds those 8 rows further on.
DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Loads four 8 × 8 matrices from shared memory (`ldmatrix`). Lane `8 m + r` passes the address of row r of matrix m.
// Each lane receives columns q and q + 1 of row g of each matrix, or of its transpose.
template <bool TRANSPOSED>
DEVICE void load_matrices(uint32_t (&m)[4], const uint16_t* row) {
    uint32_t address = __cvta_generic_to_shared(row);
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                     : "r"(address));
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                     : "r"(address));
    }
}

// Starts an asynchronous copy from global to shared memory. If `is_real` is false, it reads nothing and writes zeros.
template <int BYTES>
DEVICE void start_copy(void* to, const void* from, bool is_real) {
    uint32_t target = __cvta_generic_to_shared(to);
    size_t source = __cvta_generic_to_global(from);
    int read_bytes = is_real ? BYTES : 0;
    // Bypassing the L1 cache is faster, but only copies of 16 bytes can do so.
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(read_bytes)
                     : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(BYTES),
                     "r"(read_bytes)
                     : "memory");
    }
}

// Waits for all the copies that this thread has started.
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#endif
