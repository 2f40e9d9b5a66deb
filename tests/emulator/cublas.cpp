// Emulates cuBLAS's GEMMs. As in cuBLAS, matrices are column-major.

#include <cublas_v2.h>

#include <vector>

#include "emulator.h"

using namespace emulator;

struct cublasContext {
    cudaStream_t stream;
};

namespace {

struct Matrix {
    const void* data;
    cudaDataType type;
    int leading;
    long long batch_stride;
    bool is_transposed;

    size_t at(int batch, int row, int column) const {
        return batch * batch_stride + (is_transposed ? column + size_t(row) * leading : row + size_t(column) * leading);
    }

    float read(size_t at) const { return type == CUDA_R_32F ? ((float*)data)[at] : widen(((uint16_t*)data)[at]); }

    // Copies one matrix of the batch into a dense column-major vector.
    std::vector<float> columns(int batch, int rows, int columns) const {
        size_t width = type == CUDA_R_32F ? 4 : 2;
        require_on_device(data, (at(batch, rows - 1, columns - 1) + 1) * width);
        std::vector<float> values;
        for (int column = 0; column < columns; column++) {
            for (int row = 0; row < rows; row++) values.push_back(read(at(batch, row, column)));
        }
        return values;
    }
};

// A batched GEMM: `c [m, n] = alpha × a [m, k] × b [k, n] + beta × c`.
struct Gemm {
    int batches;
    int m;
    int n;
    int k;
    float alpha;
    float beta;
    Matrix a, b, c;

    cublasStatus_t check() const {
        bool is_mixed = a.type == CUDA_R_16BF && c.type == CUDA_R_32F;
        if (a.type != b.type || (a.type != c.type && !is_mixed)) return CUBLAS_STATUS_NOT_SUPPORTED;
        if (a.leading < (a.is_transposed ? k : m) || b.leading < (b.is_transposed ? n : k) || c.leading < m) {
            return CUBLAS_STATUS_INVALID_VALUE;
        }
        REQUIRE(a.type == CUDA_R_32F || a.type == CUDA_R_16BF);
        return CUBLAS_STATUS_SUCCESS;
    }

    void run() const {
        for (int batch = 0; batch < batches; batch++) {
            std::vector<float> left = a.columns(batch, m, k);
            std::vector<float> right = b.columns(batch, k, n);
            std::vector<float> old = c.columns(batch, m, n);
            for (int column = 0; column < n; column++) {
                std::vector<float> sums(m);
                for (int inner = 0; inner < k; inner++) {
                    float factor = right[size_t(column) * k + inner];
                    for (int row = 0; row < m; row++) sums[row] += left[size_t(inner) * m + row] * factor;
                }
                for (int row = 0; row < m; row++) {
                    float value = alpha * sums[row] + (beta ? beta * old[size_t(column) * m + row] : 0);
                    if (c.type == CUDA_R_32F) {
                        ((float*)c.data)[c.at(batch, row, column)] = value;
                    } else {
                        ((uint16_t*)c.data)[c.at(batch, row, column)] = round_to_bf16(value);
                    }
                }
            }
        }
    }
};

}  // namespace

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
    *handle = new cublasContext();
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t mode) {
    REQUIRE(mode == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t, void* workspace, size_t bytes) {
    require_on_device(workspace, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

// Only float32 accumulation is accepted, so a call that asks for TF32 or for less precision fails.
cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t a_operation,
                                          cublasOperation_t b_operation, int m, int n, int k, const void* alpha,
                                          const void* a, cudaDataType a_type, int lda, long long a_stride,
                                          const void* b, cudaDataType b_type, int ldb, long long b_stride,
                                          const void* beta, void* c, cudaDataType c_type, int ldc, long long c_stride,
                                          int batches, cublasComputeType_t compute, cublasGemmAlgo_t) {
    REQUIRE(compute == CUBLAS_COMPUTE_32F);
    Matrix left = {a, a_type, lda, a_stride, a_operation != CUBLAS_OP_N};
    Matrix right = {b, b_type, ldb, b_stride, b_operation != CUBLAS_OP_N};
    Matrix result = {c, c_type, ldc, c_stride, false};
    Gemm product = {batches, m, n, k, *(float*)alpha, *(float*)beta, left, right, result};
    if (cublasStatus_t status = product.check()) return status;
    trace("cublas");
    enqueue(handle->stream, trace_if_overlapping("product", [=] { product.run(); }));
    return CUBLAS_STATUS_SUCCESS;
}

// The sizes are read immediately, and the lists of addresses when the stream reaches the GEMM. Mixed types are not
// supported.
cublasStatus_t cublasGemmGroupedBatchedEx(cublasHandle_t handle, const cublasOperation_t a_operations[],
                                          const cublasOperation_t b_operations[], const int m[], const int n[],
                                          const int k[], const void* alphas, const void* const a[], cudaDataType a_type,
                                          const int lda[], const void* const b[], cudaDataType b_type, const int ldb[],
                                          const void* betas, void* const c[], cudaDataType c_type, const int ldc[],
                                          int groups, const int group_sizes[], cublasComputeType_t compute) {
    REQUIRE(compute == CUBLAS_COMPUTE_32F && groups > 0);
    if (a_type != c_type) return CUBLAS_STATUS_NOT_SUPPORTED;
    std::vector<Gemm> products;
    for (int at = 0; at < groups; at++) {
        Matrix left = {nullptr, a_type, lda[at], 0, a_operations[at] != CUBLAS_OP_N};
        Matrix right = {nullptr, b_type, ldb[at], 0, b_operations[at] != CUBLAS_OP_N};
        Matrix result = {nullptr, c_type, ldc[at], 0, false};
        Gemm product = {1, m[at], n[at], k[at], ((float*)alphas)[at], ((float*)betas)[at], left, right, result};
        if (cublasStatus_t status = product.check()) return status;
        products.insert(products.end(), group_sizes[at], product);
    }
    trace("cublas");
    enqueue(handle->stream, trace_if_overlapping("product", [=]() mutable {
        for (const void* list : {(const void*)a, (const void*)b, (const void*)c}) {
            require_on_device(list, products.size() * sizeof(void*));
        }
        for (size_t at = 0; at < products.size(); at++) {
            REQUIRE((uintptr_t(a[at]) | uintptr_t(b[at]) | uintptr_t(c[at])) % 16 == 0);
            products[at].a.data = a[at];
            products[at].b.data = b[at];
            products[at].c.data = c[at];
            products[at].run();
        }
    }));
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation, int m,
                            int n, int k, const void* alpha, const void* a, cudaDataType a_type, int lda, const void* b,
                            cudaDataType b_type, int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
    return cublasGemmStridedBatchedEx(handle, a_operation, b_operation, m, n, k, alpha, a, a_type, lda, 0, b, b_type,
                                      ldb, 0, beta, c, c_type, ldc, 0, 1, compute, algorithm);
}
