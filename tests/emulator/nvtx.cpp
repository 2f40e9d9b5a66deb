// A minimal profiler, which NVTX loads from NVTX_INJECTION64_PATH. It writes the NVTX ranges to the trace.

#define NVTX_NO_IMPL
#include <nvToolsExt.h>

#include "emulator.h"

static int push(const char* name) {
    emulator::trace(std::string("push ") + name);
    return 0;
}

static int pop() {
    emulator::trace("pop");
    return 0;
}

extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
    NvtxFunctionTable table;
    unsigned size;
    auto callbacks = (const NvtxExportTableCallbacks*)get_table(NVTX_ETID_CALLBACKS);
    callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
    *table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push;
    *table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop;
    return 1;
}
