// Emulates the CUDA runtime, through which flash-attn's host code launches its kernels, and replaces those kernels with
// a plain loop. The loop reads the same parameters, and writes only the rows that the kernel's grid would cover.

#include <cuda_runtime_api.h>
#include <flash.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <regex>

#include "emulator.h"

using namespace emulator;

namespace {

std::map<const void*, std::string>& names() {
    static std::map<const void*, std::string> all;
    return all;
}

struct Variant {
    bool is_causal;
    int head_size;
    int tile_rows;
};

// Parses the template arguments in a kernel's mangled name.
Variant variant_of(const std::string& name) {
    std::smatch found;
    REQUIRE(std::regex_search(name, found, std::regex(R"(traitsILi(\d+)ELi(\d+)E.*bfloat16_t.*?EELb([01])ELb([01])E)")));
    REQUIRE(name.find("splitkv") == std::string::npos);
    return {found[4] == "1", std::stoi(found[1]), std::stoi(found[2])};
}

uint16_t* head_at(void* tensor, int64_t offset, int size) {
    uint16_t* start = (uint16_t*)tensor + offset;
    REQUIRE(uintptr_t(start) % 16 == 0);
    require_on_device(start, 2 * size);
    return start;
}

void attend(const Flash_fwd_params& p, Variant variant, int tiles, int sequence, int head) {
    int first_query = p.cu_seqlens_q[sequence];
    int first_key = p.cu_seqlens_k[sequence];
    int queries = p.cu_seqlens_q[sequence + 1] - first_query;
    int keys = p.cu_seqlens_k[sequence + 1] - first_key;
    int key_head = head / p.h_h_k_ratio;
    REQUIRE(keys <= p.seqlen_k);
    auto by_query = [&](void* tensor, int64_t row_stride, int64_t head_stride, int row) {
        return head_at(tensor, (first_query + row) * row_stride + head * head_stride, p.d);
    };
    auto by_key = [&](void* tensor, int64_t row_stride, int64_t head_stride, int row) {
        return head_at(tensor, (first_key + row) * row_stride + key_head * head_stride, p.d);
    };

    for (int row = 0; row < std::min(queries, tiles * variant.tile_rows); row++) {
        uint16_t* query = by_query(p.q_ptr, p.q_row_stride, p.q_head_stride, row);
        std::vector<float> scores(variant.is_causal ? row + 1 + keys - queries : keys);
        std::vector<float> sums(p.d);
        for (size_t at = 0; at < scores.size(); at++) {
            uint16_t* key = by_key(p.k_ptr, p.k_row_stride, p.k_head_stride, at);
            for (int i = 0; i < p.d; i++) scores[at] += widen(query[i]) * widen(key[i]) * p.scale_softmax;
        }
        float largest = *std::max_element(scores.begin(), scores.end());
        float total = 0;
        for (size_t at = 0; at < scores.size(); at++) {
            uint16_t* value = by_key(p.v_ptr, p.v_row_stride, p.v_head_stride, at);
            float weight = std::exp(scores[at] - largest);
            float rounded = widen(round_to_bf16(weight));
            total += weight;
            for (int i = 0; i < p.d; i++) sums[i] += rounded * widen(value[i]);
        }
        uint16_t* output = by_query(p.o_ptr, p.o_row_stride, p.o_head_stride, row);
        for (int i = 0; i < p.d; i++) output[i] = round_to_bf16(sums[i] / total);
        size_t start = p.unpadded_lse ? head * p.total_q + first_query : (sequence * p.h + head) * p.seqlen_q;
        float* log_sum_exp = (float*)p.softmax_lse_ptr + start + row;
        require_on_device(log_sum_exp, 4);
        *log_sum_exp = largest + std::log(total);
    }
}

}  // namespace

extern "C" {

void __cudaRegisterFunction(void**, const char* host_function, char*, const char* name, int, void*, void*, void*, void*,
                            int*) {
    names()[host_function] = name;
}

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* host_function) {
    *kernel = (cudaKernel_t)host_function;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel_ptsz(cudaKernel_t kernel, dim3 grid, dim3, void** arguments, size_t,
                                    cudaStream_t stream) {
    Flash_fwd_params p = *(Flash_fwd_params*)arguments[0];
    Variant variant = variant_of(names().at(kernel));
    REQUIRE(p.is_bf16 && p.d == variant.head_size && p.is_causal == variant.is_causal && p.cu_seqlens_k);
    REQUIRE(p.cu_seqlens_q && !p.block_table);
    // Our trimmed build of flash-attn would ignore these options.
    REQUIRE(!p.alibi_slopes_ptr && !p.mm_prefix_ranges && p.softcap == 0);
    REQUIRE(p.is_causal || (p.window_size_left < 0 && p.window_size_right < 0));
    // `window_size_right` is how far the causal mask reaches past the diagonal.
    REQUIRE(!p.is_causal || p.window_size_right == 0);
    std::string name = "flash_" + std::to_string(p.d);
    trace("kernel " + name);
    enqueue(stream, [=, is_faulty = is_faulty(name)] {
        for (unsigned at = 0; at < grid.y * grid.z - is_faulty; at++) {
            attend(p, variant, grid.x, at / grid.z, at % grid.z);
        }
    });
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDevice(int* device) {
    require_context();
    *device = 0;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
    return (cudaError_t)cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device);
}
}
